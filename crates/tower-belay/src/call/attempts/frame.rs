//! What the layers inside an attempt can see of it, and write to it.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};

use super::guard::Keys;
use super::race::Overdue;
use super::remark::{Remarks, Tally};
use super::unanswered::Unanswered;
use crate::call::context::{Terms, ambient};
use crate::failure::Failure;
use crate::util::lock;

/// An attempt that is being polled.
#[derive(Default)]
pub(in crate::call) struct Frame {
    pub(in crate::call) terms: Terms,
    pub(in crate::call) key: Option<Arc<str>>,
    /// The request's type, if it was declared to have an effect.
    pub(super) effect_of: Option<&'static str>,
    /// Attempts at one call are numbered from 1.
    pub(super) attempt: u32,
    /// Which of the call's backends it goes to.
    pub(super) backend: u32,
    /// Effects inside it are nothing to the attempts around it.
    pub(super) hides_effects: bool,
    pub(super) record: SharedRecord,
}

/// The attempts that are being polled, outermost first.
///
/// Its places are kept and written over. A frame that is built elsewhere and copied in stalls the
/// processor, for a twentieth of a call's time.
#[derive(Default)]
pub(in crate::call) struct Frames {
    places: Vec<Frame>,
    depth: usize,
}

impl Frames {
    pub(in crate::call) const NONE: Self = Self { places: Vec::new(), depth: 0 };

    #[inline(always)]
    fn enter(&mut self, record: &mut SharedRecord) -> &mut Frame {
        if self.depth == self.places.len() {
            self.grow();
        }
        let frame = &mut self.places[self.depth];
        self.depth += 1;
        std::mem::swap(&mut frame.record, record);
        frame
    }

    #[inline(always)]
    fn leave(&mut self, record: &mut SharedRecord) {
        self.depth -= 1;
        let frame = &mut self.places[self.depth];
        std::mem::swap(&mut frame.record, record);
        (frame.key, frame.effect_of, frame.hides_effects) = (None, None, false);
    }

    #[cold]
    fn grow(&mut self) {
        self.places.push(Frame::default());
    }

    /// A copy for another task, which writes to the same records.
    pub(in crate::call) fn share(&mut self) -> Self {
        Self { places: self.iter_mut().map(Frame::share).collect(), depth: self.depth }
    }
}

impl Deref for Frames {
    type Target = [Frame];

    #[inline(always)]
    fn deref(&self) -> &[Frame] {
        &self.places[..self.depth]
    }
}

impl DerefMut for Frames {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [Frame] {
        &mut self.places[..self.depth]
    }
}

/// What has happened inside one call, over all its attempts.
#[derive(Default)]
pub(super) struct Record {
    /// The `Once` requests that are in flight, in doubt or done.
    pub(super) once: u32,
    /// The attempt that these, and the keyed requests, belong to.
    pub(super) owner: u32,
    /// One of them is over, so it will not speak for itself if the call is dropped.
    pub(super) has_acted: bool,
    pub(super) rare: Option<Box<Rare>>,
}

/// Tells every attempt that is being polled that a budget has cut an answer short, as `flaw` says.
pub(crate) fn note_cut(flaw: &Failure) {
    edit_all(|record| record.rare.get_or_insert_default().cut = Some(flaw.clone()));
}

fn edit_all(edit: impl Fn(&mut Record)) {
    ambient::frames(|frames| frames.iter_mut().for_each(|frame| frame.record.edit(&edit)));
}

/// Only for keyed requests, and after a failure, a delay or a cut.
#[derive(Default)]
pub(super) struct Rare {
    pub(super) keys: Keys,
    pub(super) remarks: Remarks,
    pub(super) tally: Tally,
    pub(super) overdue: Option<Overdue>,
    /// How a budget has cut an answer that the call has not dropped.
    pub(super) cut: Option<Failure>,
    pub(super) unanswered: Unanswered,
}

/// It is allocated only if it has to reach another task.
pub(super) enum SharedRecord {
    Here(Record),
    Carried(Arc<Mutex<Record>>),
}

impl Default for SharedRecord {
    #[inline]
    fn default() -> Self {
        Self::Here(Record::default())
    }
}

impl SharedRecord {
    /// The call has dropped its answers so far, so a cut in one is nothing to the calls around it either.
    pub(super) fn forget_cut(&mut self) {
        let Some(cut) = self.edit(|record| record.rare.as_mut()?.cut.take()) else { return };
        edit_all(|record| {
            record.rare.as_mut().and_then(|it| it.cut.take_if(|it| it.message() == cut.message()));
        });
    }

    #[inline]
    pub(super) fn edit<R>(&mut self, edit: impl FnOnce(&mut Record) -> R) -> R {
        match self {
            Self::Here(record) => edit(record),
            Self::Carried(record) => edit(&mut lock(record)),
        }
    }

    #[inline]
    pub(super) fn read<R>(&self, read: impl FnOnce(&Record) -> R) -> R {
        match self {
            Self::Here(record) => read(record),
            Self::Carried(record) => read(&lock(record)),
        }
    }

    /// Makes it the record of the innermost attempt while `work` runs, and takes it back even after
    /// a panic.
    #[inline(always)]
    pub(super) fn enter<R>(
        &mut self,
        describe: impl FnOnce(&mut Frame),
        work: impl FnOnce() -> R,
    ) -> R {
        struct Entered<'a>(&'a mut SharedRecord);

        impl Drop for Entered<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                ambient::frames(|frames| frames.leave(self.0));
            }
        }

        ambient::frames(|frames| describe(frames.enter(self)));
        let _entered = Entered(self);
        work()
    }
}

impl Frame {
    pub(in crate::call) fn has_had_effect(&self) -> bool {
        self.record.read(Record::actor).is_some()
    }

    /// The same attempt, for another task.
    fn share(&mut self) -> Self {
        let shared = match std::mem::take(&mut self.record) {
            SharedRecord::Here(record) => Arc::new(Mutex::new(record)),
            SharedRecord::Carried(shared) => shared,
        };
        self.record = SharedRecord::Carried(shared.clone());
        Self { key: self.key.clone(), record: SharedRecord::Carried(shared), ..*self }
    }
}
