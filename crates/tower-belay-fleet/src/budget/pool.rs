//! Drives leases: calls spend them locally, and a task for each keeps it topped up.

use std::sync::{Arc, LazyLock, Mutex};
use std::task::{Poll, Waker};
use std::time::Duration;

use redis::Script;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use tower_belay::budget::{Claim, Pool};
use tower_belay::{Failure, Limit};

use super::lease::{Lease, Refusal};
use crate::fleet::Node;
use crate::lock;

static LEASE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lease.lua")));

pub(super) struct Leases {
    pub(super) accounts: Vec<Arc<Account>>,
    /// Dropping the budget gives its leases back.
    pub(super) _open: DropGuard,
}

pub(super) struct Account {
    pub(super) what: Limit,
    pub(super) limit: u64,
    pub(super) key: String,
    pub(super) period: String,
    pub(super) state: Mutex<(Lease, Vec<Waker>)>,
    pub(super) low: Notify,
    pub(super) closing: CancellationToken,
}

impl Leases {
    fn account(&self, what: Limit) -> Option<&Account> {
        self.accounts.iter().find(|account| account.what == what).map(Arc::as_ref)
    }
}

impl Pool for Leases {
    fn limit(&self, what: Limit) -> Option<u64> {
        self.account(what).map(|account| account.limit)
    }

    fn spent(&self, what: Limit) -> u64 {
        self.account(what).map_or(0, |account| lock(&account.state).0.spent_by_all())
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
        let verdict = lease.reserve(claim.amount, Instant::now());
        if lease.is_low() {
            account.low.notify_one();
        }
        let Some(verdict) = verdict else {
            waiters.push(waker.clone());
            return Poll::Pending;
        };
        Poll::Ready(verdict.map_err(|refusal| account.explain(refusal, claim)))
    }

    fn settle(&self, claim: Claim, used: u64) {
        self.account(claim.what)
            .into_iter()
            .for_each(|it| lock(&it.state).0.settle(claim.amount, used));
    }
}

impl Account {
    pub(super) async fn keep_topped_up(self: Arc<Self>, node: Arc<Node>) {
        loop {
            let leaving = self.closing.is_cancelled();
            let ask = lock(&self.state).0.ask(leaving, Instant::now());
            let mut script = LEASE.key(&self.key);
            script
                .arg(format!("{:016x}", ask.holder))
                .arg(ask.sequence)
                .arg(&self.period)
                .arg(ask.period);
            let grant = node
                .link
                .run(script.arg(self.limit).arg(ask.keep).arg(ask.need).arg(ask.want))
                .await;

            let (waiters, heartbeat) = {
                let (lease, waiters) = &mut *lock(&self.state);
                match grant {
                    Ok(grant) => lease.granted(ask, grant, Instant::now()),
                    Err(_) => lease.unanswered(Instant::now()),
                }
                (std::mem::take(waiters), lease.heartbeat())
            };
            waiters.into_iter().for_each(Waker::wake);
            if leaving {
                return;
            }
            let low = async {
                while !lock(&self.state).0.is_low() {
                    self.low.notified().await;
                }
            };
            self.closing.run_until_cancelled(timeout(heartbeat, low)).await;
        }
    }

    fn explain(&self, refusal: Refusal, Claim { what, amount, .. }: Claim) -> Failure {
        let limit = self.limit;
        let because = |why: &str| {
            what.reached().with_message(format!("{what}: {why}, and this needs {amount}"))
        };
        match refusal {
            Refusal::Spent => because(&format!("the fleet has spent or leased its {limit}")),
            Refusal::Reserved => {
                because(&format!("calls in flight hold the last of the fleet's {limit}"))
                    .until_others_settle()
            }
            Refusal::Unavailable => {
                because("this node's lease is used up, and Redis is unavailable")
                    .with_retry_after(Duration::from_secs(1))
            }
        }
    }
}
