use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use pin_project_lite::pin_project;
use tower::BoxError;

use super::timer::Timer;
use super::{exempt, order};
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
        },
        Expired { failure: Failure },
    }
}

impl<F> ResponseFuture<F> {
    pub(super) fn running(future: F, limit: Duration, waited: Duration) -> Self {
        Self { state: State::Running { future, timer: None, limit, waited } }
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
        let (future, mut timer, limit, waited) = match state.as_mut().project() {
            StateProjection::Expired { failure } => return Poll::Ready(Err(failure.clone())),
            StateProjection::Running { future, timer, limit, waited } => {
                (future, timer, limit, waited)
            }
        };
        let (poll, is_exempt) = exempt::notice(|| future.poll(cx));
        if poll.is_ready() || is_exempt {
            return poll.map_err(Failure::from_error);
        }
        if timer.is_none() {
            timer.set(Some(Timer::start(*limit, *waited)));
        }
        // An inner future that uses up tokio's budget on every poll must still time out.
        let expiry = |timer| std::pin::pin!(tokio::task::unconstrained(timer)).poll(cx);
        let failure = ready!(timer.as_mut().as_pin_mut().map_or(Poll::Pending, expiry));

        timer.set(None);
        let robbed =
            order::robs_a_breaker(|| state.set(State::Expired { failure: failure.clone() }));
        let advice = "the breaker never hears of this: put `TimeoutLayer` inside `BreakerLayer`, or use `Stack`";
        let misordered = (robbed && failure.kind() == Kind::Timeout).then_some(advice);
        Poll::Ready(Err(failure.edit(|facts| facts.misordered = misordered)))
    }
}
