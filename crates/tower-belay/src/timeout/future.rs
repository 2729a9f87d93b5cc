use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use pin_project_lite::pin_project;
use tokio::time::Instant;
use tower::BoxError;

use super::TimeoutLayer;
use super::timer::Timer;
use crate::call::{Clock, Cutoff, Dropping};
use crate::failure::{Failure, Kind};
use crate::util::poll_timer;

/// A timeout that was paused with no time left looks again this often.
const SHORTEST_RECHECK: Duration = Duration::from_millis(100);

pin_project! {
    /// The future of [`Timeout`](super::Timeout).
    pub struct ResponseFuture<F> {
        #[pin]
        state: State<F>,
    }
}

opaque_debug!(ResponseFuture<F>);

pin_project! {
    #[project = StateProjection]
    enum State<F> {
        Running { #[pin] running: Running<F> },
        Expired { failure: Failure },
    }
}

pin_project! {
    #[project = RunningProjection]
    struct Running<F> {
        #[pin]
        future: F,
        #[pin]
        timer: Option<Timer>,
        // What is left of the limit after the wait for readiness.
        limit: Duration,
        waited_millis: u32,
        pauses: bool,
        // Exempt work has outlasted the timer, which starts again when that work ends.
        overrun: bool,
        clock: Clock,
    }
}

impl<F> ResponseFuture<F> {
    #[inline]
    pub(super) fn running(future: F, layer: &TimeoutLayer, waited: Option<Duration>) -> Self {
        let waited = waited.filter(|_| layer.limit != Duration::MAX);
        let running = Running {
            future,
            timer: None,
            limit: waited.map_or(layer.limit, |waited| layer.limit.saturating_sub(waited)),
            waited_millis: waited.map_or(0, crate::util::to_millis),
            pauses: layer.pauses,
            overrun: false,
            clock: Clock::new(),
        };
        Self { state: State::Running { running } }
    }

    pub(super) fn expired(failure: Failure) -> Self {
        Self { state: State::Expired { failure } }
    }
}

impl<F: Future> RunningProjection<'_, F> {
    /// The inner future's output, or the failure of its time running out.
    #[inline]
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<F::Output, Failure>> {
        if let Poll::Ready(output) = self.poll_inner(cx) {
            return Poll::Ready(Ok(output));
        }
        if self.timer.is_none() {
            self.timer.set(Some(Timer::start(*self.limit)));
        }
        loop {
            let mut timer = self.timer.as_mut().as_pin_mut().expect("it has been started");
            ready!(poll_timer(timer.as_mut(), cx));
            match self.extend(cx) {
                Ok(true) => {}
                Ok(false) => return Poll::Ready(Err(self.failure())),
                Err(output) => return Poll::Ready(Ok(output)),
            }
        }
    }

    #[inline]
    fn poll_inner(&mut self, cx: &mut Context<'_>) -> Poll<F::Output> {
        let end = self
            .timer
            .as_ref()
            .get_ref()
            .as_ref()
            .map_or(Cutoff::In(*self.limit), |it| Cutoff::At(it.end()));
        let mut poll = || self.future.as_mut().poll(cx);
        match (*self.limit, *self.pauses) {
            // What keeps its own time inside is then the business of a timeout further out.
            (Duration::MAX, _) => poll(),
            (_, true) => self.clock.lend(end, poll),
            (_, false) => end.enter(|| self.clock.lend(Cutoff::Never, poll)),
        }
    }

    /// Gives the timer more time if work inside keeps its own, and says whether it did. To find out,
    /// it may have to poll the inner future, which may then finish.
    #[cold]
    fn extend(&mut self, cx: &Context<'_>) -> Result<bool, F::Output> {
        let (now, mut timer) =
            (Instant::now(), self.timer.as_mut().as_pin_mut().expect("it has fired"));
        let (paused, is_paused) = self.clock.take_pause(now);
        let least = if is_paused { SHORTEST_RECHECK } else { Duration::ZERO };
        let more = paused.saturating_sub(now - timer.end()).max(least);
        if !more.is_zero() {
            return Ok(timer.as_mut().extend(now, more));
        }
        if self.clock.has_exempt_work() {
            *self.overrun = true;
            let soft_end = if *self.pauses { Cutoff::In(*self.limit) } else { Cutoff::Never };
            match self.clock.look_for_other_work(soft_end, cx, |cx| self.future.as_mut().poll(cx)) {
                (Poll::Ready(output), _) => return Err(output),
                (Poll::Pending, has_other_work) => {
                    return Ok(!has_other_work && timer.extend(now, *self.limit));
                }
            }
        }
        let ended = self.clock.exempt_work_ended().filter(|_| std::mem::take(self.overrun));
        let more = ended.map_or(Duration::ZERO, |ended| self.limit.saturating_sub(now - ended));
        Ok(!more.is_zero() && timer.extend(now, more))
    }

    #[cold]
    fn failure(&self) -> Failure {
        let timer = self.timer.as_ref().get_ref().as_ref().expect("it has fired");
        let waited = Duration::from_millis((*self.waited_millis).into());
        let failure = timer.failure(*self.limit, waited);
        // Most of its time may have gone in our own queue.
        if waited > *self.limit { failure.only_this_request() } else { failure }
    }
}

impl<F, Res, E> Future for ResponseFuture<F>
where
    F: Future<Output = Result<Res, E>>,
    E: Into<BoxError>,
{
    type Output = Result<Res, Failure>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.project().state;
        let mut running = match state.as_mut().project() {
            StateProjection::Expired { failure } => return Poll::Ready(Err(failure.clone())),
            StateProjection::Running { running } => running.project(),
        };
        let failure = match ready!(running.poll(cx)) {
            Ok(result) => {
                running.timer.set(None);
                return Poll::Ready(result.map_err(Failure::from_error));
            }
            Err(failure) => failure,
        };
        running.timer.set(None);
        let why =
            if failure.kind() == Kind::Timeout { Dropping::TIMED_OUT } else { Dropping::default() };
        let dropped = why.during(|| state.set(State::Expired { failure: failure.clone() }));
        Poll::Ready(Err(dropped.explain(failure)))
    }
}
