//! Tells bad items from those that a rerun could do, once an outage or a limit is out of the way.
//!
//! Both mistakes do harm. A batch that finishes too soon repeats its effects when it is run again,
//! and a nightly job that does not finish does little on the next night.

use std::collections::HashSet;
use std::error::Error;

use tower_belay::{Effect, Failure, Kind, Limit};

use super::pass::Job;
use crate::checkpoint::{CheckpointError, is_replayed};
use crate::status::{can_be_mended, causes, root};

/// So many neighbours in the input do not all look like bad items by chance.
const NEIGHBOURS: u64 = 5;

#[derive(Default)]
pub(super) struct Mending {
    /// The places of the items whose failure may be their own or the backend's.
    suspects: HashSet<u64>,
    has_had_answer: bool,
    /// An item is not found, and had ended in another way before.
    is_newly_missing: bool,
    /// Why the first item failed that a rerun could do.
    cause: Option<String>,
    /// Such an item has an effect, or credit ran out.
    is_needed: bool,
}

impl Mending {
    pub(super) fn answered(&mut self) {
        self.has_had_answer = true;
    }

    pub(super) fn failed<I, T>(&mut self, job: &Job<I, T>) {
        let own = Vec::from_iter(job.ending.iter().flat_map(causes));
        let all = || own.iter().copied().chain(&job.failures_inside);
        let is_turned_down = own.last().is_some_and(|it| blames_the_item(it));
        // A backend's verdict on the item counts for more than the primary's quota, or another call's fault.
        let is_outweighed = |it: &Failure| match it.limit() {
            Some(Limit::Money) => own.iter().any(|it| it.limit() == Some(Limit::Money)),
            Some(_) => false,
            None => own.iter().all(|own| own.kind() != it.kind()),
        };
        let is_unclear = |it: &&Failure| {
            matches!(root(it), Kind::NotFound | Kind::Unknown | Kind::Truncated)
                || (is_turned_down && can_be_mended(it) && is_outweighed(it))
        };
        let unclear = all().find(is_unclear).filter(|_| self.has_suspect_neighbours(job.index));
        let clear = all().filter(|it| !is_unclear(it)).find(|it| can_be_mended(it));
        let untried = own.iter().copied().find(|it| is_replayed(it) || needs_a_person(it));
        if let Some(cause) = clear.or(unclear).or(untried) {
            let replay = all().find(|it| it.kind() == cause.kind() && is_replayed(it));
            let how =
                replay.and_then(Failure::message).map(|it| format!(" ({it})")).unwrap_or_default();
            self.cause.get_or_insert_with(|| format!("{}{how}", cause.kind()));
            self.is_needed |= job.effect != Effect::Repeatable
                || all().any(|it| root(it) == Kind::QuotaExhausted);
        }
        let is_replaced = own.iter().all(|it| it.backend().is_none());
        let behind = job.failures_inside.iter().filter(|_| is_replaced);
        self.is_newly_missing |=
            own.iter().copied().chain(behind).any(|it| root(it) == Kind::NotFound)
                && job.failed_before != own.last().map(|it| it.kind());
    }

    /// Makes the item a suspect too. Items end in any order, so their places are compared.
    fn has_suspect_neighbours(&mut self, index: u64) -> bool {
        self.suspects.insert(index);
        let is_suspect = |it: &u64| self.suspects.contains(it);
        let before = (index.saturating_sub(NEIGHBOURS)..index).rev().take_while(is_suspect);
        let from_here = (index..index + NEIGHBOURS).take_while(is_suspect);
        before.chain(from_here).count() as u64 >= NEIGHBOURS
    }

    /// The cause of a failure that a rerun could mend, if that rerun would do harm by starting afresh.
    pub(super) fn worth_resuming(&self, has_effects: bool, is_resumed: bool) -> Option<String> {
        // With few items left, a wrong address shows in that none of them is answered.
        let is_mistyped = self.is_newly_missing && is_resumed && !self.has_had_answer;
        let cause = self.cause.clone().or_else(|| is_mistyped.then(|| Kind::NotFound.to_string()));
        cause.filter(|_| self.is_needed || has_effects)
    }
}

/// The checkpoint has refused a step inside the item, as when an effect's input has changed.
fn needs_a_person(failure: &Failure) -> bool {
    failure.source().is_some_and(<dyn Error>::is::<CheckpointError>)
}

/// An overflow is left out, because the primary may have more room.
fn blames_the_item(failure: &Failure) -> bool {
    use Kind::*;
    failure.backend().is_some()
        && matches!(failure.kind(), InvalidRequest | ContentFilter | Refusal | NotFound)
}
