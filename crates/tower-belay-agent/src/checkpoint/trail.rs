//! The steps that led up to a toolbox's turn, among which is the model's reply.
//!
//! If one of them comes to have another result, the turn has been replaced, even if no turn of its
//! name is taken again.

use std::collections::VecDeque;

use super::{Checkpoint, Enclosing};
use crate::util::lock;

const MOST_STEPS: usize = 32;

#[derive(Default)]
pub(crate) struct Trail {
    /// Each step since the latest turn, and the digest of its result.
    pub(super) steps: VecDeque<(String, String)>,
    /// Somebody had begun one of them before.
    pub(super) has_redone_step: bool,
    pub(super) change: Change,
}

/// Whether a finished step is being done again for a new input, as a model's is when its prompt has changed.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Change {
    #[default]
    None,
    InThisStep,
    InAnEarlierStep,
}

impl Trail {
    pub(super) fn begin(&mut self, has_new_input: bool) {
        self.change = match self.change {
            Change::None if has_new_input => Change::InThisStep,
            Change::None => Change::None,
            Change::InThisStep | Change::InAnEarlierStep => Change::InAnEarlierStep,
        };
    }

    pub(super) fn add(&mut self, step: &str, result: String, is_redone: bool) {
        if self.steps.len() == MOST_STEPS {
            self.steps.pop_front();
        }
        self.steps.push_back((step.into(), result));
        self.has_redone_step |= is_redone;
    }
}

impl Checkpoint {
    /// A conversation inside a step has a trail of its own.
    pub(super) fn with_trail<T>(&self, visit: impl FnOnce(&mut Trail) -> T) -> T {
        match Enclosing::current() {
            Some(step) => visit(&mut lock(&step.trail)),
            None => visit(&mut lock(&self.0.trail)),
        }
    }
}
