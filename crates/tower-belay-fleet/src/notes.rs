//! Short texts that outlast a process, in a file or on a fleet's Redis.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use crate::files::{replace, through_links};
use crate::lock;
use crate::node::Node;

/// A file keeps this many, and drops those that would end soonest.
const MOST_NOTES: usize = 500_000;
/// It is written afresh when it has this many more lines than twice its notes.
const SPARE_LINES: usize = 10_000;

/// Short texts by key, each kept for a time. Clones share them.
///
/// The proxy keeps here who owns each stored id, and which requests are in doubt.
#[derive(Clone)]
pub struct Notes(Home);

#[derive(Clone)]
enum Home {
    File(Arc<Mutex<Log>>),
    Redis(Arc<Node>),
}

/// Each line is a JSON array of a key, its end in Unix seconds, and its text. The last for a key counts.
struct Log {
    path: PathBuf,
    file: File,
    lines: usize,
    notes: HashMap<String, (u64, String)>,
}

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

impl Notes {
    /// Keeps them in the file at `path`, which is made if it is missing. Only one process may use it.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        let path = through_links(path.as_ref())?;
        let text = match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            text => text?,
        };
        // A crash can leave half a line at the end.
        let lines = text.split_inclusive('\n').filter(|it| it.ends_with('\n'));
        let read = |line| serde_json::from_str(line).map(|(key, ends, text)| (key, (ends, text)));
        let damaged = |_| {
            io::Error::new(ErrorKind::InvalidData, "it is damaged; restore it, or move it away")
        };
        let log =
            Log::rewritten(path, &mut lines.map(read).collect::<Result<_, _>>().map_err(damaged)?)?;
        Ok(Self(Home::File(Arc::new(Mutex::new(log)))))
    }

    pub(crate) fn on(node: Arc<Node>) -> Self {
        Self(Home::Redis(node))
    }

    /// The text under each key, in order.
    pub async fn get(&self, keys: &[String]) -> io::Result<Vec<Option<String>>> {
        match &self.0 {
            Home::File(log) => {
                let notes = &lock(log).notes;
                Ok(keys
                    .iter()
                    .map(|key| notes.get(key).filter(|it| it.0 > now()).map(|it| it.1.clone()))
                    .collect())
            }
            Home::Redis(node) => {
                let mut command = redis::cmd("MGET");
                command.arg(Vec::from_iter(keys.iter().map(|it| node.link.key("note", it))));
                node.link
                    .on_connection(async |mut it| command.query_async(&mut it).await)
                    .await
                    .map_err(io::Error::other)
            }
        }
    }

    /// Keeps `text` for as long as it `lasts`. With no time at all, it forgets the key.
    pub async fn set(&self, key: &str, text: &str, lasts: Duration) -> io::Result<()> {
        match &self.0 {
            Home::File(log) => lock(log).append(key, now().saturating_add(lasts.as_secs()), text),
            Home::Redis(node) => {
                let (key, mut command) = (node.link.key("note", key), redis::Cmd::new());
                match lasts.as_secs() {
                    0 => command.arg("DEL").arg(key),
                    seconds => command.arg("SET").arg(key).arg(text).arg("EX").arg(seconds),
                };
                node.link
                    .on_connection(async |mut it| command.exec_async(&mut it).await)
                    .await
                    .map_err(io::Error::other)
            }
        }
    }
}

impl Log {
    /// Takes the notes only if it succeeds.
    fn rewritten(path: PathBuf, notes: &mut HashMap<String, (u64, String)>) -> io::Result<Self> {
        let mut ends = Vec::from_iter(notes.values().map(|it| it.0));
        let soonest =
            ends.len().checked_sub(MOST_NOTES).map_or(0, |at| *ends.select_nth_unstable(at).1);
        notes.retain(|_, it| it.0 > now() && it.0 >= soonest);
        let lines = String::from_iter(notes.iter().map(|(key, it)| line(key, it.0, &it.1)));
        replace(&path, lines.as_bytes())?;
        let file = File::options().append(true).open(&path)?;
        Ok(Self { path, file, lines: notes.len(), notes: std::mem::take(notes) })
    }

    fn append(&mut self, key: &str, ends: u64, text: &str) -> io::Result<()> {
        match ends > now() {
            true => self.notes.insert(key.into(), (ends, text.into())),
            false => self.notes.remove(key),
        };
        if self.lines >= 2 * self.notes.len().min(MOST_NOTES) + SPARE_LINES {
            *self = Self::rewritten(self.path.clone(), &mut self.notes)?;
            return Ok(());
        }
        self.lines += 1;
        // Nothing may follow half a line.
        self.file
            .write_all(line(key, ends, text).as_bytes())
            .inspect_err(|_| self.lines = usize::MAX)
    }
}

fn line(key: &str, ends: u64, text: &str) -> String {
    format!("{}\n", serde_json::json!([key, ends, text]))
}

impl std::fmt::Debug for Notes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Notes").finish_non_exhaustive()
    }
}
