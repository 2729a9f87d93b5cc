use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower::BoxError;

use super::permit::{Permit, Refused};
use crate::Failure;
use crate::context::{Listener, Party};
use crate::sending::POLLED_AFTER_END;
use crate::watch::Watch;

pin_project! {
    /// The future of [`Breaker`](super::Breaker).
    pub struct ResponseFuture<F> {
        #[pin]
        state: State<F>,
    }
}

opaque_debug!(ResponseFuture<F>);

// Reports wait for the first poll: below a `Buffer`, the caller's context is not seen before it.
pin_project! {
    #[project = StateProjection]
    enum State<F> {
        Admitted { #[pin] future: F, permit: Option<Permit>, watch: Option<Watch>, listener: Listener },
        Unready { attempt: Option<(Permit, Failure)> },
        Refused { refused: Refused },
    }
}

impl<F> ResponseFuture<F> {
    pub(super) fn admitted(future: F, permit: Permit) -> Self {
        let (permit, listener) = (Some(permit), Listener::new());
        Self { state: State::Admitted { future, permit, watch: None, listener } }
    }

    pub(super) fn unready(permit: Permit, failure: Failure) -> Self {
        Self { state: State::Unready { attempt: Some((permit, failure)) } }
    }

    pub(super) fn refused(refused: Refused) -> Self {
        Self { state: State::Refused { refused } }
    }
}

impl<F, Res, E> Future for ResponseFuture<F>
where
    F: Future<Output = Result<Res, E>>,
    E: Into<BoxError>,
{
    type Output = Result<Res, Failure>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let (future, permit, watch, listener) = match self.project().state.project() {
            StateProjection::Admitted { future, permit, watch, listener } => {
                (future, permit, watch, listener)
            }
            StateProjection::Unready { attempt } => {
                let (permit, failure) = attempt.take().expect(POLLED_AFTER_END);
                let watch = permit.watch();
                return Poll::Ready(Err(permit.fail(failure, &watch)));
            }
            StateProjection::Refused { refused } => return Poll::Ready(Err(refused.turn_away())),
        };
        let watch = watch.get_or_insert_with(|| permit.as_ref().expect(POLLED_AFTER_END).watch());
        let result = ready!(listener.listen(|| watch.enter(|| future.poll(cx))));
        let (mut permit, watch) = (permit.take().expect(POLLED_AFTER_END), std::mem::take(watch));
        Poll::Ready(match (result, listener.take_stream(&[Party::Breaker])) {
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
