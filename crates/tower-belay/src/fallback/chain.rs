//! What a chain does with each backend's result. Position 0 is the primary.

use super::backend::BoxTurn;
use super::layer::Chain;
use super::{Backend, Outcome, Provenance, Quality, Role};
use crate::context::Remark;
use crate::event::What;
use crate::failure::History;
use crate::{Failure, Kind, Stop};

pub(super) enum Next<Res> {
    Backup(BoxTurn<Res>),
    Done(Result<Outcome<Res>, Failure>),
}

impl<Req: Clone, Res> Chain<Req, Res> {
    /// Whether a backend that times out at `position` would hand over to another.
    pub(super) fn backup_waits(&self, position: usize) -> bool {
        position < self.backups.len() && self.falls_back_on.contains(Kind::Timeout)
    }

    fn backend(&self, position: usize) -> &Backend {
        position.checked_sub(1).map_or(&self.primary, |index| &self.backups[index].backend)
    }

    pub(super) fn answered(&self, position: usize, value: Res, history: History) -> Outcome<Res> {
        let Backend { name, quality, .. } = self.backend(position);
        let role = if position == 0 { Role::Primary } else { Role::Backup };
        let passed_over = history.into_failures();
        self.label(value, Provenance { source: name.clone(), role, quality: *quality, passed_over })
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
        // Any stand-in for a request in doubt would hide that it may have taken effect.
        let may_stand_in = !failure.is_in_doubt() && self.falls_back_on.contains(failure.kind());
        let may_send =
            !failure.kind().ends_the_run() && failure.stop() != Some(Stop::NotReplayable);

        match (self.backups.get(position), &self.default) {
            (Some(backup), _) if may_stand_in && may_send => {
                self.events.emit(What::FellBack, |event| {
                    event.backend = Some(name);
                    event.failure = Some(&failure);
                });
                history.push(failure);
                Next::Backup(backup.start(request.clone(), self.backup_waits(position + 1)))
            }
            (_, Some(default)) if may_stand_in => {
                let value = default(request, &failure);
                history.push(failure);
                Remark::Defaulted.make();
                let provenance = Provenance {
                    source: "default".into(),
                    role: Role::Default,
                    quality: Quality::Minimal,
                    passed_over: std::mem::take(history).into_failures(),
                };
                Next::Done(Ok(self.label(value, provenance)))
            }
            _ => Next::Done(Err(self.unanswered(failure, history))),
        }
    }

    fn label(&self, value: Res, provenance: Provenance) -> Outcome<Res> {
        let what = match provenance.role {
            Role::Primary => What::Answered,
            Role::Backup => What::Rescued,
            Role::Default => What::Defaulted,
        };
        self.events.emit(what, |event| {
            event.backend = Some(provenance.source());
            event.quality = Some(provenance.quality);
            event.failure = provenance.passed_over.first();
        });
        Outcome { value, provenance }
    }

    fn unanswered(&self, last: Failure, history: &mut History) -> Failure {
        // An outer retry would run the whole chain again, including backends that have retried.
        let retried_below = history.failures().iter().any(|failure| failure.stop().is_some());
        let failure = history.end_with(last).edit(|facts| {
            facts.stop = facts.stop.or(retried_below.then_some(Stop::AttemptsUsed));
        });
        self.events.emit(What::Unanswered, |event| event.failure = Some(&failure));
        failure
    }
}
