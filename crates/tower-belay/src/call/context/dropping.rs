//! How destructors talk, since no attempt is being polled while they run.

use super::ambient;
use crate::failure::Failure;

/// Why an outer layer is dropping the futures inside it, and what turned out to be among them.
#[derive(Clone, Copy, Default)]
pub(crate) struct Dropping {
    /// A backend that started later has answered first.
    pub(crate) outrun: bool,
    /// A timeout has expired.
    pub(crate) timed_out: bool,
    pub(crate) had_timeout: bool,
    /// What to change, if a layer has seen that it is in the wrong place.
    pub(crate) misordered: Option<&'static &'static str>,
    /// A `Once` request may have taken effect.
    pub(crate) had_effect: bool,
    /// The claims of `Once` requests that had certainly not been sent. Too low a count is safe.
    pub(in crate::call) unsent_claims: u8,
    pub(in crate::call) exposure: Exposure,
}

/// What the layers that were dropped knew of their request. Of several, the last listed counts.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::call) enum Exposure {
    #[default]
    Unknown,
    Unsent,
    /// It is in doubt, and a listener has been told.
    Reported,
    Unreported,
}

impl Dropping {
    pub(super) const PLAIN: Self = Self {
        outrun: false,
        timed_out: false,
        had_timeout: false,
        misordered: None,
        had_effect: false,
        unsent_claims: 0,
        exposure: Exposure::Unknown,
    };
    pub(crate) const OUTRUN: Self = Self { outrun: true, ..Self::PLAIN };
    pub(crate) const TIMED_OUT: Self = Self { timed_out: true, ..Self::PLAIN };

    /// Runs `drop`, and returns what the dropped futures noted.
    pub(crate) fn during(mut self, drop: impl FnOnce()) -> Self {
        ambient::lend(|it| &it.dropping, &mut self, drop);
        self
    }

    /// For the destructor of a future.
    #[inline]
    pub(crate) fn note<R>(note: impl FnOnce(&mut Self) -> R) -> R {
        let mut dropping = ambient::get(|it| &it.dropping);
        let result = note(&mut dropping);
        ambient::set(|it| &it.dropping, dropping);
        result
    }

    /// For the destructor of a timer, which every call runs.
    #[inline]
    pub(crate) fn note_timeout() {
        if ambient::get(|it| &it.dropping).timed_out {
            Self::note(|it| it.had_timeout = true);
        }
    }

    /// For the destructor of a queue's place, whose request is the one that the attempt above sent.
    pub(crate) fn note_unsent() {
        Self::note(|it| it.exposure = it.exposure.max(Exposure::Unsent));
    }

    /// Adds what the dropped futures knew to the failure of the call that they were making.
    pub(crate) fn explain(self, failure: Failure) -> Failure {
        let failure = if self.had_effect { failure.in_doubt() } else { failure };
        failure.edit(|facts| {
            facts.doubt_reported = self.exposure == Exposure::Reported;
            facts.misordered = self.misordered.copied();
        })
    }
}
