//! What there is to summarise: the files of a folder, or the lines of a URL list.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde::Serialize;
use sha2::{Digest, Sha256};
use url::Url;

/// For a document, and for a list of URLs.
pub(crate) const LARGEST: usize = 8 << 20;

#[derive(Clone)]
pub(crate) struct Document {
    pub(crate) id: String,
    pub(crate) place: Place,
}

/// A checkpoint redoes a document whose place has changed.
#[derive(Clone, Serialize)]
pub(crate) enum Place {
    File {
        #[serde(skip)]
        path: PathBuf,
        digest: Option<Vec<u8>>,
    },
    Web(Link),
    /// A line that names no document, and why. It fails alone.
    Nowhere(String),
}

#[derive(Clone, Serialize)]
pub(crate) struct Link {
    pub(crate) source: Url,
    pub(crate) mirror: Option<Url>,
}

pub(crate) fn list(input: &Path, checkpoint: Option<&Path>) -> anyhow::Result<Vec<Document>> {
    let documents = if input.is_dir() { in_folder(input, checkpoint) } else { in_url_list(input) };
    let documents = documents.with_context(|| format!("cannot read {}", input.display()))?;
    ensure!(!documents.is_empty(), "{} holds no documents", input.display());
    Ok(documents)
}

/// UTF-8, or UTF-16 with a byte-order mark.
pub(crate) fn read_text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(LARGEST as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > LARGEST {
        return Err(io::Error::other("it is over the limit of 8 MiB"));
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) if !text.contains('\0') => Ok(text.into_owned()),
        _ => Err(io::Error::other("it is not UTF-8 text; save it as UTF-8")),
    }
}

/// Hidden files and subfolders are left out, and so are the checkpoint's own files.
fn in_folder(folder: &Path, checkpoint: Option<&Path>) -> anyhow::Result<Vec<Document>> {
    let (folder, checkpoint) =
        (folder.canonicalize()?, checkpoint.and_then(|it| it.canonicalize().ok()));
    let is_ours = |path: &Path| {
        let mut ours = ["", "-wal", "-shm", "-journal"].into_iter();
        checkpoint
            .as_ref()
            .is_some_and(|file| ours.any(|end| *path == format!("{}{end}", file.display())))
    };
    let mut documents = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let id = entry.file_name().to_string_lossy().into_owned();
        let place = match entry.path() {
            path if id.starts_with('.') || path.is_dir() || is_ours(&path) => continue,
            // Reading a pipe or a device might never end.
            path if path.exists() && !path.is_file() => Place::Nowhere("not a plain file".into()),
            path => Place::File {
                digest: read_text(&path).ok().map(|it| Sha256::digest(it).to_vec()),
                path,
            },
        };
        documents.push(Document { id, place });
    }
    documents.sort_by(|a, b| a.id.cmp(&b.id));
    Ok(documents)
}

fn in_url_list(file: &Path) -> anyhow::Result<Vec<Document>> {
    let text = read_text(file)?;
    let lines = text.lines().flat_map(|line| line.split('\r'));
    let documents: Vec<_> = (1..).zip(lines).filter_map(|(n, line)| in_line(n, line)).collect();
    ensure!(
        documents.is_empty() || documents.iter().any(|it| matches!(it.place, Place::Web(_))),
        "no line is an http or https URL; INPUT is a folder of text files or a list of URLs"
    );
    Ok(documents)
}

/// `URL [MIRROR] [# comment]`
fn in_line(number: usize, line: &str) -> Option<Document> {
    // Joined files leave byte-order marks in the middle, and pasting leaves zero-width spaces.
    let is_gap = |c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}');
    let words = line.split(is_gap).filter(|word| !word.is_empty());
    let words: Vec<_> = words.take_while(|word| !word.starts_with('#')).collect();
    let web =
        |word: &&str| Url::parse(word).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let place = match &words.iter().map(web).collect::<Vec<_>>()[..] {
        [Some(source)] => Place::Web(Link { source: source.clone(), mirror: None }),
        [Some(source), mirror @ Some(_)] => {
            Place::Web(Link { source: source.clone(), mirror: mirror.clone() })
        }
        _ => Place::Nowhere(format!(
            "line {number} should be an http or https URL, and then a space and a mirror's or nothing"
        )),
    };
    Some(Document { id: (*words.first()?).to_owned(), place })
}
