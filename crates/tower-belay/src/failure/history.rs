use super::{Delivery, Failure};

const MOST_KEPT: usize = 8;

/// The failures that a call has moved on from, and the facts that outlive them.
#[derive(Default)]
pub(crate) struct History {
    failures: Vec<Failure>,
    attempts: u32,
    furthest: Option<Delivery>,
}

impl History {
    pub(crate) fn push(&mut self, failure: Failure) {
        self.attempts = self.attempts.saturating_add(failure.attempts());
        self.furthest = self.furthest.max(Some(failure.delivery()));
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

    /// How far the call has got.
    pub(crate) fn delivery(&self) -> Delivery {
        self.furthest.unwrap_or(Delivery::NotSent)
    }

    /// How far the call has got, counting `latest`.
    pub(crate) fn delivery_with(&self, latest: &Failure) -> Delivery {
        self.delivery().max(latest.delivery())
    }

    /// Folds this history into the failure that ends the call.
    pub(crate) fn end_with(&mut self, last: Failure) -> Failure {
        let delivery = self.delivery_with(&last);
        let Self { mut failures, attempts, .. } = std::mem::take(self);
        last.edit(|facts| {
            facts.delivery = delivery;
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
