use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tokio::time::{Instant, Sleep, sleep_until};
use tower::{BoxError, Service};

use super::Outcome;
use super::layer::Chain;
use super::stopwatch::Stopwatch;
use super::walk::{Call, Step, Walk, terms};
use crate::call::event::What;
use crate::call::{Attempts, Cutoff, Effect, Ended, Overdue, Readiness, Terms, Turn, Watch};
use crate::failure::{Failure, Kind};
use crate::util::earliest;

pin_project! {
    /// The future of [`Fallback`](super::Fallback).
    #[project = Projection]
    pub struct ResponseFuture<S, Req, Res, F> {
        #[pin]
        primary: Turn<S, Req, F>,
        walk: Option<Box<Walk<Turn<S, Req, F>, Res>>>,
        attempts: Attempts,
        // When a rival starts, if the backends at work have not answered by then.
        #[pin]
        alarm: Option<Sleep>,
        // How many backends had been reached when it was set.
        alarm_set_for: u32,
        // The latest backend's breaker decides whether a near deadline calls for a rival.
        is_watched: bool,
        stopwatch: Option<Box<Stopwatch>>,
        request: Req,
        chain: Arc<Chain<Req, Res>>,
        watch: Option<Watch>,
    }
}

opaque_debug!(ResponseFuture<S, Req, Res, F>);

impl<S, Req: Clone, Res, F> ResponseFuture<S, Req, Res, F> {
    #[inline]
    pub(super) fn new(primary: S, request: Req, chain: Arc<Chain<Req, Res>>) -> Self {
        Self {
            attempts: Attempts::new(chain.effect.get(&request), &chain.events),
            primary: Turn::new(primary, request.clone(), Readiness::Unknown),
            walk: None,
            alarm: None,
            alarm_set_for: 0,
            is_watched: false,
            stopwatch: None,
            request,
            chain,
            watch: None,
        }
    }
}

impl<S, Req, Res, F> Future for ResponseFuture<S, Req, Res, F>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError>> + Clone,
    F: Future<Output = Result<Res, S::Error>>,
    Req: Clone,
{
    type Output = Result<Outcome<Res>, Failure>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        if this.watch.is_none() {
            *this.watch = Some(this.begin());
        }
        let _entered = this.watch.as_ref().and_then(Watch::entered);
        let result = ready!(this.poll_chain(cx));
        this.watch.iter().for_each(|watch| this.chain.report(&result, watch));
        Poll::Ready(result)
    }
}

impl<S, Req, Res, F> Projection<'_, S, Req, Res, F>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError>> + Clone,
    F: Future<Output = Result<Res, S::Error>>,
    Req: Clone,
{
    /// The work of the first poll, which is the first to see the caller's context.
    #[inline]
    fn begin(&mut self) -> Watch {
        let chain = &**self.chain;
        if let (Some(hedging), Effect::Repeatable) = (&chain.hedging, self.attempts.effect()) {
            *self.stopwatch = Some(Stopwatch::new(hedging));
        }
        match chain.skips(0, self.request) {
            None => self.plan_primary(terms(chain.backup_takes(0, self.request), self.attempts)),
            Some(reason) => {
                let call = Call { chain, request: self.request, attempts: self.attempts };
                *self.walk = Some(Walk::without_primary(reason, &call));
            }
        }
        let describe = self.chain.describe.as_ref();
        Watch::call(&self.chain.events, || describe.map(|describe| describe(self.request)))
    }

    #[inline]
    fn plan_primary(&mut self, terms: Terms) {
        self.primary.as_mut().plan(self.chain.primary.id, terms, self.chain.primary.time_limit);
    }

    #[inline]
    fn poll_chain(&mut self, cx: &mut Context<'_>) -> Poll<Result<Outcome<Res>, Failure>> {
        loop {
            let is_running = self.walk.as_ref().is_none_or(|walk| walk.primary_is_running());
            let first = if is_running {
                self.primary.as_mut().poll(self.attempts, cx)
            } else {
                Poll::Pending
            };
            let ended = match (first, self.walk.as_mut()) {
                (Poll::Ready(Ok(value)), None) if self.stopwatch.is_none() => {
                    return Poll::Ready(Ok(self.chain.answered(
                        0,
                        self.request,
                        value,
                        self.attempts,
                    )));
                }
                (Poll::Ready(result), _) => {
                    Poll::Ready(Ended { backend: 0, is_twin: false, result })
                }
                (Poll::Pending, Some(walk)) => walk.poll(self.attempts, cx),
                (Poll::Pending, None) => Poll::Pending,
            };
            if let Poll::Ready(ended) = ended {
                match self.go_on(ended) {
                    Some(result) => return Poll::Ready(result),
                    None => continue,
                }
            }
            if let Some(walk) = self.walk {
                let call =
                    Call { chain: self.chain, request: self.request, attempts: self.attempts };
                if let Poll::Ready(step) = walk.poll_holds(&call, cx) {
                    self.take(step);
                    continue;
                }
            }
            let overdue = self.attempts.take_overdue();
            *self.is_watched |= overdue.is_some();
            let overdue = overdue.filter(|it| it.wants_rival);
            if overdue.is_none() {
                ready!(self.poll_alarm(cx));
            }
            self.start_rival(overdue);
        }
    }

    /// The call's result, if this turn's end is the call's.
    #[cold]
    fn go_on(&mut self, ended: Ended<Res>) -> Option<Result<Outcome<Res>, Failure>> {
        let Ended { backend, is_twin, result } = ended;
        if let Some(stopwatch) = self.stopwatch.as_mut().filter(|_| result.is_ok() || !is_twin) {
            stopwatch.ended(backend, result.is_ok());
        }
        let mut call = Call { chain: self.chain, request: self.request, attempts: self.attempts };
        let failed = match result {
            Ok(value) => {
                if let Some(walk) = self.walk.take() {
                    walk.finish(backend, &mut call, || self.primary.as_mut().cancel());
                }
                *self.stopwatch = None;
                return Some(Ok(self.chain.answered(backend, self.request, value, self.attempts)));
            }
            Err(failed) => failed,
        };
        if backend == 0 && !is_twin {
            self.primary.as_mut().rest();
        }
        let step =
            self.walk.get_or_insert_with(Walk::new).failed(backend, is_twin, failed, &mut call);
        // A primary that was raced can fail long after its backup has started.
        if let (None, Some(at)) = (self.alarm.as_ref().as_pin_ref(), self.too_silent_at()) {
            self.alarm.set(Some(sleep_until(at)));
        }
        self.take(step)
    }

    fn take(&mut self, step: Step) -> Option<Result<Outcome<Res>, Failure>> {
        match step {
            Step::Wait => None,
            Step::RestartPrimary(terms) => {
                self.primary.as_mut().renew(self.request.clone());
                self.plan_primary(terms);
                None
            }
            Step::GiveUp(failure) => {
                *self.walk = None;
                Some(self.chain.give_up(self.request, failure, self.attempts))
            }
        }
    }

    /// Ready when a rival is due for the backend that started last.
    #[inline]
    fn poll_alarm(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let reached = self.reached();
        if std::mem::replace(self.alarm_set_for, reached as u32 + 1) != reached as u32 + 1 {
            *self.is_watched = false;
            let last_chance = self.last_chance_for_backup();
            let too_slow = self.stopwatch.as_mut().and_then(|it| it.started(reached, last_chance));
            let silent = self.too_silent_at();
            match earliest(earliest(too_slow, last_chance), silent) {
                Some(at) => self.alarm.set(Some(sleep_until(at))),
                None => self.alarm.set(None),
            }
        }
        ready!(self.alarm.as_mut().as_pin_mut().map_or(Poll::Pending, |alarm| alarm.poll(cx)));
        if self.attempts.is_exposed() { Poll::Pending } else { Poll::Ready(()) }
    }

    #[inline]
    fn reached(&self) -> usize {
        self.walk.as_ref().map_or(0, |walk| walk.reached())
    }

    #[inline]
    fn too_silent_at(&self) -> Option<Instant> {
        self.walk.as_ref()?.too_silent_at()
    }

    #[inline]
    fn has_backup(&self) -> bool {
        self.chain.backup_takes(self.reached(), self.request).contains(Kind::Timeout)
    }

    /// When the next backup has to start, or it would have no time to answer.
    #[inline]
    fn last_chance_for_backup(&self) -> Option<Instant> {
        let end = earliest(Terms::current_deadline(), Cutoff::of_any_timeout());
        let end = end.filter(|_| !self.attempts.effect().has_effect() && self.has_backup())?;
        Some(end - (end - Instant::now()) / 2)
    }

    /// The last backup is silent, and stays at work.
    #[cold]
    fn return_to_primary(&mut self) {
        let Some(walk) = self.walk.as_mut() else { return };
        walk.extend_silence();
        self.alarm.set(walk.too_silent_at().map(sleep_until));
        let call = Call { chain: self.chain, request: self.request, attempts: self.attempts };
        if walk.has_left_outage() {
            walk.start_twin(self.primary.twin(self.request.clone()), &call);
        } else if let Some(step) = walk.return_to_primary(&call) {
            self.take(step);
        }
    }

    #[cold]
    fn start_rival(&mut self, overdue: Option<Overdue>) {
        // A twin on top of a retry, or of another twin, would only multiply the attempts.
        let may_twin = match self.walk.as_ref() {
            _ if overdue.is_some_and(|it| !it.may_twin) => false,
            None => self.attempts.tally().retries == 0,
            Some(walk) => overdue.is_some() && walk.may_twin(),
        };
        if overdue.is_none() {
            self.alarm.set(None);
            let silent = self.too_silent_at();
            match silent.filter(|_| !self.has_backup()) {
                Some(at) if Instant::now() < at => return self.alarm.set(Some(sleep_until(at))),
                Some(_) => return self.return_to_primary(),
                None => {}
            }
            if (!self.has_backup() && !may_twin) || (*self.is_watched && self.stopwatch.is_none()) {
                return;
            }
            // Leaving a silent backup is no hedge, and needs no allowance.
            let hedged =
                self.stopwatch.as_ref().filter(|_| silent.is_none_or(|at| Instant::now() < at));
            if let Some(Err(again)) = hedged.map(|it| it.may_hedge(self.reached())) {
                return self.alarm.set(earliest(Some(again), silent).map(sleep_until));
            }
        }
        let call = Call { chain: self.chain, request: self.request, attempts: self.attempts };
        let walk = self.walk.get_or_insert_with(Walk::new);
        let rival = walk.start_rival(&call).or_else(|| {
            may_twin
                .then(|| walk.start_twin(self.primary.twin(self.request.clone()), &call))
                .map(|()| 0)
        });
        if let Some(rival) = rival {
            self.chain
                .events
                .emit(What::Hedged, |event| event.backend = Some(&self.chain.backend(rival).name));
        }
    }
}
