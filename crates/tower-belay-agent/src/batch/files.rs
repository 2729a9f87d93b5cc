//! A folder of text files as a batch's inputs.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::Serialize;
use sha2::{Digest, Sha256};
use tower_belay::{Failure, Kind};

const LARGEST: u64 = 8 << 20;
/// What SQLite adds to a database's name, for the files that it keeps beside it.
const SQLITE_SUFFIXES: [&str; 4] = ["", "-wal", "-shm", "-journal"];

/// A file as a batch's input. It serialises as a digest of its text, so a resumed batch redoes the
/// files that have changed, and no others, even if the folder has moved.
#[derive(Clone, Debug, Serialize)]
pub struct TextFile {
    #[serde(skip)]
    path: PathBuf,
    digest: Option<Vec<u8>>,
}

impl TextFile {
    /// The files of `folder` in name order, each with its name as its id. It reads each file once,
    /// and blocks while it does.
    ///
    /// Hidden files and subfolders are left out. So is the SQLite file `checkpoint`, if it is there.
    pub fn in_folder(
        folder: impl AsRef<Path>,
        checkpoint: Option<&Path>,
    ) -> io::Result<Vec<(String, Self)>> {
        let checkpoint = checkpoint.and_then(|file| file.canonicalize().ok());
        let left_out = checkpoint.map(|file| {
            SQLITE_SUFFIXES.map(|suffix| PathBuf::from(format!("{}{suffix}", file.display())))
        });
        let mut files = Vec::new();
        for entry in fs::read_dir(folder.as_ref().canonicalize()?)? {
            let entry = entry?;
            let (name, path) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
            let is_checkpoint = left_out.iter().flatten().any(|file| *file == path);
            if !(name.starts_with('.') || path.is_dir() || is_checkpoint) {
                let digest = read_plain(&path).ok().map(|text| Sha256::digest(text).to_vec());
                files.push((name, Self { path, digest }));
            }
        }
        files.sort_by(|(a, _), (b, _)| a.cmp(b));
        Ok(files)
    }

    /// Reads it as [`read_text`] does. A file that cannot be read is an `InvalidRequest`, which fails
    /// its own item and is not tried again.
    pub fn read(&self) -> Result<String, Failure> {
        read_plain(&self.path).map_err(|why| {
            Failure::new(Kind::InvalidRequest).with_message(format!("unreadable document: {why}"))
        })
    }
}

/// Reads up to 8 MiB of UTF-8, or of UTF-16 with a byte-order mark, as Windows programs save it.
pub fn read_text(path: impl AsRef<Path>) -> io::Result<String> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(LARGEST + 1).read_to_end(&mut bytes)? as u64 > LARGEST {
        return Err(io::Error::other("it is over the limit of 8 MiB"));
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) if !text.contains('\0') => Ok(text.into_owned()),
        _ => Err(io::Error::other("it is not UTF-8 text; save it as UTF-8")),
    }
}

/// Reading a pipe or a device might never end.
fn read_plain(path: &Path) -> io::Result<String> {
    match fs::metadata(path)?.is_file() {
        true => read_text(path),
        false => Err(io::Error::other("it is not a plain file")),
    }
}
