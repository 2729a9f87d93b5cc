use std::sync::{Arc, LazyLock};

use futures_util::{FutureExt, StreamExt, TryFutureExt};
use redis::{FromRedisValue, RedisError, RedisResult, Script, ScriptInvocation};
use tokio::sync::Mutex;
use tokio::time::Instant;
use tower_belay_agent::checkpoint::{CheckpointError, Key, Ownership, Pending, Row, Store, Write};

use super::replicas::{Primary, Replicas};
use super::{Held, millis, own};
use crate::link::{Link, in_time, will_pass};
use crate::node::Node;

static ROWS: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("rows.lua")));
static LISTENERS: LazyLock<Script> =
    LazyLock::new(|| Script::new("return redis.call('PUBSUB', 'NUMSUB', ARGV[1])[2]"));

type Stored = (String, u64, String, bool);

/// Checkpoints on Redis, from [`Fleet::store`](crate::Fleet::store).
///
/// A *once* step runs only when a replica, if there is one, has its start. For the step to be safe across
/// a restart of Redis too, set `appendonly yes`, `appendfsync always`, and a memory policy that evicts nothing.
#[derive(Clone)]
pub struct RedisStore(Arc<Node>, Arc<Replication>);

struct Replication {
    replicas: Replicas,
    /// `WAIT` blocks its connection.
    link: Link,
    /// A replica has whatever this server had taken by this time.
    acknowledged: Mutex<Option<(String, Instant)>>,
}

impl RedisStore {
    pub(crate) fn new(node: Arc<Node>) -> Self {
        let (replicas, acknowledged) = Default::default();
        let replication =
            Arc::new(Replication { replicas, link: node.link.another(), acknowledged });
        Self(node, replication)
    }

    /// For a write that the server `id` has just taken. One wait serves all the writes before it.
    async fn replicate(&self, id: String, count: i64) -> Result<(), CheckpointError> {
        let (written, Replication { replicas, link, acknowledged }) = (Instant::now(), &*self.1);
        let wait = |least: u8| {
            link.on_connection(move |mut it| async move {
                redis::cmd("WAIT").arg(least).arg(1_000).query_async::<u32>(&mut it).await
            })
        };
        // Without the right to ask, the replicas that have acknowledged earlier writes have to do.
        let has_replicas = count > 0 || (count < 0 && wait(0).await.is_ok_and(|it| it > 0));
        let primary = Primary { id, has_replicas };
        let Some(patience) = replicas.patience(&primary) else { return Ok(()) };
        let mut acknowledged = acknowledged.lock().await;
        if acknowledged.as_ref().is_some_and(|(id, until)| *id == primary.id && written < *until) {
            return Ok(());
        }
        let (marked, mut mark) = (Instant::now(), ROWS.key(link.key("runs", "all")));
        let id: String =
            link.exchange(mark.key(link.key("mark", "")).arg("mark")).await.map_err(explain)?;
        if id != primary.id {
            return Err(CheckpointError::Unavailable("Redis has failed over".into()));
        }
        while patience.lasts()? {
            if wait(1).await.map_err(explain)? > 0 {
                *acknowledged = Some((id, marked));
                break;
            }
        }
        Ok(())
    }

    fn script(&self, operation: &str, run: &str, step: &str) -> ScriptInvocation<'static> {
        let link = &self.0.link;
        let mut script = ROWS.key(link.key("runs", "all"));
        script
            .key(link.key("rows", run))
            .key(link.key("steps", run))
            .arg(operation)
            .arg(run)
            .arg(step);
        script
    }

    fn run<T: FromRedisValue + Send>(&self, script: ScriptInvocation<'static>) -> Pending<'_, T> {
        Box::pin(async move { self.0.link.run(&script).await.map_err(explain) })
    }

    /// The owner is a channel's only subscriber, which ends with its connection.
    async fn take(self, channel: String) -> RedisResult<Option<Held>> {
        let mut subscription = in_time(self.0.link.client.get_async_pubsub()).await?;
        in_time(subscription.subscribe(&channel)).await?;
        let subscribers: u32 = self.0.link.exchange(&LISTENERS.arg(&channel)).await?;
        Ok((subscribers == 1).then(|| subscription.into_on_message().count().map(drop).boxed()))
    }
}

impl Store for RedisStore {
    fn own<'a>(&'a self, run: &'a str) -> Pending<'a, Ownership> {
        // Channels are common to all of a server's databases.
        let database = self.0.link.client.get_connection_info().redis_settings().db();
        let (store, channel) =
            (self.clone(), self.0.link.key("owner", &format!("{database}:{run}")));
        Box::pin(own(run, move || store.clone().take(channel.clone()).map_err(explain)))
    }

    fn get<'a>(&'a self, key: Key<'a>) -> Pending<'a, Option<Row>> {
        Box::pin(
            self.run(self.script("get", key.run, key.step)).map_ok(|it: Option<_>| it.map(row)),
        )
    }

    fn put<'a>(&'a self, write: Write<'a>) -> Pending<'a, bool> {
        let mut script = self.script("put", write.key.run, write.key.step);
        script.arg(write.replaces).arg(millis(write.lease)).arg(write.data).arg(write.durable);
        Box::pin(async move {
            let (is_written, id, replicas) = self.run(script).await?;
            // A write that is refused may be one that is being tried again, and has not been acknowledged.
            if write.durable {
                self.replicate(id, replicas).await?;
            }
            Ok(is_written)
        })
    }

    fn after<'a>(&'a self, key: Key<'a>) -> Pending<'a, Vec<Row>> {
        let page = self.run(self.script("after", key.run, key.step));
        Box::pin(page.map_ok(|rows: Vec<_>| rows.into_iter().map(row).collect()))
    }

    fn runs(&self) -> Pending<'_, Vec<String>> {
        self.run(self.script("runs", "", ""))
    }

    fn clear<'a>(&'a self, run: &'a str) -> Pending<'a, ()> {
        self.run(self.script("clear", run, ""))
    }
}

fn row((step, version, data, leased): Stored) -> Row {
    Row::new(step, version, data, leased)
}

fn explain(error: RedisError) -> CheckpointError {
    match will_pass(&error) {
        true => CheckpointError::Unavailable(error.into()),
        false => CheckpointError::Store(error.into()),
    }
}

impl std::fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("RedisStore").finish_non_exhaustive()
    }
}
