//! One request to an inner service, from waiting for readiness to the result.

use std::any::type_name;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower::{BoxError, Service};

use super::context::ambient;
use super::order::Roles;
use crate::failure::Failure;

pub(crate) const POLLED_AFTER_END: &str = "future polled after it completed";

/// What one instance of a service has said to `poll_ready`.
#[derive(Default)]
pub(crate) enum Readiness {
    #[default]
    Unknown,
    Ready,
    /// Kept for the next call, where it can be retried or counted.
    Failed(Failure),
}

impl Readiness {
    /// Asks `service`, unless it has failed.
    #[inline]
    pub(crate) fn refresh<S, Req>(&mut self, service: &mut S, cx: &mut Context<'_>) -> Poll<()>
    where
        S: Service<Req, Error: Into<BoxError>>,
    {
        if !matches!(self, Self::Failed(_)) {
            *self = match ready!(service.poll_ready(cx)) {
                Ok(()) => Self::Ready,
                Err(error) => Self::Failed(Failure::unready(error)),
            };
        }
        Poll::Ready(())
    }

    /// For a future, which cannot see what is stacked around its layer, and so assumes `outside`.
    #[inline]
    pub(crate) fn wait<S, Req>(
        &mut self,
        service: &mut S,
        outside: Roles,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Failure>>
    where
        S: Service<Req, Error: Into<BoxError>>,
    {
        if matches!(self, Self::Unknown) {
            ready!(outside.assume(|| self.refresh(service, cx)));
        }
        Poll::Ready(match self {
            Self::Failed(failure) => Err(failure.clone()),
            _ => Ok(()),
        })
    }
}

pin_project! {
    /// The call waits for the first poll, because below a `Buffer` that is the first place where the
    /// caller's context can be seen.
    #[project = SendingProjection]
    pub(super) enum Sending<Req, F> {
        Unsent { request: Option<Req>, readiness: Readiness },
        Sent { #[pin] future: F },
    }
}

impl<Req, F> Sending<Req, F> {
    pub(super) const OVER: Self = Self::Unsent { request: None, readiness: Readiness::Unknown };

    #[inline]
    pub(super) fn new(request: Req, readiness: Readiness) -> Self {
        Self::Unsent { request: Some(request), readiness }
    }

    pub(super) fn is_sent(&self) -> bool {
        matches!(self, Self::Sent { .. })
    }

    /// `service` must be the same instance each time: it is the one that gets polled ready.
    #[inline]
    pub(super) fn poll<S>(
        mut self: Pin<&mut Self>,
        service: &mut S,
        outside: Roles,
        has_effect: bool,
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
                SendingProjection::Unsent { request, readiness } => {
                    ready!(readiness.wait(service, outside, cx))?;
                    let request = request.take().expect(POLLED_AFTER_END);
                    let _handing_over = HandingOver::begin(has_effect);
                    self.set(Self::Sent { future: service.call(request) });
                }
            }
        }
    }
}

/// For `Service::call`: whether an attempt is handing over its own request, which has an effect. If
/// not, a handler may have had that effect before it made this call.
#[inline]
pub(crate) fn has_it_first_hand() -> bool {
    ambient::get(|it| &it.is_calling)
}

/// Makes that true while it lives. It is no closure, which would copy the future that the call returns.
struct HandingOver;

impl HandingOver {
    #[inline]
    fn begin(is_first_hand: bool) -> Option<Self> {
        is_first_hand.then(|| {
            ambient::set(|it| &it.is_calling, true);
            Self
        })
    }
}

impl Drop for HandingOver {
    #[inline]
    fn drop(&mut self) {
        ambient::set(|it| &it.is_calling, false);
    }
}

/// Takes the instance that was polled ready, and leaves a clone in its place.
#[inline]
pub(crate) fn take_ready<S: Clone>(service: &mut S) -> S {
    let clone = service.clone();
    std::mem::replace(service, clone)
}

/// For the `poll_ready` of a service whose `call` starts nothing, and only makes a future.
#[inline]
pub(crate) fn declare_lazy<S>() {
    ambient::set(|it| &it.lazy, type_name::<S>());
}

/// Whether `S` has said so. A layer directly outside it can then defer a call without cloning the
/// stack below, which takes a reference count for each layer. A wrong "no" costs only that clone.
#[inline]
pub(crate) fn is_lazy<S>() -> bool {
    std::ptr::eq(ambient::get(|it| &it.lazy), type_name::<S>())
}

pin_project! {
    /// Like [`Sending`], for a layer that has no use for the service after the call.
    #[project = DeferredProjection]
    pub(crate) enum Deferred<S, Req, F> {
        Held { call: Option<(S, Req)>, is_first_hand: bool },
        Started { #[pin] future: F },
    }
}

impl<S, Req, F> Deferred<S, Req, F> {
    #[inline]
    pub(crate) fn new(service: S, request: Req) -> Self {
        Self::Held { call: Some((service, request)), is_first_hand: has_it_first_hand() }
    }

    pub(crate) fn cancel(mut self: Pin<&mut Self>) {
        self.set(Self::Held { call: None, is_first_hand: false });
    }

    /// The inner future. The first time, the call is made only if `admit` agrees.
    #[inline]
    pub(crate) fn start(
        mut self: Pin<&mut Self>,
        admit: impl FnOnce(&mut S, &mut Req) -> Poll<Result<(), Failure>>,
    ) -> Poll<Result<Pin<&mut F>, Failure>>
    where
        S: Service<Req, Future = F>,
    {
        if let DeferredProjection::Held { call, is_first_hand } = self.as_mut().project() {
            let (service, request) = call.as_mut().expect(POLLED_AFTER_END);
            let admitted = ready!(admit(service, request));
            let (mut service, request) = call.take().expect(POLLED_AFTER_END);
            admitted?;
            let _handing_over = HandingOver::begin(*is_first_hand);
            self.set(Self::Started { future: service.call(request) });
        }
        match self.project() {
            DeferredProjection::Started { future } => Poll::Ready(Ok(future)),
            DeferredProjection::Held { .. } => unreachable!("the call was started just above"),
        }
    }
}
