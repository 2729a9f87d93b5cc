//! One call's way along the chain, once the primary has failed or is too slow.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::Instant;

use super::chain::may_be_sent_after;
use super::layer::Chain;
use crate::call::event::What;
use crate::call::{
    Alternative, AnyTurn, Attempts, Dropping, Ended, Failed, Holdup, Race, Reason, Spent, Terms,
    Waiting,
};
use crate::failure::{Failure, Kind, Kinds};
use crate::util::{after, to_millis};

/// A wait this short costs less than a weaker backup.
const WORTH_WAITING: Duration = Duration::from_secs(1);
const SILENT_BACKUP: Duration = Duration::from_secs(30);

/// The terms of a turn, where another backend `takes` over from these failures.
#[inline]
pub(super) fn terms(takes: Kinds, attempts: &Attempts) -> Terms {
    let outer = Terms::inherited();
    Terms {
        alternative: Alternative::new(takes, WORTH_WAITING),
        spent: outer.spent,
        may_race: takes.contains(Kind::Timeout) && !attempts.effect().has_effect(),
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
    has_twinned: bool,
    /// Its latest failure was its outage's, and said nothing of this request.
    primary_is_down: bool,
    /// When the latest backup will have been silent for too long, and how long that is.
    silence: Option<(Instant, Duration)>,
    /// The position of the last backend that has had a turn.
    reached: usize,
    /// Backends that gave way to another, and will be asked again if that has no answer.
    gave_way: Vec<(usize, Failed)>,
    /// For the first of their holds to end.
    waiting: Option<Waiting>,
    waited: Duration,
    began: Instant,
    asked_again: Vec<usize>,
    /// The backups whose latest turn began as a rival.
    rivals: Vec<usize>,
    /// Why backends that cannot serve the request had no turn.
    skipped: Vec<Failure>,
    /// The position of the last of those.
    last_skipped: usize,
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
            has_twinned: false,
            primary_is_down: false,
            silence: None,
            reached: 0,
            gave_way: Vec::new(),
            waiting: None,
            waited: Duration::ZERO,
            began: Instant::now(),
            asked_again: Vec::new(),
            rivals: Vec::new(),
            skipped: Vec::new(),
            last_skipped: 0,
            unserved: None,
            latest: None,
        })
    }

    /// Goes straight to the backups. If none can serve the request either, it fails with `reason`.
    pub(super) fn without_primary<Req: Clone>(reason: Failure, call: &Call<Req, Res>) -> Box<Self> {
        let mut walk = Self::new();
        walk.primary_is_running = false;
        report_skip(&reason, call.chain);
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

    pub(super) fn may_twin(&self) -> bool {
        self.primary_is_running && !self.has_twinned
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

    /// The first backup that can serve the request and has not had a turn.
    fn next<Req: Clone>(&mut self, call: &Call<Req, Res>) -> Option<usize> {
        (self.reached.max(self.last_skipped) + 1..=call.chain.backups.len()).find(|position| {
            let Some(reason) = call.chain.skips(*position, call.request) else { return true };
            report_skip(&reason, call.chain);
            self.skipped.push(reason);
            self.last_skipped = *position;
            false
        })
    }

    fn start_next<Req: Clone>(&mut self, call: &Call<Req, Res>) {
        let Call { chain, request, .. } = call;
        let Some(next) = self.next(call) else { return };
        self.reached = next;
        self.time_silence(self.silence.map(|(_, it)| it));
        let is_rival = self.running().next().is_some();
        let terms = Terms {
            is_rival,
            follows_failure: true,
            ..self.terms(chain.backup_takes(next, request), call)
        };
        self.start(next, terms, call);
    }

    /// Gives the overdue attempt a rival on another backend, and says which, if there is one.
    pub(super) fn start_rival<Req: Clone>(&mut self, call: &Call<Req, Res>) -> Option<usize> {
        if self.next(call).is_some() {
            self.start_next(call);
            return Some(self.reached);
        }
        // A backup that had no room a while ago may have some now.
        let at = self.gave_way.iter().position(|(position, it)| {
            *position > 0 && it.failure.attempts() == 0 && !lacks_budget(it)
        })?;
        let (position, _) = self.gave_way.remove(at);
        self.asked_again.push(position);
        self.start(
            position,
            Terms { is_rival: true, follows_failure: true, ..self.terms(Kinds::NONE, call) },
            call,
        );
        Some(position)
    }

    /// Takes note of whether the primary is worth going back to, should a backup be silent.
    fn note_primary(&mut self, Failed { failure, remark }: &Failed, attempts: &Attempts) {
        self.primary_is_down = failure.is_outage();
        let may_return =
            (remark.gave_way || self.primary_is_down) && !attempts.effect().has_effect();
        // A backup is used too seldom to have times of its own.
        let patience = remark.slowest.map(|it| it.saturating_mul(3).max(SILENT_BACKUP));
        if self.silence.is_none() && may_return {
            self.time_silence(patience);
        }
    }

    fn time_silence(&mut self, patience: Option<Duration>) {
        self.silence = patience.map(|it| (after(Instant::now(), it), it));
    }

    pub(super) fn too_silent_at(&self) -> Option<Instant> {
        self.silence.map(|(at, _)| at)
    }

    /// The primary is asked ever more seldom, as the request may only be a long one.
    pub(super) fn extend_silence(&mut self) {
        self.time_silence(self.silence.map(|(_, it)| it.saturating_mul(2)));
    }

    /// Whether the call has stopped waiting for the primary's outage, which may be over by now.
    pub(super) fn has_left_outage(&self) -> bool {
        let has_turn = self.running().chain(self.gave_way.iter().map(|it| it.0)).any(|it| it == 0);
        self.primary_is_down && !has_turn
    }

    /// Asks the primary a second time, and leaves the retrying to its first turn.
    pub(super) fn start_twin<Req>(&mut self, mut turn: Pin<Box<T>>, call: &Call<Req, Res>) {
        let spent = Spent { counted: u32::MAX, ..Spent::default() };
        let terms =
            Terms { is_rival: true, spent, ..terms(Alternative::NO_ROOM.into(), call.attempts) };
        turn.as_mut().plan(call.chain.primary.id, terms, call.chain.primary.time_limit);
        self.race.add_twin(turn);
        self.has_twinned = true;
    }

    /// While another backend has given way, this one leaves its waits to the chain.
    fn terms<Req>(&self, takes: Kinds, call: &Call<Req, Res>) -> Terms {
        let mut terms = Terms {
            waited_millis: to_millis(self.waited),
            failing_millis: to_millis(self.began.elapsed()),
            ..terms(takes, call.attempts)
        };
        terms.alternative.is_held = !self.gave_way.is_empty();
        terms
    }

    /// What to do once a hold has ended. It is pending if the call is not waiting for one.
    pub(super) fn poll_holds<Req: Clone>(
        &mut self,
        call: &Call<Req, Res>,
        cx: &mut Context<'_>,
    ) -> Poll<Step> {
        let Some(waiting) = &mut self.waiting else { return Poll::Pending };
        let ended = ready!(waiting.poll(cx));
        (self.waited, self.waiting) = (self.waited + waiting.began.elapsed(), None);
        let owners = self
            .gave_way
            .iter()
            .enumerate()
            .flat_map(|(at, (_, it))| it.remark.holds.iter().map(move |_| at));
        let at = { owners }.nth(ended).unwrap_or_default();
        Poll::Ready(self.ask_again(at, call))
    }

    /// Leaves the backup at work. If none is, the call is already waiting for the primary.
    pub(super) fn return_to_primary<Req: Clone>(&mut self, call: &Call<Req, Res>) -> Option<Step> {
        let is_due = self.waiting.is_none()
            && self
                .gave_way
                .first()
                .filter(|(position, _)| *position == 0)?
                .1
                .remark
                .holds
                .iter()
                .all(|it| it.reason != Reason::Backoff || it.ends <= Instant::now());
        is_due.then(|| self.ask_again(0, call))
    }

    fn ask_again<Req: Clone>(&mut self, at: usize, call: &Call<Req, Res>) -> Step {
        let (position, Failed { failure, remark }) = self.gave_way.remove(at);
        self.asked_again.push(position);
        let Spent { counted, excused, .. } = remark.spent;
        let terms = Terms {
            spent: remark.spent,
            previous: counted.saturating_add(excused),
            was_held: !remark.holds.is_empty(),
            was_rejected: failure.attempts() > 0 && Alternative::NO_ROOM.contains(&failure.kind()),
            ..self.terms(Kinds::NONE, call)
        };
        if position == 0 {
            self.primary_is_running = true;
            return Step::RestartPrimary(terms);
        }
        self.start(position, terms, call);
        Step::Wait
    }

    pub(super) fn failed<Req: Clone>(
        &mut self,
        position: usize,
        is_twin: bool,
        failed: Failed,
        call: &mut Call<Req, Res>,
    ) -> Step {
        self.primary_is_running &= position != 0 || is_twin;
        if position == 0 {
            self.note_primary(&failed, call.attempts);
        }
        let key_is_elsewhere = failed.remark.key_is_elsewhere() && !call.attempts.is_exposed();
        if !is_twin {
            let failure = failed.failure.at(&call.chain.backend(position).name);
            self.record(position, Failed { failure, ..failed }, call.attempts);
        }
        let Some(failure) = self.latest.clone() else { return Step::Wait };
        let may_send = may_be_sent_after(&failure) && !call.attempts.is_exposed();
        let goes_on = key_is_elsewhere || (may_send && call.chain.falls_back_after(&failure));

        let last_is_running = self.running().any(|it| it == self.reached && it != 0);
        if goes_on && !last_is_running && self.next(call).is_some() {
            fell_back(&failure, position, call.chain);
            self.start_next(call);
            return Step::Wait;
        }
        // An attempt that is at work has its budget already.
        let is_paid_for = failure.kind() == Kind::BudgetExhausted;
        let is_worth_waiting_for =
            |other| other <= position || goes_on || is_paid_for || call.attempts.is_exposed();
        if self.running().any(is_worth_waiting_for) {
            return Step::Wait;
        }
        let crowded_out = self
            .gave_way
            .iter()
            .position(|(at, it)| *at == position && self.was_crowded_out(*at, it));
        if let Some(at) = crowded_out.filter(|_| !is_twin && self.running().next().is_none()) {
            return self.ask_again(at, call);
        }
        // What a backup refuses, a backend that was preferred, or never asked, may well accept.
        self.gave_way.retain(|(other, it)| {
            let was_not_asked = it.failure.kind() == Kind::CircuitOpen || it.remark.is_full();
            goes_on || (may_send && (was_not_asked || *other < position))
        });
        let holds = || self.gave_way.iter().flat_map(|(_, it)| &it.remark.holds);
        let is_willing = |(_, it): &(usize, Failed)| {
            it.remark.holds.iter().all(|it| it.reason == Reason::Diverted)
        };
        // Waiting for a backend that is well comes first, then a slow backend, then a stand-in, and
        // last waiting for one that is down.
        if !holds().any(Holdup::is_promising) {
            let may_stand_in = call.chain.would_stand_in(call.request, &failure, call.attempts);
            let is_down = |it: &Failed| it.remark.holds.is_empty() && it.failure.is_outage();
            self.gave_way.retain(|(_, it)| !(may_stand_in && is_down(it)));
            match self.gave_way.iter().position(is_willing) {
                Some(at) => return self.ask_again(at, call),
                None if may_stand_in || self.gave_way.is_empty() => {
                    let told = self.skipped.drain(..).filter(|it| it.message().is_some());
                    told.for_each(|reason| call.attempts.move_on(reason));
                    return Step::GiveUp(failure);
                }
                None => {}
            }
        }
        let holds = self.gave_way.iter().flat_map(|(_, it)| it.remark.holds.clone());
        self.waiting = Some(Waiting::new(holds));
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

    /// The attempt that a rival races holds the budget, and will give most of it back.
    fn was_crowded_out(&self, position: usize, failed: &Failed) -> bool {
        lacks_budget(failed) && self.rivals.contains(&position)
    }

    fn record(&mut self, position: usize, failed: Failed, attempts: &mut Attempts) {
        let (failure, was_asked_again) =
            (failed.failure.clone(), self.asked_again.contains(&position));
        // With nothing to wait for, it would be asked again at once, and so without end.
        let has_a_wait = failed.remark.holds.iter().any(|it| it.reason != Reason::Diverted);
        let was_crowded_out = self.was_crowded_out(position, &failed);
        let goes_on =
            was_crowded_out || (failed.remark.gave_way && (!was_asked_again || has_a_wait));
        if goes_on {
            self.gave_way.insert(
                self.gave_way.partition_point(|(it, _)| *it < position),
                (position, failed),
            );
        }
        // A second refusal by the same backend is no news.
        let is_refusal =
            failure.kind() == Kind::CircuitOpen || (goes_on && failure.attempts() == 0);
        if !(was_asked_again && is_refusal) {
            self.latest.replace(failure).into_iter().for_each(|earlier| attempts.move_on(earlier));
        }
    }

    fn start<Req: Clone>(&mut self, position: usize, terms: Terms, call: &Call<Req, Res>) {
        self.rivals.retain(|it| *it != position);
        self.rivals.extend(terms.is_rival.then_some(position));
        let backup = &call.chain.backups[position - 1];
        let mut turn = backup.turn(call.request.clone());
        turn.as_mut().plan(backup.backend.id, terms, backup.backend.time_limit);
        self.race.add(position, turn);
    }
}

fn lacks_budget(failed: &Failed) -> bool {
    failed.failure.kind() == Kind::BudgetExhausted
}

fn fell_back<Req: Clone, Res>(failure: &Failure, position: usize, chain: &Chain<Req, Res>) {
    chain.events.emit(What::FellBack, |event| {
        event.backend = Some(&chain.backend(position).name);
        event.failure = Some(failure);
    });
}

fn report_skip<Req, Res>(reason: &Failure, chain: &Chain<Req, Res>) {
    if reason.message().is_some() {
        chain.events.emit(What::Skipped, |event| event.failure = Some(reason));
    }
}
