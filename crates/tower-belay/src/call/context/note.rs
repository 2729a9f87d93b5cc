use super::ambient::{self, Slot};
use crate::call::{Party, Unsettled};
use crate::util::lock;

/// A fact about a successful response that outer layers cannot read from its type.
pub(crate) enum ResponseNote {
    /// The response is still arriving, and may yet fail.
    Unsettled(Unsettled),
    /// The response is a fallback's default.
    Defaulted,
}

impl ResponseNote {
    /// Leaves the note for the nearest [`Listener`], in place of any earlier one.
    pub(crate) fn pass_up(self) {
        if let Some(slot) = ambient::with(|it| &it.note, Slot::open) {
            *lock(&slot) = Some(self);
        }
    }
}

/// Receives the note that comes with a response. It goes no further unless it is passed up again.
pub(crate) struct Listener(Slot<Option<ResponseNote>>);

impl Listener {
    #[inline]
    pub(crate) fn new() -> Self {
        Self(Slot::Unused)
    }

    #[inline]
    pub(crate) fn listen<R>(&mut self, poll: impl FnOnce() -> R) -> R {
        ambient::lend(|it| &it.note, &mut self.0, poll)
    }

    #[inline]
    pub(crate) fn take(&mut self) -> Option<ResponseNote> {
        lock(self.0.used()?).take()
    }

    /// The stream that the response is, unless a nested stack's layers among `parties` have it.
    #[inline]
    pub(crate) fn take_stream(&mut self, parties: &[Party]) -> Option<Unsettled> {
        match self.take()? {
            ResponseNote::Unsettled(stream) => stream.is_free_of(parties).then_some(stream),
            ResponseNote::Defaulted => None,
        }
    }
}
