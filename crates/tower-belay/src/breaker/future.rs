use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower::BoxError;

use super::permit::Permit;
use crate::Failure;
use crate::context::Remark;
use crate::sending::POLLED_AFTER_END;

pin_project! {
    /// The future of [`Breaker`](super::Breaker).
    pub struct ResponseFuture<F> {
        #[pin]
        state: State<F>,
    }
}

opaque_debug!(ResponseFuture<F>);

pin_project! {
    #[project = StateProjection]
    enum State<F> {
        Admitted { #[pin] future: F, permit: Option<Permit> },
        Failed { failure: Failure },
    }

    impl<F> PinnedDrop for State<F> {
        fn drop(this: Pin<&mut Self>) {
            if matches!(*this, State::Admitted { permit: Some(_), .. }) {
                crate::timeout::order::attempt_dropped();
            }
        }
    }
}

impl<F> ResponseFuture<F> {
    pub(super) fn admitted(future: F, permit: Permit) -> Self {
        Self { state: State::Admitted { future, permit: Some(permit) } }
    }

    pub(super) fn failed(failure: Failure) -> Self {
        Self { state: State::Failed { failure } }
    }
}

impl<F, Res, E> Future for ResponseFuture<F>
where
    F: Future<Output = Result<Res, E>>,
    E: Into<BoxError>,
{
    type Output = Result<Res, Failure>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let (future, permit) = match self.project().state.project() {
            StateProjection::Admitted { future, permit } => (future, permit),
            StateProjection::Failed { failure } => return Poll::Ready(Err(failure.clone())),
        };
        let watch = &permit.as_ref().expect(POLLED_AFTER_END).watch;
        let (poll, remark) = Remark::listen(|| watch.enter(|| future.poll(cx)));
        let result = ready!(poll);
        let permit = permit.take().expect(POLLED_AFTER_END);
        Poll::Ready(match (result, remark) {
            (Err(error), _) => Err(permit.fail(Failure::from_error(error))),
            (Ok(response), Some(Remark::Unsettled(stream))) => {
                stream.join(|ending| permit.end(ending));
                Ok(response)
            }
            (Ok(response), _) => {
                permit.succeed();
                Ok(response)
            }
        })
    }
}
