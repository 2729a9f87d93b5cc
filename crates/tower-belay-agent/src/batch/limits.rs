//! Tells the batch's own limits from a backend's quota, and from an item's run.

use tower_belay::{Limit, Run};

use crate::checkpoint::Ending;
use crate::status::{causes, limit_behind};

/// The limit that has kept an item from its answer. Money counts only if the primary lacked it.
pub(super) fn limit_for_the_batch<T>(ending: &Ending<T>) -> Option<Limit> {
    // The item may have turned the deadline into a failure of its own.
    if has_spent(Limit::Time, |most| most) {
        return Some(Limit::Time);
    }
    let (last, causes) = (limit_behind(ending), causes(ending));
    if last.is_some_and(|it| it != Limit::Money) {
        return last;
    }
    let first = causes.first()?.limit().filter(|it| *it == Limit::Money);
    // If a backup was sent the item, what the primary lacked may have been only its quota.
    first.filter(|_| last.is_some() || has_spent(Limit::Money, |most| most - most / 10))
}

/// An item may have a run of its own, whose calls or time say nothing about the next item's.
pub(super) fn concerns_the_batch(limit: Limit) -> bool {
    matches!(limit, Limit::Tokens | Limit::Money) || has_spent(limit, |most| most)
}

fn has_spent(limit: Limit, part: fn(u64) -> u64) -> bool {
    let run = Run::current();
    let mut budgets = run.iter().flat_map(Run::budgets);
    budgets.any(|it| it.limit(limit).is_some_and(|most| it.spent(limit) >= part(most)))
}
