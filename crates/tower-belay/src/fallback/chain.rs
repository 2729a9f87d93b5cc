//! What a chain does with each backend's result. Position 0 is the primary.

use std::time::Duration;

use super::layer::Chain;
use super::{Backend, Outcome, Provenance, Role};
use crate::call::event::What;
use crate::call::{Attempts, Effect, Quality, ResponseNote, Watch};
use crate::failure::{Category, Delivery, Failure, Kind, Kinds, Limit, Stop};

impl<Req: Clone, Res> Chain<Req, Res> {
    /// Why the backend at `position` cannot serve `request`, if it cannot.
    #[inline]
    pub(super) fn skips(&self, position: usize, request: &Req) -> Option<Failure> {
        let backend = self.backend(position);
        let reason = self
            .skips
            .iter()
            .chain(&self.costly_skips)
            .find_map(|reason| reason(request, backend))?;
        Some(reason.at(&backend.name).with_delivery(Delivery::NotSent).unattempted())
    }

    /// The failures at `position` that a further backend would take over from.
    #[inline]
    pub(super) fn backup_takes(&self, position: usize, request: &Req) -> Kinds {
        let may_serve =
            |next: &usize| self.skips.iter().all(|it| it(request, self.backend(*next)).is_none());
        match (position + 1..=self.backups.len()).find(may_serve) {
            Some(_) => self.falls_back_on,
            // A stand-in is better than waiting out an outage, and worse than any other wait.
            None if self.has_stand_in() => Kind::CircuitOpen.into(),
            None => Kinds::NONE,
        }
    }

    fn has_stand_in(&self) -> bool {
        self.falls_back_on.contains(Kind::CircuitOpen)
            && (self.default.is_some() || self.memory.is_some())
    }

    /// Whether the default or the cache would answer after `failure`.
    pub(super) fn would_stand_in(
        &self,
        request: &Req,
        failure: &Failure,
        attempts: &Attempts,
    ) -> bool {
        let is_remembered = || {
            let memory = self.memory.as_ref().filter(|_| !attempts.effect().has_effect());
            memory.is_some_and(|memory| memory.recall(request).is_some())
        };
        self.falls_back_after(failure) && (self.default.is_some() || is_remembered())
    }

    pub(super) fn backend(&self, position: usize) -> &Backend {
        position.checked_sub(1).map_or(&self.primary, |index| &self.backups[index].backend)
    }

    #[inline]
    pub(super) fn answered(
        &self,
        position: usize,
        request: &Req,
        value: Res,
        attempts: &mut Attempts,
    ) -> Outcome<Res> {
        let &Backend { ref name, quality, .. } = self.backend(position);
        let role = if position == 0 { Role::Primary } else { Role::Backup };
        let quality = quality.unwrap_or(Quality::Full);
        let mut provenance = Provenance::new(name.clone(), role, quality, attempts.take_history());
        if let Some(flaw) = attempts.flaw() {
            provenance = provenance.with_flaw(flaw);
        }
        if let (Some(memory), Quality::Full) = (&self.memory, provenance.quality) {
            memory.keep(request, &value);
        }
        Outcome::new(value, provenance)
    }

    /// Whether a backup, the cache or the default may answer after `failure`.
    pub(super) fn falls_back_after(&self, failure: &Failure) -> bool {
        may_be_replaced(failure) && self.falls_back_on.contains(failure.kind())
    }

    /// Ends a call that no backend has answered.
    pub(super) fn give_up(
        &self,
        request: &Req,
        failure: Failure,
        attempts: &mut Attempts,
    ) -> Result<Outcome<Res>, Failure> {
        let was_denied = attempts.history().failures().iter().chain([&failure]).any(is_denial);
        // An earlier "done" must not answer a request that has a side effect of its own.
        let may_recall = !was_denied && *attempts.effect() == Effect::Repeatable;
        let may_stand_in = self.falls_back_after(&failure) && !attempts.is_exposed();
        let Some((value, age)) =
            may_stand_in.then(|| self.stand_in(request, &failure, may_recall)).flatten()
        else {
            return Err(unanswered(failure, attempts));
        };
        let (source, role, quality) = match age {
            Some(_) => ("cache".into(), Role::Backup, Quality::Degraded),
            None => ("default".into(), Role::Default, Quality::Minimal),
        };
        attempts.move_on(failure);
        let passed_over = attempts.take_history();
        if role == Role::Default {
            attempts.pass_on(&passed_over);
        }
        let replaces_effect = attempts.effect().has_effect();
        Ok(Outcome::new(
            value,
            Provenance { source, role, quality, age, passed_over, replaces_effect },
        ))
    }

    /// An earlier answer and its age, or else the default.
    fn stand_in(
        &self,
        request: &Req,
        failure: &Failure,
        may_recall: bool,
    ) -> Option<(Res, Option<Duration>)> {
        let is_final = failure.kind().ends_the_run() || failure.stop() == Some(Stop::NotReplayable);
        let memory = self.memory.as_ref().filter(|_| may_recall && !is_final);
        if let Some((value, age)) = memory.and_then(|memory| memory.recall(request)) {
            return Some((value, Some(age)));
        }
        let value = self.default.as_ref()?(request, failure);
        ResponseNote::Defaulted.pass_up();
        Some((value, None))
    }

    /// Tells the watch and the listeners how the call ended.
    #[inline]
    pub(super) fn report(&self, result: &Result<Outcome<Res>, Failure>, watch: &Watch) {
        let provenance = match result {
            Ok(outcome) => &outcome.provenance,
            Err(failure) => return self.events.unanswered(failure, watch),
        };
        let what = match provenance.role {
            Role::Primary => What::Answered,
            Role::Backup => What::Rescued,
            Role::Default => What::Defaulted,
        };
        watch.answered(provenance.source(), provenance.quality);
        if let (Role::Default, Some(failure)) = (provenance.role, provenance.passed_over.last()) {
            watch.failed(failure);
        }
        self.events.emit(what, |event| {
            event.backend = Some(provenance.source());
            event.quality = Some(provenance.quality);
            event.failure = provenance.passed_over.first();
            watch.end(event);
        });
    }
}

/// The backend has said that this caller may not have what it asked for, or that it is gone.
fn is_denial(failure: &Failure) -> bool {
    matches!(failure.kind(), Kind::Auth | Kind::NotFound) && failure.facts().only_this_request
}

/// A stand-in would hide that the request may have taken effect, or the program's mistake.
fn may_be_replaced(failure: &Failure) -> bool {
    !failure.is_in_doubt() && !failure.facts().misconfigured
}

/// Whether any backend can still be sent the request after `failure`.
pub(super) fn may_be_sent_after(failure: &Failure) -> bool {
    // What one backend is too dear for, another may do for less or for nothing.
    let run_goes_on = !failure.kind().ends_the_run() || failure.limit() == Some(Limit::Money);
    may_be_replaced(failure) && run_goes_on && failure.stop() != Some(Stop::NotReplayable)
}

fn unanswered(last: Failure, attempts: &mut Attempts) -> Failure {
    let is_final = last.is_in_doubt() || attempts.is_exposed();
    let history = attempts.history();
    // An outer retry would run the whole chain again, including backends that have retried.
    let retried_below = history.failures().iter().any(|failure| failure.stop().is_some());
    // What a backup cannot take, a backend that was only throttled may well take later.
    let is_refused = last.category() == Category::Request && !is_final;
    let throttle = is_refused.then(|| history.take(|it| it.kind() == Kind::RateLimited)).flatten();
    let last = match throttle {
        Some(throttle) => {
            history.push(last);
            throttle
        }
        None => last,
    };
    let stop = last.stop().or(retried_below.then_some(Stop::AttemptsUsed));
    attempts.give_up(last.edit(|facts| facts.stop = stop).into())
}
