//! One connection to Redis, which times out, reconnects, and says once when it is lost.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, Client, ErrorKind, FromRedisValue, RedisError, RedisResult,
    ScriptInvocation,
};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio::sync::Mutex;
use tower_belay::InvalidSetting;

use crate::lock;

/// For one exchange, connecting included.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Link {
    pub(crate) client: Client,
    prefix: String,
    connection: Mutex<Option<MultiplexedConnection>>,
    trouble: std::sync::Mutex<Option<String>>,
    /// Only a write shows that trouble is over, as a Redis that is read-only or full still answers.
    needs_writes: AtomicBool,
}

impl Link {
    pub(crate) fn new(url: &str, prefix: &str) -> Result<Self, InvalidSetting> {
        let client = Client::open(url.trim()).map_err(|_| {
            let form = "must look like redis://[user:password@]host[:port][/database], or rediss:// for \
                        TLS, with any special characters in the password percent-encoded";
            InvalidSetting::new("url", form)
        })?;
        // redis uses the process's provider, and panics if it cannot tell which that is.
        if url.trim().starts_with("rediss") && CryptoProvider::get_default().is_none() {
            _ = aws_lc_rs::default_provider().install_default();
        }
        Ok(Self {
            client,
            prefix: format!("{prefix}:v1"),
            connection: Mutex::default(),
            trouble: None.into(),
            needs_writes: false.into(),
        })
    }

    /// Another connection to the same server, for commands that block.
    #[cfg(feature = "checkpoint")]
    pub(crate) fn another(&self) -> Self {
        let (client, prefix) = (self.client.clone(), self.prefix.clone());
        Self {
            client,
            prefix,
            connection: Mutex::default(),
            trouble: None.into(),
            needs_writes: false.into(),
        }
    }

    pub(crate) fn key(&self, family: &str, name: &str) -> String {
        format!("{}:{family}:{name}", self.prefix)
    }

    pub(crate) fn is_up(&self) -> bool {
        lock(&self.trouble).is_none()
    }

    pub(crate) fn trouble(&self) -> Option<String> {
        lock(&self.trouble).clone()
    }

    pub(crate) async fn is_sentinel(&self) -> bool {
        let ask =
            async |mut it| redis::cmd("INFO").arg("server").query_async::<String>(&mut it).await;
        self.on_connection(ask).await.is_ok_and(|it| it.contains("_mode:sentinel"))
    }

    pub(crate) fn require_writes(&self) {
        self.needs_writes.store(true, Relaxed);
    }

    pub(crate) async fn run<T: FromRedisValue>(
        &self,
        script: &ScriptInvocation<'_>,
    ) -> RedisResult<T> {
        let result = self.exchange(script).await;
        if result.is_err() || !self.needs_writes.load(Relaxed) {
            self.note(result.as_ref().err());
        }
        result
    }

    /// For a script that always writes.
    pub(crate) async fn write<T: FromRedisValue>(
        &self,
        script: &ScriptInvocation<'_>,
    ) -> RedisResult<T> {
        let result = self.exchange(script).await;
        self.note(result.as_ref().err());
        result
    }

    fn note(&self, error: Option<&RedisError>) {
        let why = error.map(|error| match error.code() {
            Some("READONLY") => "it is read-only".to_owned(),
            Some("OOM") => "it is full".to_owned(),
            _ => error.to_string(),
        });
        let earlier = std::mem::replace(&mut *lock(&self.trouble), why.clone());
        match (earlier, why) {
            (None, Some(why)) => {
                tracing::warn!("Redis is unavailable, so this node acts alone: {why}")
            }
            (Some(_), None) => {
                tracing::info!("Redis is back, and this node has rejoined the fleet")
            }
            _ => {}
        }
    }

    /// As [`run`](Self::run), without a word in the log.
    pub(crate) async fn exchange<T: FromRedisValue>(
        &self,
        script: &ScriptInvocation<'_>,
    ) -> RedisResult<T> {
        self.on_connection(|mut it| async move { script.invoke_async(&mut it).await }).await
    }

    pub(crate) async fn on_connection<T, F: Future<Output = RedisResult<T>>>(
        &self,
        work: impl FnOnce(MultiplexedConnection) -> F,
    ) -> RedisResult<T> {
        let result = in_time(async { work(self.connection().await?).await }).await;
        // After a failover or a silent drop, only a new connection leads anywhere.
        if let (Err(_), Ok(mut connection)) = (&result, self.connection.try_lock()) {
            *connection = None;
        }
        result
    }

    async fn connection(&self) -> RedisResult<MultiplexedConnection> {
        let mut slot = self.connection.lock().await;
        if let Some(connection) = &*slot {
            return Ok(connection.clone());
        }
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        Ok(slot
            .insert(self.client.get_multiplexed_async_connection_with_config(&config).await?)
            .clone())
    }
}

pub(crate) async fn in_time<T>(work: impl Future<Output = RedisResult<T>>) -> RedisResult<T> {
    let result = tokio::time::timeout(TIMEOUT, work).await;
    result.unwrap_or_else(|_| Err(io::Error::from(io::ErrorKind::TimedOut).into()))
}

/// Whether trying again later can help.
pub(crate) fn will_pass(error: &RedisError) -> bool {
    let certificate = error.to_string().contains("certificate");
    let busy =
        matches!(error.code(), Some("LOADING" | "BUSY" | "READONLY" | "MASTERDOWN" | "TRYAGAIN"));
    busy || (error.kind() == ErrorKind::Io && !certificate)
}
