use std::sync::{Arc, LazyLock};

use futures_util::{FutureExt, StreamExt, TryFutureExt};
use redis::{FromRedisValue, RedisError, RedisResult, Script, ScriptInvocation};
use tower_belay_agent::checkpoint::{CheckpointError, Key, Ownership, Pending, Row, Store, Write};

use super::{Held, millis, own};
use crate::fleet::Node;
use crate::link::{in_time, will_pass};

static ROWS: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("rows.lua")));
static LISTENERS: LazyLock<Script> =
    LazyLock::new(|| Script::new("return redis.call('PUBSUB', 'NUMSUB', ARGV[1])[2]"));

type Stored = (String, u64, String, bool);

/// Checkpoints on Redis, from [`Fleet::store`](crate::Fleet::store).
///
/// A *once* step is safe across a restart of Redis only with `appendonly yes` and
/// `appendfsync always`, and with a memory policy that evicts nothing.
#[derive(Clone)]
pub struct RedisStore(Arc<Node>);

impl RedisStore {
    pub(crate) fn new(node: Arc<Node>) -> Self {
        Self(node)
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
        script.arg(write.replaces).arg(millis(write.lease)).arg(write.data);
        self.run(script)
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
