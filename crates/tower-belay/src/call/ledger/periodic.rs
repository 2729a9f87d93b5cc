//! Limits that start again each period.

use std::sync::Mutex;
use std::task::{Poll, Waker};
use std::time::Duration;

use tokio::time::Instant;

use super::account::Account;
use super::payers::refusal;
use super::{BudgetStore, Claim};
use crate::failure::{Failure, Limit};
use crate::util::lock;

pub(super) struct Periodic {
    limits: [(Limit, Option<u64>); 3],
    period: Duration,
    started: Instant,
    /// The number of the current period, and its accounts.
    current: Mutex<(u128, [Account; 3])>,
}

impl Periodic {
    pub(super) fn new(limits: [(Limit, Option<u64>); 3], period: Duration) -> Self {
        let accounts = limits.map(|(_, limit)| Account::new(limit));
        Self { limits, period, started: Instant::now(), current: Mutex::new((0, accounts)) }
    }

    fn with<R>(&self, what: Limit, work: impl FnOnce(&Account) -> R) -> Option<R> {
        let (number, accounts) = &mut *lock(&self.current);
        let now = self.started.elapsed().as_nanos() / self.period.as_nanos();
        if std::mem::replace(number, now) != now {
            for account in &mut *accounts {
                // Calls in flight will settle in the new period, so it holds their reservations.
                let in_flight =
                    std::mem::replace(account, Account::new(account.limit())).reserved();
                account.reserve(in_flight);
            }
        }
        self.limits.iter().position(|(limited, _)| *limited == what).map(|at| work(&accounts[at]))
    }
}

impl BudgetStore for Periodic {
    fn limit(&self, what: Limit) -> Option<u64> {
        self.limits.iter().find(|(limited, _)| *limited == what)?.1
    }

    fn spent(&self, what: Limit) -> u64 {
        self.with(what, Account::spent).unwrap_or(0)
    }

    fn reserve(&self, claim: Claim, _: &Waker) -> Poll<Result<(), Failure>> {
        let refused =
            self.with(claim.what, |it| (!it.reserve(claim.amount)).then(|| refusal(it, claim)));
        Poll::Ready(refused.flatten().map_or(Ok(()), Err))
    }

    fn settle(&self, claim: Claim, used: u64) {
        self.with(claim.what, |account| account.settle(claim.amount, used));
    }
}
