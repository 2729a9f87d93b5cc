mod owner;
mod schema;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use rusqlite::{Connection, OptionalExtension, params};

use self::owner::Owner;
use super::{CheckpointError, Key, Ownership, Pending, Row, Store, Write};
use crate::util::{lock, opaque_debug};

const COLUMNS: &str = "SELECT step, version, data, leased_until FROM steps";

/// Checkpoints in one SQLite file, on a local disk. Clones share the connection.
///
/// Every write survives the death of the process. Those that a side effect depends on also survive
/// a power cut. Locks are kept beside the file, in a folder whose name ends in `-locks`.
#[derive(Clone)]
pub struct SqliteStore {
    connection: Arc<Mutex<Connection>>,
    locks: PathBuf,
}

opaque_debug!(SqliteStore);

impl SqliteStore {
    /// Opens or creates the file. One that is damaged, newer or not ours is left as it is.
    pub async fn open(path: impl AsRef<Path>) -> Result<Self, CheckpointError> {
        // An absolute path is never one of SQLite's special names, such as `:memory:`.
        let path = std::path::absolute(path).map_err(failed)?;
        blocking(move || {
            let connection = Arc::new(Mutex::new(schema::open(&path)?));
            // Every name for the file must lead to the same locks.
            let mut locks = path.canonicalize().map_err(failed)?.into_os_string();
            locks.push("-locks");
            Ok(Self { connection, locks: locks.into() })
        })
        .await
    }

    fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Pending<'static, T> {
        let connection = self.connection.clone();
        Box::pin(blocking(move || work(&lock(&connection)).map_err(schema::explain)))
    }
}

impl Store for SqliteStore {
    fn own<'a>(&'a self, run: &'a str) -> Pending<'a, Ownership> {
        let (locks, run) = (self.locks.clone(), run.to_owned());
        Box::pin(blocking(move || match Owner::take(&locks, &run).map_err(failed)? {
            Some(owner) => Ok(Box::new(owner) as Ownership),
            None => Err(CheckpointError::Busy(run)),
        }))
    }

    fn get<'a>(&'a self, key: Key<'a>) -> Pending<'a, Option<Row>> {
        let key = [key.run, key.step].map(str::to_owned);
        self.with(move |db| {
            db.prepare_cached(&format!("{COLUMNS} WHERE run = ? AND step = ?"))?
                .query_row(key, row)
                .optional()
        })
    }

    fn put<'a>(&'a self, write: Write<'a>) -> Pending<'a, bool> {
        let [run, step, data] = [write.key.run, write.key.step, write.data].map(str::to_owned);
        let Write { replaces, lease, durable, .. } = write;
        let statement = match replaces {
            0 => "INSERT INTO steps VALUES (?1, ?2, ?3 + 1, ?4, ?5) ON CONFLICT DO NOTHING",
            _ => {
                "UPDATE steps SET version = ?3 + 1, leased_until = ?4, data = ?5
                  WHERE run = ?1 AND step = ?2 AND version = ?3"
            }
        };
        self.with(move |db| {
            db.pragma_update(None, "synchronous", if durable { "FULL" } else { "NORMAL" })?;
            let until = if lease.is_zero() { 0 } else { millis_from_now(lease) };
            Ok(db.prepare_cached(statement)?.execute(params![
                run,
                step,
                replaces as i64,
                until,
                data
            ])? == 1)
        })
    }

    fn after<'a>(&'a self, key: Key<'a>) -> Pending<'a, Vec<Row>> {
        let key = [key.run, key.step].map(str::to_owned);
        let query = format!("{COLUMNS} WHERE run = ? AND step > ? ORDER BY step LIMIT 256");
        self.with(move |db| db.prepare_cached(&query)?.query_map(key, row)?.collect())
    }

    fn runs(&self) -> Pending<'_, Vec<String>> {
        self.with(|db| {
            db.prepare("SELECT DISTINCT run FROM steps")?.query_map([], |it| it.get(0))?.collect()
        })
    }

    fn clear<'a>(&'a self, run: &'a str) -> Pending<'a, ()> {
        let run = run.to_owned();
        self.with(move |db| db.execute("DELETE FROM steps WHERE run = ?", [run]).map(drop))
    }

    fn can_fail_over(&self) -> bool {
        false
    }
}

fn row(row: &rusqlite::Row<'_>) -> rusqlite::Result<Row> {
    let leased = row.get::<_, i64>(3)? > millis_from_now(Duration::ZERO);
    Ok(Row::new(row.get(0)?, row.get::<_, i64>(1)? as u64, row.get(2)?, leased))
}

fn millis_from_now(wait: Duration) -> i64 {
    let time = UNIX_EPOCH.elapsed().unwrap_or_default().saturating_add(wait);
    time.as_millis().try_into().unwrap_or(i64::MAX)
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, CheckpointError> + Send + 'static,
) -> Result<T, CheckpointError> {
    tokio::task::spawn_blocking(work).await.map_err(failed)?
}

fn failed(error: impl Into<tower::BoxError>) -> CheckpointError {
    CheckpointError::Store(error.into())
}

#[cfg(test)]
mod tests {
    use tower_belay::{Effect, Run};

    use super::*;
    use crate::checkpoint::{Checkpoint, StepError};

    #[tokio::test]
    async fn a_full_disk_is_a_clear_error_and_loses_nothing() {
        let (folder, run) = (tempfile::tempdir().unwrap(), Run::builder().build().unwrap());
        let store = SqliteStore::open(folder.path().join("full.db")).await.unwrap();
        let checkpoint = Checkpoint::open(store.clone(), "run", &run).await.unwrap();
        let save = async |name, text: String| {
            checkpoint.step(name, "", Effect::Repeatable, async { Ok(text.into()) }).await
        };
        save("small", "kept".into()).await.unwrap();

        // SQLite reports this limit exactly as it does a full disk.
        store.with(|db| db.pragma_update(None, "max_page_count", 1)).await.unwrap();
        let Err(StepError::Checkpoint(CheckpointError::Store(cause))) =
            save("big", "x".repeat(99_999)).await
        else {
            panic!("the write should have failed");
        };
        assert!(cause.to_string().contains("disk is full"));
        assert_eq!(save("small", "redone".into()).await.unwrap().value, "kept");
    }
}
