//! What there is to summarise: the files of a folder, or the lines of a URL list.

use std::path::Path;

use anyhow::{Context, ensure};
use serde::Serialize;
use tower_belay_agent::batch::{TextFile, read_text};
use url::Url;

/// An id, and where the text is.
pub(crate) type Document = (String, Place);

/// A checkpoint redoes a document whose place has changed.
#[derive(Clone, Serialize)]
pub(crate) enum Place {
    File(TextFile),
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

fn in_folder(folder: &Path, checkpoint: Option<&Path>) -> anyhow::Result<Vec<Document>> {
    let files = TextFile::in_folder(folder, checkpoint)?;
    Ok(files.into_iter().map(|(name, file)| (name, Place::File(file))).collect())
}

fn in_url_list(file: &Path) -> anyhow::Result<Vec<Document>> {
    let text = read_text(file)?;
    let lines = text.lines().flat_map(|line| line.split('\r'));
    let documents: Vec<_> = (1..).zip(lines).filter_map(|(n, line)| in_line(n, line)).collect();
    ensure!(
        documents.is_empty() || documents.iter().any(|(_, place)| matches!(place, Place::Web(_))),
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
    Some(((*words.first()?).to_owned(), place))
}
