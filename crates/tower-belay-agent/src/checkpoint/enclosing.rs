//! The step whose work is being done, for a toolbox inside it to record its effects in.

use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};

use super::{Change, Checkpoint, Letdowns, Trail};

tokio::task_local! {
    static CURRENT: Arc<Enclosing>;
}

pub(crate) struct Enclosing {
    pub(crate) checkpoint: Checkpoint,
    pub(crate) step: String,
    /// The step around it, if any, and how the steps in there have changed.
    pub(crate) within: String,
    pub(crate) change: Change,
    pub(super) key: Option<Arc<str>>,
    /// The effects of earlier tries that this one has not asked for yet, once they have been looked up.
    pub(crate) earlier_effects: Mutex<Option<Vec<EarlierEffect>>>,
    pub(crate) turns: AtomicU32,
    pub(super) trail: Mutex<Trail>,
    pub(super) letdowns: Mutex<Letdowns>,
    pub(crate) has_had_effect: AtomicBool,
}

pub(crate) struct EarlierEffect {
    pub(crate) step: String,
    /// A call in other words may be taken for it.
    pub(crate) may_be_reworded: bool,
    /// The turn in which its result was given for a call in other words.
    pub(crate) lent_in: Option<u32>,
}

impl Enclosing {
    pub(crate) fn current() -> Option<Arc<Self>> {
        CURRENT.try_with(Clone::clone).ok()
    }

    pub(super) fn scope<F: Future>(self: Arc<Self>, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, work)
    }
}
