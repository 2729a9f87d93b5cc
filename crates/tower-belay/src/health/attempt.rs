//! What a record is told about an attempt, and what it answers.

use std::time::Duration;

use tokio::time::Instant;

use super::Verdict;
use crate::call::{Signs, Terms};
use crate::failure::Kind;

/// What matters about the call that an attempt is for. Each flag is as in [`Terms`].
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Caller {
    /// It has somewhere to go if the backend is down, if only a default answer.
    pub(super) has_alternative: bool,
    /// It has another backend to go to, if this one is slow.
    pub(super) has_backup: bool,
    pub(super) is_pooled: bool,
    /// It would be held until the backend had room, or go elsewhere, and so not fail for being paced.
    pub(super) may_be_paced: bool,
    pub(super) can_wait: bool,
    pub(super) may_race: bool,
    pub(super) is_retry: bool,
    pub(super) follows_failure: bool,
    pub(super) failing_millis: u32,
    pub(super) is_rival: bool,
    pub(super) was_held: bool,
    pub(super) was_rejected: bool,
    /// It is sent out of turn, because it can wait no longer.
    pub(super) is_unpaced: bool,
}

impl From<Terms> for Caller {
    #[inline]
    fn from(terms: Terms) -> Self {
        let Terms { alternative, can_wait, may_race, is_rival, was_held, was_rejected, .. } = terms;
        let has_alternative = alternative.takes(Kind::CircuitOpen);
        Self {
            has_alternative,
            has_backup: has_alternative && alternative.takes(Kind::Timeout),
            is_pooled: alternative.is_equal,
            may_be_paced: can_wait || alternative.patience_for_room().is_some(),
            can_wait,
            may_race,
            is_retry: terms.previous > 0,
            follows_failure: terms.follows_failure,
            failing_millis: terms.failing_millis,
            is_rival,
            was_held,
            was_rejected,
            is_unpaced: false,
        }
    }
}

impl Caller {
    /// A call that the breaker is quickest to turn away.
    pub(super) const ANYONE: Self = Self {
        has_alternative: true,
        has_backup: true,
        is_pooled: false,
        may_be_paced: false,
        can_wait: false,
        may_race: false,
        is_retry: false,
        follows_failure: false,
        failing_millis: 0,
        is_rival: false,
        was_held: false,
        was_rejected: false,
        is_unpaced: false,
    };

    pub(super) fn is_newcomer(self) -> bool {
        !self.is_retry && !self.was_held
    }

    /// The same call, once it has found that it has nowhere else to go.
    pub(super) fn alone(self) -> Self {
        Self { has_alternative: false, has_backup: false, is_pooled: false, ..self }
    }
}

/// One attempt that the breaker has let through.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ticket {
    pub(super) number: u64,
    /// The breaker was not closed when it admitted the attempt.
    pub(super) is_probe: bool,
    pub(super) caller: Caller,
    /// Only an adaptive breaker times attempts.
    pub(super) started: Option<Instant>,
    pub(super) signs: Signs,
    /// Its answer has come or begun, and its time has been taken.
    pub(super) has_answered: bool,
    pub(super) was_timely: bool,
    pub(super) rival: Rival,
}

/// Whether an attempt has asked for a rival.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Rival {
    #[default]
    None,
    /// It was overdue at this time, and used the allowance.
    Overdue(Instant),
    /// Its rival has been as slow, so the request is a long one.
    Needless,
    /// Its backend was slow.
    Diverted,
}

/// How an attempt ended.
#[derive(Clone, Copy, Debug)]
pub(super) enum End {
    Judged(Verdict),
    /// A 429, and its hint.
    Throttled(Verdict, Option<Duration>),
    /// "Overloaded", with no hint.
    Overloaded(Verdict),
    /// It never got out of a queue of our own.
    Queued(Verdict),
    /// Another attempt answered first, or the run's time was up while a backup waited.
    Outrun(Verdict),
    /// The caller left.
    Cancelled,
}

/// Why a call cannot be sent now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Obstacle {
    Forced,
    /// A classic breaker is open. The time of its next probe is unknown while one is out.
    Open(Option<Instant>),
    /// With the time of the next probe, if the call could be it.
    Down(Instant),
    Diverted(Instant),
    Paused(Instant),
    /// A pool's member has given one call a hint, which costs the others nothing to follow.
    Hinted(Instant),
    Paced(Instant),
    Full,
}

impl Obstacle {
    pub(super) fn ends(self) -> Option<Instant> {
        match self {
            Self::Forced | Self::Full => None,
            Self::Open(at) => at,
            Self::Down(at) | Self::Diverted(at) | Self::Paused(at) => Some(at),
            Self::Hinted(at) | Self::Paced(at) => Some(at),
        }
    }
}
