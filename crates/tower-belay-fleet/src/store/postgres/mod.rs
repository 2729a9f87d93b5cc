mod connection;

use std::sync::Arc;

use futures_util::FutureExt;
use tokio_postgres::types::Type;
use tower_belay_agent::checkpoint::{CheckpointError, Key, Ownership, Pending, Row, Store, Write};

use self::connection::{Server, Session, in_time};
use super::{Held, millis, own};

const VERSION: i64 = 1;
const SELECT: &str =
    "SELECT step, version, data, leased_until > clock_timestamp() FROM belay_steps WHERE run = $1";
/// The run's own row, with the empty name, sorts first.
const HASH: &str = "(CASE $2 WHEN '' THEN ''::bytea ELSE sha256(convert_to($2, 'UTF8')) END)";
const LEASED_UNTIL: &str =
    "(CASE $4 WHEN 0 THEN '-infinity' ELSE clock_timestamp() + $4 * interval '1 ms' END)";

/// Checkpoints on PostgreSQL, in the tables `belay_steps` and `belay_version`. Clones share a
/// connection.
///
/// Owning a run holds a session-level lock, so connect directly or through session pooling.
#[derive(Clone)]
pub struct PostgresStore(Arc<Server>);

impl PostgresStore {
    /// Connects, and creates the tables on first use.
    ///
    /// `url` is `postgres://user:password@host[:port]/database`. TLS is used if the server offers it,
    /// unless `sslmode` says `require` or `disable`, and the certificate is always verified.
    pub async fn connect(url: &str) -> Result<Self, CheckpointError> {
        let server = Server::new(url)?;
        let version = in_time(async {
            let session = server.session().await?;
            session.client.batch_execute(include_str!("schema.sql")).await?;
            session.client.query_one("SELECT version FROM belay_version", &[]).await?.try_get(0)
        });
        match version.await? {
            VERSION => Ok(Self(Arc::new(server))),
            newer if newer > VERSION => Err(CheckpointError::Newer(newer as u64)),
            other => Err(CheckpointError::Damaged(format!("belay_version holds {other}"))),
        }
    }

    async fn rows(&self, condition: String, key: Key<'_>) -> Result<Vec<Row>, CheckpointError> {
        let statement = format!("{SELECT} AND {condition}");
        let rows =
            self.0.query(&statement, &[(&key.run, Type::TEXT), (&key.step, Type::TEXT)]).await?;
        let read = |row: &tokio_postgres::Row| -> Result<Row, tokio_postgres::Error> {
            Ok(Row::new(
                row.try_get(0)?,
                row.try_get::<_, i64>(1)? as u64,
                row.try_get(2)?,
                row.try_get(3)?,
            ))
        };
        rows.iter().map(read).collect::<Result<_, _>>().map_err(damaged)
    }

    async fn take(self, run: String) -> Result<Option<Held>, CheckpointError> {
        in_time(async {
            let Session { client, connection } = self.0.session().await?;
            let lock = "SELECT pg_try_advisory_lock(hashtextextended($1, 'belay_steps'::regclass::oid::bigint))";
            let taken: bool = client.query_one(lock, &[&run]).await?.try_get(0)?;
            Ok(taken.then(|| connection.map(move |_| drop(client)).boxed()))
        })
        .await
    }
}

impl Store for PostgresStore {
    fn own<'a>(&'a self, run: &'a str) -> Pending<'a, Ownership> {
        let (store, name) = (self.clone(), run.to_owned());
        Box::pin(own(run, move || store.clone().take(name.clone())))
    }

    fn get<'a>(&'a self, key: Key<'a>) -> Pending<'a, Option<Row>> {
        Box::pin(async move { Ok(self.rows(format!("hash = {HASH}"), key).await?.pop()) })
    }

    fn put<'a>(&'a self, write: Write<'a>) -> Pending<'a, bool> {
        let statement = match write.replaces {
            0 => format!(
                "INSERT INTO belay_steps VALUES ($1, {HASH}, $2, $3 + 1, {LEASED_UNTIL}, $5)
                 ON CONFLICT DO NOTHING RETURNING 1"
            ),
            _ => format!(
                "UPDATE belay_steps SET version = $3 + 1, leased_until = {LEASED_UNTIL}, data = $5
                 WHERE run = $1 AND hash = {HASH} AND version = $3 RETURNING 1"
            ),
        };
        Box::pin(async move {
            let (Key { run, step, .. }, replaces, lease) =
                (write.key, write.replaces as i64, millis(write.lease));
            let (text, number) = (Type::TEXT, Type::INT8);
            let parameters = [
                (&run as _, text.clone()),
                (&step as _, text.clone()),
                (&replaces as _, number.clone()),
                (&lease as _, number),
                (&write.data as _, text),
            ];
            let rows = match write.durable {
                true => self.0.query_durably(&statement, &parameters).await?,
                false => self.0.query(&statement, &parameters).await?,
            };
            Ok(!rows.is_empty())
        })
    }

    fn after<'a>(&'a self, key: Key<'a>) -> Pending<'a, Vec<Row>> {
        Box::pin(self.rows(format!("hash > {HASH} ORDER BY hash LIMIT 256"), key))
    }

    fn runs(&self) -> Pending<'_, Vec<String>> {
        Box::pin(async move {
            let rows = self.0.query("SELECT DISTINCT run FROM belay_steps", &[]).await?;
            rows.iter().map(|row| row.try_get(0).map_err(damaged)).collect()
        })
    }

    fn clear<'a>(&'a self, run: &'a str) -> Pending<'a, ()> {
        Box::pin(async move {
            self.0
                .query("DELETE FROM belay_steps WHERE run = $1", &[(&run, Type::TEXT)])
                .await
                .map(drop)
        })
    }
}

fn damaged(error: impl std::error::Error) -> CheckpointError {
    CheckpointError::Damaged(format!("belay_steps: {error}"))
}

impl std::fmt::Debug for PostgresStore {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PostgresStore").finish_non_exhaustive()
    }
}
