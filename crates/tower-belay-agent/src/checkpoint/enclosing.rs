//! The step whose work is being done, for a toolbox inside it to record its effects in.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};

use tokio::time::Instant;

use super::record::Record;
use super::{Change, Checkpoint, Letdowns, Step, Trail};
use crate::util::lock;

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
    /// A plain turn has had a `Once` effect in it.
    pub(crate) has_had_effect: AtomicBool,
    /// It has been tried before, or a step around it has.
    pub(super) is_further_try: bool,
    pub(super) start: Instant,
    pub(super) outer: Option<Arc<Self>>,
    /// The names of the steps and turns that this try has come to.
    pub(super) passed: Mutex<HashSet<String>>,
}

pub(crate) struct EarlierEffect {
    pub(crate) step: String,
    /// A call in other words may be taken for it.
    pub(crate) may_be_reworded: bool,
    /// The turn in which its result was given for a call in other words.
    pub(crate) lent_in: Option<u32>,
}

impl Checkpoint {
    /// Tells the step around the caller that it has come past this step or turn.
    pub(crate) fn note_passed(&self, name: &str) {
        self.enclosing().inspect(|it| _ = lock(&it.passed).insert(name.into()));
    }

    /// The step around the caller, if it is one of this checkpoint's.
    pub(super) fn enclosing(&self) -> Option<Arc<Enclosing>> {
        Enclosing::current().filter(|it| it.checkpoint.name() == self.name())
    }
}

impl Enclosing {
    pub(super) fn new(checkpoint: &Checkpoint, name: &str, step: &Step) -> Arc<Self> {
        let outer = Self::current();
        let is_ordered = step.earlier.as_ref().is_some_and(|it| it.is_redo);
        let mut letdowns = Letdowns::default();
        // After a failure, whatever the work does outside its steps is done again too.
        letdowns.follows_mended_step = !is_ordered
            && !step.has_new_input()
            && step.earlier.as_ref().is_some_and(Record::was_let_down);
        checkpoint.with_letdowns(|it| letdowns.follows_mended_step |= it.follows_mended_step);
        Arc::new(Self {
            checkpoint: checkpoint.clone(),
            step: name.into(),
            key: step.record.key.clone(),
            earlier_effects: is_ordered.then(Vec::new).into(),
            turns: 0.into(),
            trail: Default::default(),
            letdowns: letdowns.into(),
            within: outer.as_ref().map(|it| it.step.clone()).unwrap_or_default(),
            change: checkpoint.with_trail(|it| it.change),
            has_had_effect: false.into(),
            is_further_try: step.earlier.is_some()
                || outer.as_ref().is_some_and(|it| it.is_further_try),
            start: Instant::now(),
            outer: checkpoint.enclosing(),
            passed: Default::default(),
        })
    }

    pub(crate) fn current() -> Option<Arc<Self>> {
        CURRENT.try_with(Clone::clone).ok()
    }

    pub(super) fn scope<F: Future>(self: Arc<Self>, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, work)
    }
}
