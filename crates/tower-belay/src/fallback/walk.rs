//! One call's way along the chain, once the primary has failed or is too slow.

use std::collections::VecDeque;
use std::task::{Context, Poll};

use super::backend::{BoxTurn, Terms};
use super::chain::may_be_sent_after;
use super::layer::Chain;
use crate::context::Dropping;
use crate::event::What;
use crate::failure::History;
use crate::{Failure, Kind};

pub(super) struct Walk<Res> {
    /// The backups at work, by position.
    running: Vec<(usize, BoxTurn<Res>)>,
    primary_is_running: bool,
    /// The position of the last backend that has had a turn.
    reached: usize,
    /// Backends that gave way to a backup, with the failure that they gave way on.
    yielded: VecDeque<(usize, Failure)>,
    is_second_pass: bool,
    history: History,
    /// Why backends that cannot serve the request had no turn.
    skipped: Vec<Failure>,
    /// The primary's reason, when no backend can serve the request.
    unserved: Option<Failure>,
    /// What the call ends with, unless another backend does better.
    latest: Option<Failure>,
    waited_millis: u32,
}

/// What to do after a failure.
pub(super) enum Step {
    /// A backup is at work, or the primary still is.
    Wait,
    RestartPrimary(Terms),
    GiveUp(Failure, History),
}

impl<Res> Walk<Res> {
    pub(super) fn new() -> Box<Self> {
        Box::new(Self {
            running: Vec::new(),
            primary_is_running: true,
            reached: 0,
            yielded: VecDeque::new(),
            is_second_pass: false,
            history: History::default(),
            skipped: Vec::new(),
            unserved: None,
            latest: None,
            waited_millis: 0,
        })
    }

    pub(super) fn reached(&self) -> usize {
        self.reached
    }

    /// The result of a backup that has finished, with its position.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<(usize, Result<Res, Failure>)> {
        for (index, (_, turn)) in self.running.iter_mut().enumerate() {
            if let Poll::Ready(result) = turn.as_mut().poll(cx) {
                return Poll::Ready((self.running.remove(index).0, result));
            }
        }
        self.unserved.take().map_or(Poll::Pending, |reason| Poll::Ready((0, Err(reason))))
    }

    /// Starts the first backup that can serve the request and has not had a turn.
    pub(super) fn start_next<Req: Clone>(&mut self, chain: &Chain<Req, Res>, request: &Req) {
        let Some(next) = chain.next_after(self.reached, request) else { return };
        let skipped =
            (self.reached + 1..next).filter_map(|position| chain.skips(position, request));
        skipped.for_each(|reason| self.skipped.push(reason));
        self.reached = next;
        let is_hedge = self.primary_is_running || !self.running.is_empty();
        // Of backends that are all full, the first is the one to wait for.
        let may_spill = is_hedge || self.yielded.iter().any(|(_, failure)| failure.was_held_back());
        let backup_takes = chain.backup_takes(next, request);
        let terms = Terms { backup_takes, may_spill, is_hedge, ..self.terms() };
        self.start(next, terms, chain, request);
    }

    /// Goes straight to the backups. If none can serve the request either, it fails with `reason`.
    pub(super) fn without_primary<Req: Clone>(
        reason: Failure,
        chain: &Chain<Req, Res>,
        request: &Req,
    ) -> Box<Self> {
        let mut walk = Self::new();
        walk.primary_is_running = false;
        walk.start_next(chain, request);
        if walk.running.is_empty() {
            walk.unserved = Some(reason);
        } else {
            walk.skipped.insert(0, reason);
        }
        walk
    }

    pub(super) fn failed<Req: Clone>(
        &mut self,
        position: usize,
        failure: Failure,
        chain: &Chain<Req, Res>,
        request: &Req,
    ) -> Step {
        self.primary_is_running &= position != 0;
        let failure = self.record(position, chain.label(position, request, failure));
        let earlier_is_running =
            self.primary_is_running || self.running.iter().any(|(it, _)| *it < position);
        let goes_on = may_be_sent_after(&failure) && chain.falls_back_after(&failure);

        if goes_on && position == self.reached && chain.next_after(position, request).is_some() {
            fell_back(&failure, position, chain);
            self.start_next(chain, request);
            return Step::Wait;
        }
        if earlier_is_running || (goes_on && !self.running.is_empty()) {
            return Step::Wait;
        }
        // What a backup refuses, a backend that was never asked may well accept.
        let is_worth_asking = |(_, gave_way): &mut (usize, Failure)| {
            let was_not_asked = gave_way.kind() == Kind::CircuitOpen || gave_way.was_held_back();
            goes_on || (was_not_asked && may_be_sent_after(&failure))
        };
        let Some((again, gave_way)) = self.yielded.pop_front_if(is_worth_asking) else {
            return Step::GiveUp(failure, std::mem::take(&mut self.history));
        };
        self.is_second_pass = true;
        let terms = Terms { retries_spent: gave_way.attempts(), ..self.terms() };
        if again == 0 {
            self.primary_is_running = true;
            return Step::RestartPrimary(terms);
        }
        self.start(again, terms, chain, request);
        Step::Wait
    }

    /// Stops the other backends, and returns what the answer from `winner` has passed over.
    pub(super) fn finish<Req: Clone>(
        mut self,
        winner: usize,
        chain: &Chain<Req, Res>,
        drop_primary: impl FnOnce(),
    ) -> History {
        self.latest.into_iter().chain(self.skipped).for_each(|failure| self.history.push(failure));
        let mut outrun = |position, drop: Box<dyn FnOnce() + '_>| {
            let failure = Failure::new(Kind::Timeout).with_message("a backup answered first");
            let failure = failure.at(&chain.backend(position).name);
            Dropping { outrun: true, ..Dropping::PLAIN }.during(drop);
            fell_back(&failure, position, chain);
            self.history.push(failure);
        };
        if self.primary_is_running && winner != 0 {
            outrun(0, Box::new(drop_primary));
        }
        for (position, turn) in self.running.into_iter().filter(|(it, _)| *it < winner) {
            outrun(position, Box::new(|| drop(turn)));
        }
        self.history
    }

    /// Returns the failure that now stands for the call.
    fn record(&mut self, position: usize, failure: Failure) -> Failure {
        self.waited_millis = self.waited_millis.max(failure.facts().waited_millis);
        if failure.facts().yielded {
            self.yielded.push_back((position, failure.clone()));
        }
        // A second refusal by the same breaker is no news.
        let is_refused_again = self.is_second_pass && failure.kind() == Kind::CircuitOpen;
        match &self.latest {
            Some(latest) if is_refused_again => latest.clone(),
            _ => {
                let earlier = self.latest.replace(failure.clone());
                earlier.into_iter().for_each(|earlier| self.history.push(earlier));
                failure
            }
        }
    }

    fn terms(&self) -> Terms {
        Terms { follows_failure: true, waited_millis: self.waited_millis, ..Terms::default() }
    }

    fn start<Req: Clone>(
        &mut self,
        at: usize,
        terms: Terms,
        chain: &Chain<Req, Res>,
        request: &Req,
    ) {
        self.running.push((at, chain.backups[at - 1].start(request.clone(), terms)));
    }
}

fn fell_back<Req: Clone, Res>(failure: &Failure, position: usize, chain: &Chain<Req, Res>) {
    chain.events.emit(What::FellBack, |event| {
        event.backend = Some(&chain.backend(position).name);
        event.failure = Some(failure);
    });
}
