use super::{Delivery, Failure};

const MOST_KEPT: usize = 8;

/// The failures that a call has moved on from, and the facts that outlive them.
#[derive(Clone, Default)]
pub(crate) struct History {
    failures: Vec<Failure>,
    attempts: u32,
    /// How far the call may have got, and how far it probably did.
    furthest: (Option<Delivery>, Option<Delivery>),
}

impl History {
    pub(crate) fn push(&mut self, failure: Failure) {
        self.attempts = self.attempts.saturating_add(failure.attempts());
        let ((most, likely), facts) = (self.furthest, failure.facts());
        self.furthest = (most.max(Some(facts.delivery)), likely.max(Some(facts.likely_delivery)));
        keep(&mut self.failures, failure);
    }

    /// Takes back the latest failure that is `wanted`. How far it got still stands.
    pub(crate) fn take(&mut self, wanted: impl Fn(&Failure) -> bool) -> Option<Failure> {
        let failure = self.failures.remove(self.failures.iter().rposition(wanted)?);
        self.attempts = self.attempts.saturating_sub(failure.attempts());
        Some(failure)
    }

    pub(crate) fn failures(&self) -> &[Failure] {
        &self.failures
    }

    pub(crate) fn into_failures(self) -> Vec<Failure> {
        self.failures
    }

    /// Folds this history into the failure that ends the call.
    pub(crate) fn end_with(self, last: Failure) -> Failure {
        let Self { mut failures, attempts, furthest: (most, likely) } = self;
        last.edit(|facts| {
            facts.delivery = most.into_iter().fold(facts.delivery, Ord::max);
            facts.likely_delivery = likely.into_iter().fold(facts.likely_delivery, Ord::max);
            facts.attempts = facts.attempts.saturating_add(attempts);
            facts.earlier.drain(..).for_each(|failure| keep(&mut failures, failure));
            facts.earlier = failures;
        })
    }
}

/// The first failure is usually the cause and the latest are the state now, so the middle goes.
fn keep(failures: &mut Vec<Failure>, failure: Failure) {
    if failures.len() == MOST_KEPT {
        failures.remove(1);
    }
    failures.push(failure);
}
