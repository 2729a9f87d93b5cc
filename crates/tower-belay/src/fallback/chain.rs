//! What a chain does with each backend's result. Position 0 is the primary.

use std::time::Duration;

use super::backend::BoxTurn;
use super::layer::Chain;
use super::{Backend, Outcome, Provenance, Quality, Role};
use crate::context::Remark;
use crate::event::What;
use crate::failure::History;
use crate::watch::Watch;
use crate::{Effect, Failure, Kind, Stop};

pub(super) enum Next<Res> {
    Backup(BoxTurn<Res>),
    Done(Result<Outcome<Res>, Failure>),
}

impl<Req: Clone, Res> Chain<Req, Res> {
    /// Whether a backend that times out at `position` would hand over to another.
    #[inline]
    pub(super) fn backup_waits(&self, position: usize) -> bool {
        position < self.backups.len() && self.falls_back_on.contains(Kind::Timeout)
    }

    fn backend(&self, position: usize) -> &Backend {
        position.checked_sub(1).map_or(&self.primary, |index| &self.backups[index].backend)
    }

    #[inline]
    pub(super) fn answered(
        &self,
        position: usize,
        request: &Req,
        value: Res,
        history: History,
    ) -> Outcome<Res> {
        let &Backend { ref name, quality, .. } = self.backend(position);
        if let (Some(memory), Quality::Full) = (&self.memory, quality) {
            memory.keep(request, &value);
        }
        let role = if position == 0 { Role::Primary } else { Role::Backup };
        let passed_over = history.into_failures();
        Outcome::new(
            value,
            Provenance { source: name.clone(), role, quality, age: None, passed_over },
        )
    }

    pub(super) fn failed(
        &self,
        position: usize,
        request: &Req,
        mut failure: Failure,
        history: &mut History,
    ) -> Next<Res> {
        let name = &self.backend(position).name;
        failure = failure.at(name);
        if !self.effect.get(request).allows_other_backend(failure.delivery()) {
            failure = failure.with_stop(Stop::OutcomeUnknown);
        }
        // A stand-in would hide that the request may have taken effect, or the program's mistake.
        let may_stand_in = !failure.is_in_doubt()
            && !failure.facts().misconfigured
            && self.falls_back_on.contains(failure.kind());
        let may_send =
            !failure.kind().ends_the_run() && failure.stop() != Some(Stop::NotReplayable);

        if let Some(backup) = self.backups.get(position).filter(|_| may_stand_in && may_send) {
            self.events.emit(What::FellBack, |event| {
                event.backend = Some(name);
                event.failure = Some(&failure);
            });
            history.push(failure);
            return Next::Backup(backup.start(request.clone(), self.backup_waits(position + 1)));
        }
        let stand_in = may_stand_in.then(|| self.stand_in(request, &failure, may_send)).flatten();
        let Some((value, age)) = stand_in else {
            return Next::Done(Err(unanswered(failure, history)));
        };
        let (source, role, quality) = match age {
            Some(_) => ("cache".into(), Role::Backup, Quality::Degraded),
            None => ("default".into(), Role::Default, Quality::Minimal),
        };
        history.push(failure);
        let passed_over = std::mem::take(history).into_failures();
        Next::Done(Ok(Outcome::new(value, Provenance { source, role, quality, age, passed_over })))
    }

    /// An earlier answer and its age, or else the default.
    fn stand_in(
        &self,
        request: &Req,
        failure: &Failure,
        may_recall: bool,
    ) -> Option<(Res, Option<Duration>)> {
        // An earlier "done" must not answer a request that has a side effect of its own.
        let memory = self
            .memory
            .as_ref()
            .filter(|_| may_recall && self.effect.get(request) == Effect::Repeatable);
        if let Some((value, age)) = memory.and_then(|memory| memory.recall(request)) {
            return Some((value, Some(age)));
        }
        let value = self.default.as_ref()?(request, failure);
        Remark::Defaulted.make();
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
        watch.answered(provenance);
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

fn unanswered(last: Failure, history: &mut History) -> Failure {
    // An outer retry would run the whole chain again, including backends that have retried.
    let retried_below = history.failures().iter().any(|failure| failure.stop().is_some());
    history.end_with(last).edit(|facts| {
        facts.stop = facts.stop.or(retried_below.then_some(Stop::AttemptsUsed));
    })
}
