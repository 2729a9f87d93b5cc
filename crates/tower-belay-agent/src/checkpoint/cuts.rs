//! Tells the steps around a saved answer that a budget had cut it, as they would know if it were new.

use std::sync::{Arc, Mutex};

use tower_belay::{Failure, Kind, Provenance};

use crate::util::lock;

tokio::task_local! {
    static REPLAYED: Replayed;
}

pub(super) fn note_replayed(saved: &Provenance) {
    // A backend that was passed over for its cut answer is not the one that answered.
    let is_cut =
        |it: &&Failure| it.kind() == Kind::Truncated && it.backend() == Some(saved.source());
    saved.passed_over().last().filter(is_cut).into_iter().for_each(pass_out);
}

/// The flaw of a cut answer that some work has taken from the checkpoint.
#[derive(Clone, Default)]
pub(super) struct Replayed(Arc<Mutex<Option<Failure>>>);

impl Replayed {
    pub(super) fn watch<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        REPLAYED.scope(self.clone(), work)
    }

    /// Also tells the work around it.
    pub(super) fn flaw(self) -> Option<Failure> {
        lock(&self.0).take().inspect(pass_out)
    }
}

fn pass_out(flaw: &Failure) {
    _ = REPLAYED.try_with(|it| *lock(&it.0) = Some(flaw.clone()));
}
