use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::{Cutoff, Signs, ambient};
use crate::call::{Run, Spent};
use crate::failure::{Kind, Kinds};
use crate::util::{earliest, to_millis};

/// What the layers above know about the request that a backend is handling.
///
/// Read it in the backend's future. A nested stack starts its own numbering and has its own key.
#[derive(Clone, Debug)]
pub struct Attempt {
    terms: Terms,
    key: Option<Arc<str>>,
    has_had_effect: bool,
}

impl Attempt {
    /// The attempt being polled. Outside any layer, a first attempt with no key.
    pub fn current() -> Self {
        let frame = ambient::frames(|all| {
            all.last().map(|it| (it.terms, it.key.clone(), it.has_had_effect()))
        });
        let (terms, key, has_had_effect) = frame.unwrap_or_default();
        Self { terms, key, has_had_effect }
    }

    /// 1 for the first try on this backend, 2 for the first retry, and so on.
    pub fn number(&self) -> u32 {
        self.terms.standing().0
    }

    /// Whether another attempt at the same call is in flight, and overdue.
    pub fn is_rival(&self) -> bool {
        self.terms.is_rival
    }

    /// The key of an [`Effect::Keyed`](crate::Effect::Keyed) request: the same on every attempt.
    pub fn idempotency_key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// Whether a `Once` or keyed request that the backend has made through a stack may have run.
    pub fn has_had_effect(&self) -> bool {
        self.has_had_effect
    }

    /// Says that the response will be a stream, so that the breaker judges the attempt by its first
    /// sign of life, and apart from whole answers. That sign is the response, or the start of
    /// [`timeout::exempt`](crate::timeout::exempt). Call it in the backend's future.
    pub fn expect_stream(&self) {
        Signs::give(|signs| signs.is_stream = true);
    }

    /// When the caller stops waiting: the run's deadline or this backend's time limit.
    pub fn deadline(&self) -> Option<Instant> {
        self.terms.deadline()
    }
}

/// Somewhere else for a call to go: which failures it would take, and how long waiting is worth.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Alternative {
    takes: Kinds,
    worth_millis: u32,
    /// It is as good as this backend, so that going there costs nothing.
    pub(crate) is_equal: bool,
    /// It cannot take the call yet either. The layer that knows of both waits for the first.
    pub(crate) is_held: bool,
}

impl Alternative {
    pub(crate) const NONE: Self =
        Self { takes: Kinds::NONE, worth_millis: 0, is_equal: false, is_held: false };
    /// What a backend that has no room fails with.
    pub(crate) const NO_ROOM: [Kind; 2] = [Kind::RateLimited, Kind::Overloaded];

    #[inline]
    pub(crate) fn new(takes: Kinds, worth: Duration) -> Self {
        Self { takes, worth_millis: to_millis(worth), ..Self::NONE }
    }

    /// How long to wait before failing with `kind`, or `None` if the call could not move on after it.
    #[inline]
    pub(crate) fn patience(self, kind: Kind) -> Option<Duration> {
        self.takes.contains(kind).then(|| Duration::from_millis(self.worth_millis.into()))
    }

    #[inline]
    pub(crate) fn takes(self, kind: Kind) -> bool {
        self.takes.contains(kind)
    }

    /// How long to wait in a queue.
    pub(crate) fn patience_for_room(self) -> Option<Duration> {
        Self::NO_ROOM.map(|kind| self.patience(kind)).into_iter().min()?
    }

    /// This one, and `further` once this is used up.
    pub(crate) fn or(self, further: Self) -> Self {
        Self { takes: self.takes.with(further.takes), is_held: further.is_held, ..self }
    }
}

/// What the layer that makes an attempt tells the layers inside it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Terms {
    /// When this backend's share of the time ends, if a fallback limits it.
    pub(crate) time_limit: Option<Instant>,
    pub(crate) alternative: Alternative,
    /// The attempts on this backend that have failed.
    pub(crate) previous: u32,
    /// What earlier repair rounds have used, or an earlier turn of this backend.
    pub(crate) spent: Spent,
    /// How long the call has waited between attempts, in earlier rounds and on other backends.
    pub(crate) waited_millis: u32,
    /// How long ago its first failure was.
    pub(crate) failing_millis: u32,
    /// The call has already met a failure, here or on another backend.
    pub(crate) follows_failure: bool,
    /// Another attempt at the same call is in flight.
    pub(crate) is_rival: bool,
    /// The member of a pool that the other attempt is waiting for.
    pub(crate) overdue_member: Option<u16>,
    /// If this one is overdue, a layer above can start another.
    pub(crate) may_race: bool,
    /// A layer above waits out a [`Holdup`](crate::call::Holdup).
    pub(crate) can_wait: bool,
    /// The call has waited for its turn.
    pub(crate) was_held: bool,
    /// The backend has turned this call down for lack of room.
    pub(crate) was_rejected: bool,
    /// A layer above reports how the call ends.
    pub(crate) is_reported: bool,
    /// A retry has acted on these terms, so a layer inside that repeats is making a call of its own.
    pub(crate) is_retried: bool,
}

impl Terms {
    #[inline]
    pub(crate) fn current() -> Self {
        ambient::frames(|frames| frames.last().map(|frame| frame.terms)).unwrap_or_default()
    }

    /// The current attempt's [`deadline`](Self::deadline), without a copy of its terms.
    #[inline]
    pub(crate) fn current_deadline() -> Option<Instant> {
        earliest(Run::current_deadline(), ambient::frames(|frames| frames.last()?.terms.time_limit))
    }

    /// Whether one of our futures is driving the service that is being polled.
    #[inline]
    pub(crate) fn are_set() -> bool {
        ambient::frames(|frames| !frames.is_empty())
    }

    /// What a retry or a fallback takes from the layers above it.
    #[inline]
    pub(crate) fn inherited() -> Self {
        let outer = Self::current();
        if outer.is_retried { outer.afresh() } else { outer }
    }

    /// Keeps only the time limit, and whether the call has met a failure.
    #[inline]
    pub(crate) fn afresh(self) -> Self {
        Self {
            time_limit: self.time_limit,
            follows_failure: self.follows_failure,
            ..Self::default()
        }
    }

    /// Tells the layers inside, for the length of this poll, that the call has waited for its turn.
    pub(crate) fn note_held(waited: Duration) {
        ambient::frames(|frames| {
            if let Some(Terms { was_held, waited_millis, .. }) =
                frames.last_mut().map(|it| &mut it.terms)
            {
                (*was_held, *waited_millis) =
                    (true, waited_millis.saturating_add(to_millis(waited)));
            }
        });
    }

    pub(crate) fn waiting_since(self, now: Instant) -> Instant {
        now.checked_sub(Duration::from_millis(self.waited_millis.into())).unwrap_or(now)
    }

    /// When a wait must end, to leave time for an attempt that `takes` so long.
    pub(crate) fn last_start(self, takes: Duration, now: Instant) -> Option<Instant> {
        let (end, began) = (earliest(self.deadline(), Cutoff::current())?, self.waiting_since(now));
        Some(end - takes.min((end - began) / 2))
    }

    /// The attempt's number, and whether it is the call's first try.
    pub(crate) fn standing(self) -> (u32, bool) {
        (self.previous.saturating_add(1), !self.follows_failure)
    }

    #[inline]
    pub(crate) fn deadline(self) -> Option<Instant> {
        earliest(Run::current_deadline(), self.time_limit)
    }
}
