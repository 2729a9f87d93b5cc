use std::task::{Poll, Waker};

use crate::failure::{Failure, Limit};

/// Calls, tokens or money that are counted outside this process: see [`Limits::store`](super::Limits::store).
///
/// Every method runs on the call's path, so it must not block.
pub trait BudgetStore: Send + Sync + 'static {
    /// The store's limit on `what`, if it has one.
    fn limit(&self, what: Limit) -> Option<u64>;

    /// Whether the methods below are asked about `what`. By default, only if it has a limit.
    fn counts(&self, what: Limit) -> bool {
        self.limit(what).is_some()
    }

    /// How much all its users have spent, as far as this process knows.
    fn spent(&self, what: Limit) -> u64;

    /// How much other processes have set aside, and not spent. By default, nothing.
    fn held_elsewhere(&self, _what: Limit) -> u64 {
        0
    }

    /// Sets an amount aside, or refuses it. While it fetches more it is pending, and wakes `waker`.
    fn reserve(&self, claim: Claim, waker: &Waker) -> Poll<Result<(), Failure>>;

    /// Replaces what was set aside with what was used.
    fn settle(&self, claim: Claim, used: u64);
}

/// An amount that a call needs from a [`BudgetStore`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Claim {
    /// Calls, tokens or money.
    pub what: Limit,
    /// How much.
    pub amount: u64,
    /// The part that the call is expected to use.
    pub likely: u64,
    pub(super) money_unit: u64,
}

impl Claim {
    #[inline]
    pub(crate) fn new(what: Limit, amount: u64) -> Self {
        Self { what, amount, likely: amount, money_unit: 1 }
    }

    #[inline]
    pub(crate) fn likely(self, likely: u64) -> Self {
        Self { likely: likely.min(self.amount), ..self }
    }

    /// Its refusal by a `limit` of which so much is `spent`, and so much `held` by calls in flight.
    /// It is [waited out](Failure::until_others_settle) if only those are in the way.
    #[cold]
    pub fn refusal(self, limit: u64, spent: u64, held: u64) -> Failure {
        let held = if held > 0 {
            format!(", {} held by calls in flight", self.show(held))
        } else {
            String::new()
        };
        let refusal = self.refused_because(&format!(
            "{} of {} spent{held}",
            self.show(spent),
            self.show(limit)
        ));
        let may_fit_later = spent.saturating_add(self.amount) <= limit;
        if may_fit_later { refusal.until_others_settle() } else { refusal }
    }

    /// Its refusal for any other reason.
    #[cold]
    pub fn refused_because(self, why: &str) -> Failure {
        let message = format!("{}: {why}, and this needs {}", self.what, self.show(self.amount));
        self.what.reached().with_message(message)
    }

    fn show(self, amount: u64) -> String {
        if self.what != Limit::Money || self.money_unit == 1 {
            return amount.to_string();
        }
        let amount = amount as f64 / self.money_unit as f64;
        // A sum under a tenth keeps two digits that are not zero.
        let digits = if amount > 0.0 { (1.0 - amount.log10().floor()).max(2.0) } else { 2.0 };
        format!("{amount:.0$}", digits as usize)
    }
}
