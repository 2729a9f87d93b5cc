use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower::{BoxError, Service};

use super::Config;
use super::permit::{Permit, Waiting};
use crate::Failure;
use crate::context::{Ending, Listener, Party};
use crate::sending::Sending;

pin_project! {
    /// The future of [`Admission`](super::Admission).
    pub struct ResponseFuture<S, Req, Res, F> {
        #[pin]
        state: State<S, Req, Res, F>,
    }
}

opaque_debug!(ResponseFuture<S, Req, Res, F>);

pin_project! {
    #[project = StateProjection]
    enum State<S, Req, Res, F> {
        Passing { #[pin] future: F },
        // Boxed, so that a stack with no limits does not carry its size.
        Limited { call: Pin<Box<Limited<S, Req, Res, F>>> },
    }
}

pin_project! {
    struct Limited<S, Req, Res, F> {
        // Before the permit, so that an attempt has stopped when its place goes to the next.
        #[pin]
        sending: Sending<Req, F>,
        service: S,
        waiting: Option<Waiting>,
        permit: Option<Permit>,
        has_arrived: bool,
        listener: Listener,
        config: Arc<Config<Req, Res>>,
    }
}

impl<S, Req, Res, F> ResponseFuture<S, Req, Res, F> {
    #[inline]
    pub(super) fn passing(future: F) -> Self {
        Self { state: State::Passing { future } }
    }

    pub(super) fn limited(service: S, request: Req, config: Arc<Config<Req, Res>>) -> Self {
        let (sending, listener) = (Sending::when_ready(request), Listener::new());
        let call = Limited {
            sending,
            service,
            waiting: None,
            permit: None,
            has_arrived: false,
            listener,
            config,
        };
        Self { state: State::Limited { call: Box::pin(call) } }
    }
}

impl<S, Req, Res, F> Future for ResponseFuture<S, Req, Res, F>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError>>,
    F: Future<Output = Result<Res, S::Error>>,
{
    type Output = Result<Res, Failure>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project().state.project() {
            StateProjection::Passing { future } => future.poll(cx).map_err(Failure::from_error),
            StateProjection::Limited { call } => call.as_mut().poll(cx),
        }
    }
}

impl<S, Req, Res, F> Future for Limited<S, Req, Res, F>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError>>,
    F: Future<Output = Result<Res, S::Error>>,
{
    type Output = Result<Res, Failure>;

    #[inline(never)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let Config { handle, meter, learn, run_of, breaker, events } = &**this.config;
        if !std::mem::replace(this.has_arrived, true)
            && !breaker.as_ref().is_some_and(|breaker| breaker.would_refuse())
            && let Sending::Unsent { request: Some(request), .. } = &*this.sending
        {
            let estimate = meter.estimate.as_ref().map(|estimate| estimate(request));
            let run = run_of.as_ref().and_then(|run_of| run_of(request));
            match handle.arrive(run, estimate, events)? {
                Ok(permit) => *this.permit = Some(permit),
                Err(waiting) => *this.waiting = Some(waiting),
            }
        }
        if let Some(waiting) = this.waiting {
            *this.permit = Some(ready!(waiting.poll(cx))?);
            *this.waiting = None;
        }

        let Some(permit) = this.permit else { return this.sending.poll(this.service, cx) };
        let result = ready!(this.listener.listen(|| this.sending.poll(this.service, cx)));
        if let (Ok(response), Some(learn)) = (&result, learn) {
            permit.learn(&learn(response));
        }
        let permit = this.permit.take().expect("it was there just above");
        match (&result, this.listener.take_stream(&[])) {
            (Ok(_), Some(stream)) => stream.join(Party::Admission, |ending| permit.end(ending)),
            (Ok(response), None) => {
                permit
                    .end(Ending::Succeeded(meter.usage.as_ref().and_then(|usage| usage(response))));
            }
            (Err(failure), _) => permit.end(Ending::Failed(failure)),
        }
        Poll::Ready(result)
    }
}
