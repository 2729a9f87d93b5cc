use std::task::{Poll, Waker};

use crate::failure::{Failure, Limit};

/// Calls, tokens or money that are counted outside this process: see [`Limits::pool`](super::Limits::pool).
///
/// Every method runs on the call's path, so it must not block.
pub trait Pool: Send + Sync + 'static {
    /// The pool's limit on `what`, if it has one.
    fn limit(&self, what: Limit) -> Option<u64>;

    /// Whether the methods below are asked about `what`. By default, only if it has a limit.
    fn counts(&self, what: Limit) -> bool {
        self.limit(what).is_some()
    }

    /// How much all its users have spent, as far as this process knows.
    fn spent(&self, what: Limit) -> u64;

    /// Sets an amount aside, or refuses it. While it fetches more it is pending, and wakes `waker`.
    fn reserve(&self, claim: Claim, waker: &Waker) -> Poll<Result<(), Failure>>;

    /// Replaces what was set aside with what was used.
    fn settle(&self, claim: Claim, used: u64);
}

/// An amount that a call needs from a [`Pool`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Claim {
    /// Calls, tokens or money.
    pub what: Limit,
    /// How much.
    pub amount: u64,
}
