//! One call's way along the chain, once the primary has failed or is too slow.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use super::chain::may_be_sent_after;
use super::layer::Chain;
use crate::call::event::What;
use crate::call::{Alternative, AnyTurn, Attempts, Dropping, Ended, Failed, Race, Terms};
use crate::failure::{Failure, Kind, Kinds};

/// A wait this short costs less than a weaker backup.
const WORTH_WAITING: Duration = Duration::from_secs(1);

/// The terms of a turn, where another backend `takes` over from these failures.
#[inline]
pub(super) fn terms(takes: Kinds) -> Terms {
    let outer = Terms::inherited();
    Terms {
        alternative: Alternative::new(takes, WORTH_WAITING),
        retries_spent: outer.retries_spent,
        is_reported: true,
        ..outer.afresh()
    }
}

pub(super) struct Call<'a, Req, Res> {
    pub(super) chain: &'a Chain<Req, Res>,
    pub(super) request: &'a Req,
    pub(super) attempts: &'a mut Attempts,
}

/// `T` is the type of the primary's turn.
pub(super) struct Walk<T, Res> {
    race: Race<T, Res>,
    primary_is_running: bool,
    /// The position of the last backend that has had a turn.
    reached: usize,
    /// Backends that gave way to another, and will be asked once more if that fails.
    gave_way: VecDeque<(usize, Failed)>,
    asked_again: Vec<usize>,
    /// Why backends that cannot serve the request had no turn.
    skipped: Vec<Failure>,
    /// The primary's reason, when no backend can serve the request.
    unserved: Option<Failure>,
    /// What the call ends with, unless another backend does better.
    latest: Option<Failure>,
}

/// What to do after a failure.
pub(super) enum Step {
    /// A backup is at work, or the primary still is.
    Wait,
    RestartPrimary(Terms),
    GiveUp(Failure),
}

impl<T: AnyTurn<Res>, Res> Walk<T, Res> {
    pub(super) fn new() -> Box<Self> {
        Box::new(Self {
            race: Race::new(),
            primary_is_running: true,
            reached: 0,
            gave_way: VecDeque::new(),
            asked_again: Vec::new(),
            skipped: Vec::new(),
            unserved: None,
            latest: None,
        })
    }

    /// Goes straight to the backups. If none can serve the request either, it fails with `reason`.
    pub(super) fn without_primary<Req: Clone>(reason: Failure, call: &Call<Req, Res>) -> Box<Self> {
        let mut walk = Self::new();
        walk.primary_is_running = false;
        walk.start_next(call);
        match walk.reached {
            0 => walk.unserved = Some(reason),
            _ => walk.skipped.insert(0, reason),
        }
        walk
    }

    pub(super) fn reached(&self) -> usize {
        self.reached
    }

    pub(super) fn primary_is_running(&self) -> bool {
        self.primary_is_running
    }

    fn running(&self) -> impl Iterator<Item = usize> {
        self.primary_is_running.then_some(0).into_iter().chain(self.race.running())
    }

    pub(super) fn poll(
        &mut self,
        attempts: &mut Attempts,
        cx: &mut Context<'_>,
    ) -> Poll<Ended<Res>> {
        match self.unserved.take() {
            Some(reason) => {
                Poll::Ready(Ended { backend: 0, is_twin: false, result: Err(reason.into()) })
            }
            None => self.race.poll(attempts, cx),
        }
    }

    /// Starts the first backup that can serve the request and has not had a turn.
    pub(super) fn start_next<Req: Clone>(&mut self, call: &Call<Req, Res>) {
        let Call { chain, request, .. } = call;
        let Some(next) = chain.next_after(self.reached, request) else { return };
        self.skipped
            .extend((self.reached + 1..next).filter_map(|position| chain.skips(position, request)));
        self.reached = next;
        let is_rival = self.running().next().is_some();
        let mut takes = chain.backup_takes(next, request);
        // Of backends that are all full, the first is the one to wait for.
        if is_rival || self.gave_way.iter().any(|(_, it)| it.remark.is_full()) {
            takes = takes.with(Alternative::NO_ROOM);
        }
        self.start(next, Terms { is_rival, follows_failure: true, ..terms(takes) }, call);
    }

    /// Asks the primary a second time, and leaves the retrying to its first turn.
    pub(super) fn start_twin<Req>(&mut self, mut turn: Pin<Box<T>>, call: &Call<Req, Res>) {
        let terms =
            Terms { is_rival: true, retries_spent: u32::MAX, ..terms(Alternative::NO_ROOM.into()) };
        turn.as_mut().plan(call.chain.primary.id, terms, call.chain.primary.time_limit);
        self.race.add_twin(turn);
    }

    pub(super) fn failed<Req: Clone>(
        &mut self,
        position: usize,
        is_twin: bool,
        failed: Failed,
        call: &mut Call<Req, Res>,
    ) -> Step {
        self.primary_is_running &= position != 0 || is_twin;
        let key_is_elsewhere = failed.remark.key_is_elsewhere() && !call.attempts.is_exposed();
        if !is_twin {
            let failure = failed.failure.at(&call.chain.backend(position).name);
            self.record(position, Failed { failure, ..failed }, call.attempts);
        }
        let Some(failure) = self.latest.clone() else { return Step::Wait };
        let may_send = may_be_sent_after(&failure) && !call.attempts.is_exposed();
        let goes_on = key_is_elsewhere || (may_send && call.chain.falls_back_after(&failure));

        let last_is_running = self.running().any(|it| it == self.reached && it != 0);
        if goes_on
            && !last_is_running
            && call.chain.next_after(self.reached, call.request).is_some()
        {
            fell_back(&failure, position, call.chain);
            self.start_next(call);
            return Step::Wait;
        }
        let is_worth_waiting_for =
            |other| other <= position || goes_on || call.attempts.is_exposed();
        if self.running().any(is_worth_waiting_for) {
            return Step::Wait;
        }
        // What a backup refuses, a backend that was never asked may well accept.
        let is_worth_asking = |(_, it): &mut (usize, Failed)| {
            goes_on || (may_send && (it.failure.kind() == Kind::CircuitOpen || it.remark.is_full()))
        };
        let Some((again, gave_way)) = self.gave_way.pop_front_if(is_worth_asking) else {
            return Step::GiveUp(failure);
        };
        self.asked_again.push(again);
        let terms = Terms { retries_spent: gave_way.failure.attempts(), ..terms(Kinds::NONE) };
        if again == 0 {
            self.primary_is_running = true;
            return Step::RestartPrimary(terms);
        }
        self.start(again, terms, call);
        Step::Wait
    }

    /// Stops the other backends, and adds what the answer from `winner` has passed over to the history.
    pub(super) fn finish<Req: Clone>(
        self,
        winner: usize,
        call: &mut Call<Req, Res>,
        cancel_primary: impl FnOnce(),
    ) {
        self.latest
            .into_iter()
            .chain(self.skipped)
            .for_each(|failure| call.attempts.move_on(failure));
        let primary_lost = self.primary_is_running && winner != 0;
        if primary_lost { Dropping::OUTRUN } else { Dropping::default() }.during(cancel_primary);
        for position in primary_lost.then_some(0).into_iter().chain(self.race.finish(winner)) {
            let failure = Failure::new(Kind::Timeout).with_message("a backup answered first");
            let failure = failure.at(&call.chain.backend(position).name);
            fell_back(&failure, position, call.chain);
            call.attempts.move_on(failure);
        }
    }

    fn record(&mut self, position: usize, failed: Failed, attempts: &mut Attempts) {
        let (failure, was_asked_again) =
            (failed.failure.clone(), self.asked_again.contains(&position));
        if failed.remark.gave_way && !was_asked_again {
            self.gave_way.push_back((position, failed));
        }
        // A second refusal by the same breaker is no news.
        if !(was_asked_again && failure.kind() == Kind::CircuitOpen) {
            self.latest.replace(failure).into_iter().for_each(|earlier| attempts.move_on(earlier));
        }
    }

    fn start<Req: Clone>(&mut self, position: usize, terms: Terms, call: &Call<Req, Res>) {
        let backup = &call.chain.backups[position - 1];
        let mut turn = backup.turn(call.request.clone());
        turn.as_mut().plan(backup.backend.id, terms, backup.backend.time_limit);
        self.race.add(position, turn);
    }
}

fn fell_back<Req: Clone, Res>(failure: &Failure, position: usize, chain: &Chain<Req, Res>) {
    chain.events.emit(What::FellBack, |event| {
        event.backend = Some(&chain.backend(position).name);
        event.failure = Some(failure);
    });
}
