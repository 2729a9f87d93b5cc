//! One request to an inner service, from waiting for readiness to the result.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower::{BoxError, Service};

use crate::Failure;

pin_project! {
    #[project = SendingProjection]
    pub(crate) enum Sending<Req, F> {
        Unsent { request: Option<Req>, service_is_ready: bool },
        Sent { #[pin] future: F },
    }
}

impl<Req, F> Sending<Req, F> {
    pub(crate) fn when_ready(request: Req) -> Self {
        Self::Unsent { request: Some(request), service_is_ready: false }
    }

    /// For a service that has been polled ready. The call still waits for the first poll, because
    /// below a `Buffer` that is the first place where the caller's context can be seen.
    pub(crate) fn to_ready(request: Req) -> Self {
        Self::Unsent { request: Some(request), service_is_ready: true }
    }

    /// `service` must be the same instance each time: it is the one that gets polled ready.
    #[inline]
    pub(crate) fn poll<S>(
        mut self: Pin<&mut Self>,
        service: &mut S,
        cx: &mut Context<'_>,
    ) -> Poll<Result<S::Response, Failure>>
    where
        S: Service<Req, Future = F, Error: Into<BoxError>>,
        F: Future<Output = Result<S::Response, S::Error>>,
    {
        loop {
            match self.as_mut().project() {
                SendingProjection::Sent { future } => {
                    return future.poll(cx).map_err(Failure::from_error);
                }
                SendingProjection::Unsent { request, service_is_ready } => {
                    if !*service_is_ready {
                        ready!(service.poll_ready(cx)).map_err(Failure::unready)?;
                    }
                    let future = service.call(request.take().expect(POLLED_AFTER_END));
                    self.set(Self::Sent { future });
                }
            }
        }
    }
}

pub(crate) const POLLED_AFTER_END: &str = "future polled after it completed";

/// Takes the instance that was polled ready, and leaves a clone in its place.
#[inline]
pub(crate) fn take_ready<S: Clone>(service: &mut S) -> S {
    let clone = service.clone();
    std::mem::replace(service, clone)
}

/// Keeps an error from `poll_ready` for the next call, where it can be retried or counted.
#[inline]
pub(crate) fn poll_ready_into<S, Req>(
    service: &mut S,
    failure: &mut Option<Failure>,
    cx: &mut Context<'_>,
) -> Poll<Result<(), Failure>>
where
    S: Service<Req, Error: Into<BoxError>>,
{
    if failure.is_none() {
        *failure = ready!(service.poll_ready(cx)).err().map(Failure::unready);
    }
    Poll::Ready(Ok(()))
}

pin_project! {
    /// A call to a ready service, put off until the first poll.
    #[project = DeferredProjection]
    pub(crate) enum Deferred<S, Req, F> {
        Held { call: Option<(S, Req)> },
        Started { #[pin] future: F },
    }
}

impl<S, Req, F> Deferred<S, Req, F> {
    pub(crate) fn new(service: S, request: Req) -> Self {
        Self::Held { call: Some((service, request)) }
    }

    /// The inner future. The first time, the call is made only if `admit` agrees.
    #[inline]
    pub(crate) fn start(
        mut self: Pin<&mut Self>,
        admit: impl FnOnce(&Req) -> Poll<Result<(), Failure>>,
    ) -> Poll<Result<Pin<&mut F>, Failure>>
    where
        S: Service<Req, Future = F>,
    {
        if let DeferredProjection::Held { call } = self.as_mut().project() {
            let admitted = ready!(admit(&call.as_ref().expect(POLLED_AFTER_END).1));
            let (mut service, request) = call.take().expect(POLLED_AFTER_END);
            admitted?;
            self.set(Self::Started { future: service.call(request) });
        }
        match self.project() {
            DeferredProjection::Started { future } => Poll::Ready(Ok(future)),
            DeferredProjection::Held { .. } => unreachable!("the call was started just above"),
        }
    }
}
