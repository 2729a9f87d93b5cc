//! Notices a timeout that was put outside a breaker, where a hang can never trip it.

use std::cell::Cell;

thread_local! {
    /// Whether a breaker's attempt, and whether a running timer, have been dropped.
    static DROPPED: Cell<(bool, bool)> = const { Cell::new((false, false)) };
}

pub(crate) fn attempt_dropped() {
    DROPPED.set((true, DROPPED.get().1));
}

#[inline]
pub(super) fn timer_dropped() {
    DROPPED.set((DROPPED.get().0, true));
}

/// Says whether `cancel` took an attempt away from a breaker that has no timeout of its own.
pub(super) fn robs_a_breaker(cancel: impl FnOnce()) -> bool {
    DROPPED.set((false, false));
    cancel();
    DROPPED.get() == (true, false)
}
