//! Replaces a file so that a crash leaves either the old one or the new.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;

pub(crate) fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let mut file = AtomicWriteFile::open(path)?;
    file.write_all(contents)?;
    file.commit()
}

/// The file that `path` leads to, which need not exist yet. A rename would replace a link to it.
pub(crate) fn through_links(path: &Path) -> io::Result<PathBuf> {
    match (fs::canonicalize(path), fs::read_link(path)) {
        (Err(error), Ok(target)) if error.kind() == ErrorKind::NotFound => {
            through_links(&path.with_file_name("").join(target))
        }
        (Err(error), _) if error.kind() == ErrorKind::NotFound => std::path::absolute(path),
        (real, _) => real,
    }
}
