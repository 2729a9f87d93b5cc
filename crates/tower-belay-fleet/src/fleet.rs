use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

use redis::Script;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;
use tower_belay::InvalidSetting;
use tower_belay::admission::AdmissionHandle;
use tower_belay::breaker::BreakerHandle;

use crate::advice::Advice;
use crate::budget::Home;
use crate::link::{Link, will_pass};
use crate::node::Node;
use crate::{BudgetBuilder, ConnectError, Period, lock};

/// This process's place in a fleet. Clones share it.
///
/// Keep it alive: breakers are shared until it is dropped or shut down.
#[derive(Clone)]
pub struct Fleet {
    pub(crate) node: Arc<Node>,
    advice: Arc<Advice>,
    sharing: CancellationToken,
    /// Each stops the sharing of one rate when it is dropped.
    rates: Arc<Mutex<Vec<DropGuard>>>,
    _shares_until_dropped: Arc<DropGuard>,
}

/// Builds a [`Fleet`].
#[must_use]
pub struct FleetBuilder {
    url: String,
    prefix: String,
    reporters: u32,
}

impl Fleet {
    /// `url` is `redis://[user:password@]host[:port][/database]`, or `rediss://` for TLS.
    pub fn builder(url: &str) -> FleetBuilder {
        FleetBuilder { url: url.into(), prefix: "belay".into(), reporters: 2 }
    }

    /// Shares a breaker's trips and pauses, and those of its keys, with every node that shares one
    /// of the same name. Calls still decide locally, and never wait for Redis.
    pub fn share(&self, breaker: &BreakerHandle) {
        self.advice.add(breaker.clone());
    }

    /// Divides a backend's configured requests and tokens a minute between every node that shares
    /// limits of the same name, by how much each needs. Without Redis, each keeps to an even share.
    pub fn share_rates(&self, limits: &AdmissionHandle) {
        let until = self.sharing.child_token();
        self.node.tasks.spawn(crate::rates::share(
            self.node.clone(),
            limits.clone(),
            until.clone(),
        ));
        lock(&self.rates).push(until.drop_guard());
    }

    /// Stops sharing every breaker and rate, so that those of a new configuration can take their place.
    pub fn stop_sharing(&self) {
        self.advice.clear();
        lock(&self.rates).clear();
    }

    /// A budget that holds across every node that builds one of the same name and period. Build it
    /// once, and put runs within it.
    pub fn budget(&self, name: &str, period: Period) -> BudgetBuilder {
        BudgetBuilder::new(Home::Redis(self.node.clone()), name, period)
    }

    /// Notes that every node shares.
    pub fn notes(&self) -> crate::Notes {
        crate::Notes::on(self.node.clone())
    }

    /// Checkpoints on this fleet's Redis. They are as durable as its own settings make them.
    #[cfg(feature = "checkpoint")]
    pub fn store(&self) -> crate::RedisStore {
        crate::RedisStore::new(self.node.clone())
    }

    /// Why the latest exchange with Redis failed, if it did. With a budget, Redis must take writes too.
    pub fn trouble(&self) -> Option<String> {
        self.node.link.trouble()
    }

    /// Whether there is no [trouble](Self::trouble).
    pub fn is_connected(&self) -> bool {
        self.node.link.is_up()
    }

    /// Gives back unspent leases, and leaves the fleet. Its budgets refuse every call after this.
    pub async fn shutdown(&self) {
        self.node.stopping.cancel();
        self.node.tasks.close();
        self.node.tasks.wait().await;
    }
}

impl FleetBuilder {
    /// Begins every key, so that fleets can share a Redis. Default: `belay`.
    pub fn prefix(self, prefix: &str) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// How many nodes must trip before the others stop calling a backend. Default: 2, so that one
    /// node's bad network cannot shut everyone out.
    pub fn reporters(self, reporters: u32) -> Self {
        Self { reporters, ..self }
    }

    /// Checks the settings, the password and the user's rights. If Redis is merely down, the node starts alone.
    pub async fn connect(self) -> Result<Fleet, ConnectError> {
        if self.reporters == 0 {
            return Err(InvalidSetting::new("reporters", "must be at least 1").into());
        }
        let (link, rights) =
            (Link::new(&self.url, &self.prefix)?, Script::new(include_str!("rights.lua")));
        match link.run::<Option<String>>(&rights.key(link.key("breaker", ""))).await {
            Ok(Some(command)) => return Err(ConnectError::Forbidden(command)),
            Err(error) if error.code() == Some("NOPERM") => {
                return Err(ConnectError::Forbidden("scripts on this prefix's keys".into()));
            }
            Err(error) if !will_pass(&error) && link.is_sentinel().await => {
                return Err(ConnectError::Sentinel);
            }
            Err(error) if !will_pass(&error) => {
                return Err(ConnectError::Refused(error.to_string()));
            }
            _ => {}
        }
        let node = Arc::new(Node {
            link,
            tasks: TaskTracker::new(),
            stopping: CancellationToken::new(),
            notices: OnceLock::new(),
        });
        let (advice, sharing) =
            (Arc::new(Advice::new(self.reporters)), node.stopping.child_token());
        node.tasks.spawn(
            sharing
                .clone()
                .run_until_cancelled_owned(advice.clone().exchange_for_ever(node.clone())),
        );
        Ok(Fleet {
            node,
            advice,
            _shares_until_dropped: Arc::new(sharing.clone().drop_guard()),
            sharing,
            rates: Arc::default(),
        })
    }
}

impl fmt::Debug for Fleet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fleet").field("connected", &self.is_connected()).finish_non_exhaustive()
    }
}

impl fmt::Debug for FleetBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FleetBuilder").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}
