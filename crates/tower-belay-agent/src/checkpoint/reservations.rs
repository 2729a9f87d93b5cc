//! Holds back a step's attempts until what they reserve is in the journal.

use std::sync::Mutex;
use std::task::{Poll, Waker};

use tokio::sync::Notify;
use tower_belay::budget::{BudgetStore, Claim};
use tower_belay::{Failure, Kind, Limit};

use super::record::Spent;
use crate::util::lock;

/// A store with no limit, in which a claim waits for a write. It covers what an attempt is likely to
/// use, since a crash ends the attempt as a timeout would.
#[derive(Default)]
pub(super) struct Reservations {
    state: Mutex<State>,
    wanted: Notify,
}

#[derive(Default)]
struct State {
    spent: Spent,
    held: Spent,
    /// What the journal will cover after its next write, and what it covers now. Both count from
    /// the start of the step.
    wanted: Spent,
    covered: Spent,
    is_broken: bool,
    waiting: Vec<Waker>,
}

/// What one write has to cover.
pub(super) struct Cover {
    in_all: Spent,
    /// The part that no attempt has yet spent.
    pub(super) unspent: Spent,
}

impl Reservations {
    /// Waits until an attempt needs more than the journal covers.
    pub(super) async fn next(&self) -> Cover {
        self.wanted.notified().await;
        self.cover()
    }

    pub(super) fn cover(&self) -> Cover {
        let state = lock(&self.state);
        Cover { in_all: state.wanted.clone(), unspent: state.wanted.since(&state.spent) }
    }

    /// Lets the attempts go on or, with `None`, refuses them.
    pub(super) fn written(&self, cover: Option<Cover>) {
        let mut state = lock(&self.state);
        match cover {
            Some(cover) => state.covered = cover.in_all,
            None => state.is_broken = true,
        }
        state.waiting.drain(..).for_each(Waker::wake);
    }
}

impl BudgetStore for Reservations {
    fn limit(&self, _: Limit) -> Option<u64> {
        None
    }

    /// The run may be given a limit only when it resumes.
    fn counts(&self, _: Limit) -> bool {
        true
    }

    fn spent(&self, what: Limit) -> u64 {
        lock(&self.state).spent.get(what)
    }

    fn reserve(
        &self,
        Claim { what, likely: amount, .. }: Claim,
        waker: &Waker,
    ) -> Poll<Result<(), Failure>> {
        let state = &mut *lock(&self.state);
        let held = state.held.get(what).saturating_add(amount);
        let needed = state.spent.get(what).saturating_add(held);
        if amount == 0 || needed <= state.covered.get(what) {
            state.held.0.insert(what, held);
            return Poll::Ready(Ok(()));
        }
        if state.is_broken {
            let why = "the checkpoint could not record what this attempt may cost";
            return Poll::Ready(Err(Failure::new(Kind::BudgetExhausted).with_message(why)));
        }
        state.wanted.0.insert(what, needed.max(state.wanted.get(what)));
        state.waiting.push(waker.clone());
        self.wanted.notify_one();
        Poll::Pending
    }

    fn settle(&self, Claim { what, likely: amount, .. }: Claim, used: u64) {
        let State { held, spent, .. } = &mut *lock(&self.state);
        held.0.insert(what, held.get(what).saturating_sub(amount));
        spent.0.insert(what, spent.get(what).saturating_add(used));
    }
}
