//! What the layers inside an attempt say about its failure, to the layer that made the attempt.
//!
//! None of this is on the [`Failure`], which may be cached, and returned to another call.

use std::time::Duration;

use crate::call::Holdup;
use crate::call::context::ambient;
use crate::failure::{Failure, Kind};

/// Why an attempt was refused, or what its failure means for the next.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Setback {
    /// Never sent, because it would have broken a limit on the backend's load.
    Full,
    /// Never sent, because its key belongs to another backend.
    KeyIsElsewhere,
    /// The breaker would now refuse the call.
    Tripped,
    /// The backend had no room, and is serving others. The call itself is not at fault.
    Crowded,
    /// The backend seems to be down, and the call may wait for it.
    Outage,
    /// The same, but it seemed well when the attempt was sent. A request that keeps meeting new
    /// outages is their cause.
    NewOutage,
    /// A model that answers other calls has failed at once, so that another try is cheap.
    Stray,
    /// It timed out in an outage, even one that is over, or on a model that has answered later attempts.
    Hung,
    /// It failed late, and another try would most likely only leave more work behind.
    Futile,
}

#[derive(Clone, Default)]
pub(crate) struct Remark {
    pub(crate) setback: Option<Setback>,
    /// The backend was left only because the call had somewhere else to go.
    pub(crate) gave_way: bool,
    /// The backend can be asked again when any of these ends. A pool has one for each member.
    pub(crate) holds: Vec<Holdup>,
    pub(crate) spent: Spent,
    /// For a backend that has rivals, the time that its slower answers take.
    pub(crate) slowest: Option<Duration>,
    /// After a quick failure, the other attempts that the backend is working on.
    pub(crate) others: u32,
}

/// A call's failed attempts on one backend.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Spent {
    pub(crate) counted: u32,
    /// Those that were not the call's fault.
    pub(crate) excused: u32,
    /// The rounds of repair that it has begun.
    pub(crate) repairs: u32,
}

impl Remark {
    pub(crate) fn of(setback: Option<Setback>) -> Self {
        Self { setback, ..Self::default() }
    }

    /// Changes what the nearest attempt will hear, if it fails with `failure`.
    pub(crate) fn edit(failure: &Failure, change: impl FnOnce(&mut Self)) {
        ambient::frames(|frames| {
            let Some(frame) = frames.last_mut() else { return };
            frame.record.edit(|record| {
                let remarks = &mut record.rare.get_or_insert_default().remarks;
                let mut remark = remarks.take(frame.attempt, failure);
                change(&mut remark);
                remarks.0.push((frame.attempt, subject(failure), remark));
            });
        });
    }

    pub(crate) fn leave(self, failure: &Failure) {
        Self::edit(failure, |remark| *remark = self);
    }

    pub(crate) fn key_is_elsewhere(&self) -> bool {
        matches!(self.setback, Some(Setback::KeyIsElsewhere))
    }

    pub(crate) fn is_full(&self) -> bool {
        matches!(self.setback, Some(Setback::Full))
    }
}

/// By attempt.
#[derive(Default)]
pub(super) struct Remarks(Vec<(u32, (Kind, u32), Remark)>);

impl Remarks {
    pub(super) fn take(&mut self, attempt: u32, failure: &Failure) -> Remark {
        let at = self.0.iter().position(|(of, ..)| *of == attempt);
        let found = at.map(|at| self.0.swap_remove(at));
        found.filter(|(_, about, _)| *about == subject(failure)).map(|it| it.2).unwrap_or_default()
    }
}

/// Tells a failure from another that a handler returns in its place, however it is wrapped.
fn subject(failure: &Failure) -> (Kind, u32) {
    (failure.kind(), failure.attempts())
}

/// What the retries inside a call have used, on whichever backends.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    pub(crate) retries: u32,
    pub(crate) waited: Duration,
}

impl Tally {
    /// Tells every layer that shares the call with the retry that is being polled.
    pub(crate) fn add(self) {
        ambient::frames(|frames| {
            for frame in frames.iter_mut().rev().take_while(|frame| !frame.terms.is_retried) {
                frame.record.edit(|record| {
                    let tally = &mut record.rare.get_or_insert_default().tally;
                    tally.retries = tally.retries.saturating_add(self.retries);
                    tally.waited = tally.waited.saturating_add(self.waited);
                });
            }
        });
    }
}
