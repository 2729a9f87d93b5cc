//! The SQLite store's files.

use std::fs;
use std::path::Path;

use tower_belay_agent::checkpoint::{Checkpoint, CheckpointError, SqliteStore, conformance};

use crate::*;

pub(crate) async fn open(path: &Path, run: &Run) -> Result<Checkpoint, CheckpointError> {
    Checkpoint::open(SqliteStore::open(path).await?, "night", run).await
}

#[tokio::test]
async fn workers_that_start_together_can_all_open_a_new_file() {
    let folder = tempfile::tempdir().unwrap();
    for round in 0..100 {
        let path = folder.path().join(format!("{round}.db"));
        let opening = (0..4).map(|_| SqliteStore::open(&path));
        futures_util::future::try_join_all(opening).await.unwrap();
    }
}

#[tokio::test]
async fn sqlite_conforms() {
    let folder = tempfile::tempdir().unwrap();
    conformance(SqliteStore::open(folder.path().join("a.db")).await.unwrap()).await.unwrap();
    let locks = fs::read_dir(folder.path().join("a.db-locks")).unwrap();
    assert_eq!(locks.map(|it| it.unwrap().file_name()).collect::<Vec<_>>(), ["gate"]);
}

#[tokio::test]
async fn a_damaged_newer_or_foreign_file_is_an_error_and_is_left_as_it_is() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.db");
    let checkpoint = open(&path, &unlimited()).await.unwrap();
    for name in (0..100).map(|number| number.to_string()) {
        let work = async { Ok(format!("the answer to {name}").into()) };
        checkpoint.step::<String>(&name, "", Effect::Repeatable, work).await.unwrap();
    }
    drop(checkpoint);

    let good = fs::read(&path).unwrap();
    let with = |at: usize, bytes: &[u8]| [&good[..at], bytes, &good[at + bytes.len()..]].concat();
    let in_a_value = good.windows(12).position(|it| it == b"answer to 57").unwrap();
    // SQLite's header has the user version at byte 60, and the application at byte 68.
    for (bytes, words) in [
        (with(63, &[2]), "newer release"),
        (with(68, b"ELSE"), "another program's"),
        (with(in_a_value, b"b"), "wrong checksum"),
        (with(4_096, &[0xff; 64]), "damaged"),
        (good[..good.len() / 2].to_vec(), "damaged"),
        (b"notes that I meant to keep\n".to_vec(), "damaged"),
        (b"x".to_vec(), "damaged"),
    ] {
        fs::write(&path, &bytes).unwrap();
        let error = open(&path, &unlimited()).await.unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
        assert!(fs::read(&path).unwrap() == bytes, "changed after: {error}");
    }
}
