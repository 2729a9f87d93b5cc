//! Drives leases: calls spend them locally, and a task for each keeps it topped up.

mod lease;
mod notices;

use std::pin::pin;
use std::sync::{Arc, LazyLock, Mutex};
use std::task::{Poll, Waker};
use std::time::Duration;

use futures_util::future::select;
use redis::Script;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use tower_belay::budget::{BudgetStore, Claim};
use tower_belay::{Failure, Limit};

pub(crate) use self::lease::LARGEST;
use self::lease::{Lease, Refusal};
use crate::lock;
use crate::node::{Node, Notice};
use crate::period::Period;

static LEASE: LazyLock<Script> =
    LazyLock::new(|| Script::new(concat!(include_str!("ledger.lua"), include_str!("lease.lua"))));

/// How soon to ask again, when other nodes have yet to report.
const PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Leases {
    accounts: Vec<Arc<Account>>,
    /// Dropping the budget gives its leases back.
    _open: DropGuard,
}

struct Account {
    what: Limit,
    limit: u64,
    /// Those that the lease script takes, after the ledger's. The first is the budget's own.
    keys: Vec<String>,
    period: String,
    state: Mutex<(Lease, Vec<Waker>)>,
    low: Notify,
    closing: CancellationToken,
}

/// What every node agrees on about one budget.
#[derive(Clone)]
pub(crate) struct Terms {
    pub(crate) name: String,
    pub(crate) period: Period,
    pub(crate) limits: [(Limit, Option<u64>); 3],
    pub(crate) chunks: u64,
    pub(crate) fails_open: bool,
    pub(crate) replaces_other_periods: bool,
}

impl Leases {
    /// Starts a task for each limit.
    pub(crate) fn start(node: &Arc<Node>, terms: &Terms) -> Self {
        let Terms { ref name, period, limits, chunks, fails_open, replaces_other_periods } = *terms;
        let limits = limits.into_iter().filter_map(|(what, limit)| Some((what, limit?)));
        let others = [Period::Day, Period::Month, Period::Forever].into_iter();
        let others = others.filter(|it| replaces_other_periods && it.name() != period.name());
        let closing = node.stopping.child_token();
        let start = |(what, limit)| {
            let key = |family, period: Period| {
                node.link.key(family, &format!("{what}:{}:{name}", period.name()))
            };
            let own = [key("budget", period), key("unspent", period)];
            let account = Arc::new(Account {
                keys: own.into_iter().chain(others.clone().map(|it| key("budget", it))).collect(),
                state: Mutex::new((
                    Lease::new(limit, limit / chunks, fails_open, Instant::now()),
                    Vec::new(),
                )),
                period: period.name(),
                low: Notify::new(),
                closing: closing.clone(),
                what,
                limit,
            });
            node.tasks.spawn(account.clone().keep_topped_up(node.clone()));
            account
        };
        Self { accounts: limits.map(start).collect(), _open: closing.drop_guard() }
    }

    fn account(&self, what: Limit) -> Option<&Account> {
        self.accounts.iter().find(|account| account.what == what).map(Arc::as_ref)
    }
}

impl BudgetStore for Leases {
    fn limit(&self, what: Limit) -> Option<u64> {
        self.account(what).map(|account| account.limit)
    }

    fn spent(&self, what: Limit) -> u64 {
        self.account(what).map_or(0, |account| lock(&account.state).0.spent_by_all())
    }

    fn held_elsewhere(&self, what: Limit) -> u64 {
        self.account(what).map_or(0, |account| lock(&account.state).0.held_elsewhere())
    }

    fn reserve(&self, claim: Claim, waker: &Waker) -> Poll<Result<(), Failure>> {
        let Some(account) = self.account(claim.what) else { return Poll::Ready(Ok(())) };
        let (lease, waiters) = &mut *lock(&account.state);
        if account.closing.is_cancelled() {
            return Poll::Ready(Err(claim
                .what
                .reached()
                .with_message("this node has left the fleet")));
        }
        let verdict = lease.reserve((claim.amount, claim.likely), Instant::now());
        if lease.is_low() {
            account.low.notify_one();
        }
        let Some(verdict) = verdict else {
            waiters.push(waker.clone());
            return Poll::Pending;
        };
        Poll::Ready(verdict.map_err(|refusal| account.explain(refusal, claim, lease)))
    }

    fn settle(&self, claim: Claim, used: u64) {
        self.account(claim.what)
            .into_iter()
            .for_each(|it| lock(&it.state).0.settle((claim.amount, claim.likely), used));
    }
}

impl Account {
    async fn keep_topped_up(self: Arc<Self>, node: Arc<Node>) {
        let mut notices = node.notices();
        loop {
            let (leaving, ledger) =
                (self.closing.is_cancelled(), notices.borrow_and_update().ledger);
            let ask = lock(&self.state).0.ask(leaving, Instant::now());
            let mut script = LEASE.key(&node.ledger_keys());
            script.key(&self.keys).arg(&self.period).arg(self.limit);
            script.arg(serde_json::to_string(&ask).expect("it has only numbers and text"));
            let pauses = match node.link.run::<[u64; 8]>(&script).await {
                Ok(grant) => lock(&self.state).0.granted(&ask, grant.into(), Instant::now()),
                Err(_) => {
                    lock(&self.state).0.unanswered(Instant::now());
                    false
                }
            };
            if pauses {
                sleep(PAUSE).await;
            }
            let (waiters, heartbeat) = {
                let (lease, waiters) = &mut *lock(&self.state);
                (std::mem::take(waiters), lease.heartbeat())
            };
            waiters.into_iter().for_each(Waker::wake);
            if leaving {
                return;
            }
            let (low, noticed) =
                (pin!(self.until_low()), pin!(self.until_noticed(&mut notices, ledger)));
            self.closing.run_until_cancelled(timeout(heartbeat, select(low, noticed))).await;
        }
    }

    async fn until_low(&self) {
        while !lock(&self.state).0.is_low() {
            self.low.notified().await;
        }
    }

    async fn until_noticed(&self, notices: &mut watch::Receiver<Notice>, known_ledger: u64) {
        while notices.changed().await.is_ok() {
            let Notice { ledger, wanted } = &*notices.borrow_and_update();
            if wanted.contains(&self.keys[0]) {
                return lock(&self.state).0.note_wanted();
            } else if *ledger != known_ledger {
                return;
            }
        }
        std::future::pending().await
    }

    fn explain(&self, refusal: Refusal, claim: Claim, lease: &Lease) -> Failure {
        match refusal {
            Refusal::Short => claim.refusal(self.limit, lease.spent_by_all(), lease.held_in_all()),
            Refusal::Unavailable => claim
                .refused_because("this node's lease is used up, and Redis is unavailable")
                .with_retry_after(Duration::from_secs(1)),
        }
    }
}
