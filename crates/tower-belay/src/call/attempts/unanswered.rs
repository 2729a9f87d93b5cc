//! The calls inside an attempt that got no whole answer, whatever the attempt has made of that.

use super::Attempts;
use super::frame::{Record, SharedRecord};
use crate::call::context::ambient;
use crate::failure::Failure;

/// The latest failure of each kind, and the attempt that it was in.
#[derive(Default)]
pub(super) struct Unanswered(Vec<(u32, Failure)>);

/// Tells the nearest attempt that a call inside it has ended with `failure`, and with those before it.
#[cold]
pub(crate) fn note_unanswered(failure: &Failure) {
    ambient::frames(|frames| {
        let Some(frame) = frames.last_mut() else { return };
        frame.record.edit(|record| {
            let Unanswered(known) = &mut record.rare.get_or_insert_default().unanswered;
            for failure in failure.earlier().iter().chain([failure]) {
                known
                    .retain(|(_, it)| (it.kind(), it.limit()) != (failure.kind(), failure.limit()));
                known.push((frame.attempt, failure.clone()));
            }
        });
    });
}

impl SharedRecord {
    /// Tells the attempt around this call. If an attempt has `answered`, the others no longer matter.
    #[inline]
    pub(super) fn pass_on_unanswered(&self, answered: Option<u32>) {
        if self.read(|record| record.rare.is_some()) {
            self.unanswered(answered).iter().for_each(note_unanswered);
        }
    }

    #[cold]
    fn unanswered(&self, only: Option<u32>) -> Vec<Failure> {
        self.read(|Record { rare, .. }| {
            let all = rare.iter().flat_map(|rare| &rare.unanswered.0);
            all.filter(|it| only.is_none_or(|only| only == it.0)).map(|it| it.1.clone()).collect()
        })
    }
}

impl Attempts {
    /// Why calls inside these attempts got no answer, even where the attempt has put another failure
    /// in their place. It has the latest failure of each kind, and none that a retry or a backup has
    /// made good. An answer that a budget has cut short counts as reaching the limit on tokens.
    pub fn failures_inside(&self) -> Vec<Failure> {
        self.record.unanswered(None)
    }

    /// Tells the attempt around this call that it has ended with no answer.
    pub(crate) fn pass_on<'a>(&self, failures: impl IntoIterator<Item = &'a Failure>) {
        self.record.pass_on_unanswered(None);
        failures.into_iter().for_each(note_unanswered);
    }
}
