//! Connections to PostgreSQL that time out and come back.

use std::error::Error as _;
use std::sync::Arc;
use std::time::Duration;

use rustls::{ClientConfig, RootCertStore};
use tokio::sync::Mutex;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Config, Error};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;
use tower_belay_agent::checkpoint::CheckpointError;

use crate::store::replicas::{Primary, Replicas};

/// For one statement, connecting included.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Logical subscribers and archivers cannot be promoted. A role without `pg_read_all_stats` sees none.
const STANDBYS: &str =
    "FROM pg_stat_replication WHERE state = 'streaming' AND replay_lsn IS NOT NULL AND pid NOT IN
    (SELECT active_pid FROM pg_replication_slots WHERE slot_type = 'logical' AND active)";

pub(super) struct Server {
    config: Config,
    tls: MakeRustlsConnect,
    shared: Mutex<Option<Arc<Session>>>,
    replicas: Replicas,
}

pub(super) struct Session {
    pub(super) client: Client,
    pub(super) connection: AbortOnDropHandle<Result<(), Error>>,
}

impl Server {
    pub(super) fn new(url: &str) -> Result<Self, CheckpointError> {
        // Certificates and host names are always verified, so these all mean the same.
        let url = url
            .trim()
            .replace("sslmode=verify-full", "sslmode=require")
            .replace("sslmode=verify-ca", "sslmode=require");
        let mut config: Config = url.parse().ok().filter(|it: &Config| !it.get_hosts().is_empty()).ok_or_else(|| {
            let form = "the URL must look like postgres://user:password@host[:port]/database[?sslmode=require], \
                        with any special characters in the password percent-encoded";
            CheckpointError::Unsuitable(form.into())
        })?;
        config.keepalives_idle(Duration::from_secs(30));

        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        let tls = ClientConfig::builder_with_provider(
            rustls::crypto::aws_lc_rs::default_provider().into(),
        );
        let tls = tls
            .with_safe_default_protocol_versions()
            .map_err(|it| CheckpointError::Store(it.into()))?;
        let tls = MakeRustlsConnect::new(tls.with_root_certificates(roots).with_no_client_auth());
        Ok(Self { config, tls, shared: Mutex::default(), replicas: Replicas::default() })
    }

    pub(super) async fn session(&self) -> Result<Session, Error> {
        let (client, connection) = self.config.connect(self.tls.clone()).await?;
        Ok(Session { client, connection: AbortOnDropHandle::new(tokio::spawn(connection)) })
    }

    /// Runs one statement on the shared connection.
    pub(super) async fn query(
        &self,
        statement: &str,
        parameters: Parameters<'_>,
    ) -> Result<Vec<tokio_postgres::Row>, CheckpointError> {
        let session = in_time(self.shared()).await?;
        self.query_on(&session, statement, parameters).await
    }

    /// The same, and then waits until a standby, if there is one, has what it wrote.
    pub(super) async fn query_durably(
        &self,
        statement: &str,
        parameters: Parameters<'_>,
    ) -> Result<Vec<tokio_postgres::Row>, CheckpointError> {
        // One session cannot span a failover.
        let session = in_time(self.shared()).await?;
        let rows = self.query_on(&session, statement, parameters).await?;
        let look = format!(
            "SELECT pg_postmaster_start_time()::text, (SELECT pg_current_wal_lsn()::text {STANDBYS} LIMIT 1)"
        );
        let Some(row) = self.query_on(&session, &look, &[]).await?.pop() else { return Ok(rows) };
        let (id, mut position): (String, Option<String>) = (row.get(0), row.get(1));
        let Some(patience) =
            self.replicas.patience(&Primary { id, has_replicas: position.is_some() })
        else {
            return Ok(rows);
        };
        if position.is_none() {
            position = self
                .query_on(&session, "SELECT pg_current_wal_lsn()::text", &[])
                .await?
                .pop()
                .map(|it| it.get(0));
        }
        let (has_it, mut pause) =
            (format!("SELECT 1 {STANDBYS} AND flush_lsn >= $1::pg_lsn"), Duration::from_millis(1));
        while patience.lasts()?
            && self.query_on(&session, &has_it, &[(&position, Type::TEXT)]).await?.is_empty()
        {
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(100));
        }
        Ok(rows)
    }

    async fn query_on(
        &self,
        session: &Session,
        statement: &str,
        parameters: Parameters<'_>,
    ) -> Result<Vec<tokio_postgres::Row>, CheckpointError> {
        let result = in_time(session.client.query_typed(statement, parameters)).await;
        if let (Err(CheckpointError::Unavailable(_)), Ok(mut shared)) =
            (&result, self.shared.try_lock())
        {
            *shared = None;
        }
        result
    }

    async fn shared(&self) -> Result<Arc<Session>, Error> {
        let mut shared = self.shared.lock().await;
        match shared.as_ref().filter(|session| !session.client.is_closed()) {
            Some(session) => Ok(session.clone()),
            None => Ok(shared.insert(Arc::new(self.session().await?)).clone()),
        }
    }
}

type Parameters<'a> = &'a [(&'a (dyn ToSql + Sync), Type)];

pub(super) async fn in_time<T>(
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, CheckpointError> {
    let result = tokio::time::timeout(TIMEOUT, work).await;
    result
        .map_err(|elapsed| CheckpointError::Unavailable(elapsed.into()))?
        .map_err(|error| explain(&error))
}

fn explain(error: &Error) -> CheckpointError {
    let text =
        error.source().map_or_else(|| error.to_string(), |cause| format!("{error}: {cause}"));
    let io = error.source().and_then(|cause| cause.downcast_ref::<std::io::Error>());
    if io.and_then(|io| io.get_ref()).is_some_and(|cause| cause.is::<rustls::Error>()) {
        let advice =
            "trust the server's authority through SSL_CERT_FILE, or add sslmode=disable to the URL";
        return CheckpointError::Store(format!("{text}; {advice}").into());
    }
    // Lost connections, conflicts between transactions, shutdowns, a full server, and a standby.
    let passing = |code: &str| {
        ["08", "40", "57", "53300", "25006"].iter().any(|class| code.starts_with(class))
    };
    match error.code().map_or(error.is_closed() || io.is_some(), |code| passing(code.code())) {
        true => CheckpointError::Unavailable(text.into()),
        false => CheckpointError::Store(text.into()),
    }
}
