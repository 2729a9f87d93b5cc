use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tokio::time::{Sleep, sleep_until};
use tower::{BoxError, Service};

use crate::call::{Deferred, Listener, POLLED_AFTER_END, Party, Readiness, Roles, Watch};
use crate::failure::Failure;
use crate::health::{BreakerHandle, Permit};

pin_project! {
    /// The future of [`Breaker`](super::Breaker).
    pub struct ResponseFuture<S, Req, F> {
        #[pin]
        call: Deferred<S, Req, F>,
        stage: Stage,
        // When to ask whether the attempt is overdue.
        #[pin]
        alarm: Option<Sleep>,
    }
}

opaque_debug!(ResponseFuture<S, Req, F>);

// The decision waits for the first poll: below a `Buffer`, the caller's context is not seen before it.
enum Stage {
    Arriving(BreakerHandle, Readiness),
    Admitted(Permit, Watch, Listener),
    Ended,
}

impl<S, Req, F> ResponseFuture<S, Req, F> {
    #[inline]
    pub(super) fn new(
        service: S,
        request: Req,
        breaker: BreakerHandle,
        readiness: Readiness,
    ) -> Self {
        Self {
            call: Deferred::new(service, request),
            stage: Stage::Arriving(breaker, readiness),
            alarm: None,
        }
    }

    #[inline]
    pub(super) fn admitted(permit: Permit, call: impl FnOnce() -> F) -> Self {
        let watch = permit.watch();
        Self {
            stage: Stage::Admitted(permit, watch, Listener::new()),
            call: Deferred::Started { future: call() },
            alarm: None,
        }
    }
}

impl Stage {
    #[inline]
    fn admit<S, Req>(&mut self, service: &mut S, cx: &mut Context<'_>) -> Poll<Result<(), Failure>>
    where
        S: Service<Req, Error: Into<BoxError>>,
    {
        let Self::Arriving(breaker, readiness) = self else { panic!("{POLLED_AFTER_END}") };
        breaker.check()?;
        let readiness = ready!(readiness.wait(service, Roles::ALL, cx));
        let Self::Arriving(breaker, _) = std::mem::replace(self, Self::Ended) else {
            unreachable!()
        };
        let permit = breaker.admit()?;
        let watch = permit.watch();
        if let Err(failure) = readiness {
            return Poll::Ready(Err(permit.fail(failure, &watch)));
        }
        *self = Self::Admitted(permit, watch, Listener::new());
        Poll::Ready(Ok(()))
    }
}

impl<S, Req, F> Future for ResponseFuture<S, Req, F>
where
    S: Service<Req, Future = F, Error: Into<BoxError>>,
    F: Future<Output = Result<S::Response, S::Error>>,
{
    type Output = Result<S::Response, Failure>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let future = ready!(this.call.start(|service, _| this.stage.admit(service, cx)))?;
        let Stage::Admitted(permit, watch, listener) = this.stage else {
            panic!("{POLLED_AFTER_END}")
        };
        let Poll::Ready(result) =
            permit.listen(|| listener.listen(|| watch.enter(|| future.poll(cx))))
        else {
            while permit.may_race()
                && this.alarm.as_mut().as_pin_mut().is_none_or(|it| it.poll(cx).is_ready())
            {
                this.alarm.set(Some(sleep_until(permit.look())));
            }
            return Poll::Pending;
        };
        let stream = listener.take_stream(&[Party::Breaker]);
        let Stage::Admitted(mut permit, watch, _) = std::mem::replace(this.stage, Stage::Ended)
        else {
            unreachable!()
        };
        Poll::Ready(match (result, stream) {
            (Err(error), _) => Err(permit.fail(Failure::from_error(error), &watch)),
            (Ok(response), Some(stream)) => {
                permit.start_streaming();
                stream.join(Party::Breaker, move |ending| permit.end(ending, &watch));
                Ok(response)
            }
            (Ok(response), None) => {
                permit.succeed(&watch);
                Ok(response)
            }
        })
    }
}
