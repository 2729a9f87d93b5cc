//! Opens a file, and changes nothing in it until it is known to be ours, whole and not too new.

use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE;
use rusqlite::{Connection, Error, ErrorCode, TransactionBehavior};

use crate::checkpoint::CheckpointError;

/// "BLAY"
const APPLICATION: i64 = 0x424c_4159;
const VERSION: i64 = 1;
const LONGEST_WAIT: Duration = Duration::from_secs(10);

const CREATE: &str = "CREATE TABLE steps (
    run TEXT NOT NULL,
    step TEXT NOT NULL,
    version INTEGER NOT NULL,
    leased_until INTEGER NOT NULL,
    data TEXT NOT NULL,
    PRIMARY KEY (run, step)
) STRICT";

pub(super) fn open(path: &Path) -> Result<Connection, CheckpointError> {
    let damaged = |why: &str| Err(CheckpointError::Damaged(format!("{}: {why}", path.display())));
    // SQLite takes a file of one byte for an empty one, and would write over it.
    if path.metadata().is_ok_and(|file| file.len() == 1) {
        return damaged("file is not a database");
    }
    let mut connection = Connection::open(path).map_err(explain)?;
    connection.busy_timeout(LONGEST_WAIT).map_err(explain)?;
    connection.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true).map_err(explain)?;

    match identify(&mut connection).map_err(explain) {
        Ok((APPLICATION, VERSION)) => {}
        Ok((APPLICATION, version)) if version > VERSION => {
            return Err(CheckpointError::Newer(version as u64));
        }
        Ok(_) => return damaged("it is another program's database"),
        Err(CheckpointError::Damaged(why)) => return damaged(&why),
        Err(other) => return Err(other),
    }
    let verdict: String =
        connection.query_row("PRAGMA integrity_check(1)", [], |row| row.get(0)).map_err(explain)?;
    if verdict != "ok" {
        return damaged(&verdict.replace('\n', " "));
    }
    connection.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false).map_err(explain)?;
    switch_to_wal(&connection)?;
    Ok(connection)
}

/// The switch reads before it writes, so SQLite fails at once if another opener holds the file:
/// to wait with a read lock could deadlock.
#[expect(clippy::disallowed_types, reason = "a blocked thread waits in real time")]
fn switch_to_wal(connection: &Connection) -> Result<(), CheckpointError> {
    let started = std::time::Instant::now();
    loop {
        match connection.pragma_update(None, "journal_mode", "WAL").map_err(explain) {
            Err(CheckpointError::Unavailable(_)) if started.elapsed() < LONGEST_WAIT => {
                sleep(Duration::from_millis(5));
            }
            result => return result,
        }
    }
}

/// The file's application and version. An empty file is made ours first.
fn identify(connection: &mut Connection) -> rusqlite::Result<(i64, i64)> {
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let number = |query: &str| transaction.query_row(query, [], |row| row.get::<_, i64>(0));
    let identity = (number("PRAGMA application_id")?, number("PRAGMA user_version")?);
    if identity != (0, 0) || number("SELECT count(*) FROM sqlite_schema")? > 0 {
        return Ok(identity);
    }
    transaction.execute_batch(CREATE)?;
    transaction.pragma_update(None, "application_id", APPLICATION)?;
    transaction.pragma_update(None, "user_version", VERSION)?;
    transaction.commit()?;
    Ok((APPLICATION, VERSION))
}

pub(super) fn explain(error: Error) -> CheckpointError {
    let unreadable = matches!(error, Error::Utf8Error(..) | Error::InvalidColumnType(..));
    match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => {
            CheckpointError::Unavailable(error.into())
        }
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
            CheckpointError::Damaged(error.to_string())
        }
        _ if unreadable => CheckpointError::Damaged(error.to_string()),
        _ => CheckpointError::Store(error.to_string().into()),
    }
}
