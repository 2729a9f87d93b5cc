use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use pin_project_lite::pin_project;
use tower::BoxError;

use super::timer::Timer;
use crate::context::{Cutoff, Dropping, Exemptions};
use crate::{Failure, Kind};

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
        Running {
            #[pin] future: F,
            #[pin] timer: Option<Timer>,
            limit: Duration,
            waited: Duration,
            exemptions: Exemptions,
            // Exempt work has outlasted the timer, which starts again when that work ends.
            overrun: bool,
        },
        Expired { failure: Failure },
    }
}

impl<F> ResponseFuture<F> {
    pub(super) fn running(future: F, limit: Duration, waited: Duration) -> Self {
        let (exemptions, overrun) = (Exemptions::new(), false);
        Self { state: State::Running { future, timer: None, limit, waited, exemptions, overrun } }
    }

    pub(super) fn expired(failure: Failure) -> Self {
        Self { state: State::Expired { failure } }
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
        let (mut future, mut timer, limit, waited, exemptions, overrun) =
            match state.as_mut().project() {
                StateProjection::Expired { failure } => return Poll::Ready(Err(failure.clone())),
                StateProjection::Running { future, timer, limit, waited, exemptions, overrun } => {
                    (future, timer, *limit, *waited, exemptions, overrun)
                }
            };
        let cutoff = match &*timer {
            Some(timer) => Cutoff::At(timer.end()),
            None => Cutoff::In(limit.saturating_sub(waited)),
        };
        let mut poll = cutoff.enter(|| exemptions.listen(|| future.as_mut().poll(cx)));
        let mut failure = loop {
            if poll.is_ready() {
                return poll.map_err(Failure::from_error);
            }
            if timer.is_none() || (std::mem::take(overrun) && !exemptions.any()) {
                timer.set(Some(Timer::start(limit, waited)));
            }
            // An inner future that uses up tokio's budget on every poll must still time out.
            let expiry = |timer| std::pin::pin!(tokio::task::unconstrained(timer)).poll(cx);
            let failure = ready!(timer.as_mut().as_pin_mut().map_or(Poll::Pending, expiry));
            if !exemptions.any() {
                break failure;
            }
            *overrun = true;
            match exemptions.look_for_other_work(cx, |cx| future.as_mut().poll(cx)) {
                (Poll::Pending, true) => break failure,
                (Poll::Pending, false) if exemptions.any() => return Poll::Pending,
                (again, _) => poll = again,
            }
        };
        if waited > limit / 2 {
            // Most of its time went in our own queue.
            failure = failure.only_this_request();
        }

        timer.set(None);
        let dropped =
            Dropping::PLAIN.during(|| state.set(State::Expired { failure: failure.clone() }));
        let is_outside_breaker = dropped.had_breaker && !dropped.had_timeout;
        let advice = "the breaker never hears of this: put `TimeoutLayer` inside `BreakerLayer`, or use `Stack`";
        let misordered = (is_outside_breaker && failure.kind() == Kind::Timeout).then_some(advice);
        Poll::Ready(Err(failure.edit(|facts| facts.misordered = misordered)))
    }
}
