//! Sends each attempt to an upstream's endpoint.

use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::TryFutureExt;
use futures_util::future::{self, BoxFuture};
use http::{Request, Response};
use tower::{Service, ServiceExt};
use tower_belay::{Delivery, Failure, Kind};

use super::Endpoint;
use super::location::Prefix;
use super::slash::with_other_slash;
use crate::dialect::Reply;
use crate::inspect::AskedForUsage;
use crate::model::asks_for_stream;
use crate::wire::{Body, Replay};

type Answer = BoxFuture<'static, Result<Response<Body>, Failure>>;

#[derive(Clone)]
pub(crate) struct Addressed<S> {
    endpoint: Option<Arc<Endpoint>>,
    inner: S,
}

impl<S> Addressed<S> {
    pub(crate) fn new(endpoint: Option<Arc<Endpoint>>, inner: S) -> Self {
        Self { endpoint, inner }
    }
}

impl<S> Service<Request<Replay>> for Addressed<S>
where
    S: Service<Request<Replay>, Response = Response<Body>, Error = Failure, Future = Answer>,
    S: Clone + Send + 'static,
{
    type Response = Response<Body>;
    type Error = Failure;
    type Future = Answer;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<Replay>) -> Answer {
        let Some(credential) = self.endpoint.as_ref().and_then(|it| it.credential.clone()) else {
            return self.send(request);
        };
        let clone = self.clone();
        let mut this = std::mem::replace(self, clone);
        Box::pin(async move {
            let key = credential.get().await;
            key.value()?;
            let is_held = request.body().original().is_some();
            match this.send(request.clone()).await {
                Err(failure) if is_stale_key(&failure) => {
                    let newer = credential.after(Some(&key)).await;
                    if !is_held || newer.value().ok() == key.value().ok() {
                        return Err(failure);
                    }
                    this.ready().await?.send(request).await
                }
                answer => answer,
            }
        })
    }
}

impl<S> Addressed<S>
where
    S: Service<Request<Replay>, Response = Response<Body>, Error = Failure, Future = Answer>,
    S: Clone + Send + 'static,
{
    fn send(&mut self, request: Request<Replay>) -> Answer {
        let Some(endpoint) = &self.endpoint else { return self.inner.call(request) };
        let original = (endpoint.asks_for_usage(&request) && asks_for_stream(&request))
            .then(|| request.clone());
        let is_for_base = request.uri().path() == "/";
        let request = match endpoint.address(request) {
            Ok(request) => request,
            Err(failure) => return Box::pin(future::err(failure)),
        };
        let original = original.filter(|_| request.extensions().get::<AskedForUsage>().is_some());
        let prefix =
            request.extensions().get::<Prefix>().map(|it| (it.clone(), request.uri().clone()));
        let mut answer = match prefix.is_some() && is_for_base {
            true => Self::send_to_base(&mut self.inner, request),
            false => self.inner.call(request),
        };
        if let Some((prefix, sent_to)) = prefix {
            let endpoint = endpoint.clone();
            answer = Box::pin(answer.map_ok(move |it| prefix.relocate(it, &sent_to, &endpoint)));
        }
        let Some(original) = original else { return answer };

        let (endpoint, inner) = (endpoint.clone(), self.inner.clone());
        Box::pin(async move {
            match answer.await {
                // The caller's request was fine until we added to it.
                Err(failure) if refuses_usage(&failure) => {
                    let answer = inner.oneshot(endpoint.address_as_asked(original)?).await;
                    answer.inspect(|_| endpoint.stop_asking_for_usage())
                }
                answer => answer,
            }
        })
    }

    /// A relay's caller cannot choose the base URL's last slash, so it cannot follow that redirect.
    fn send_to_base(inner: &mut S, mut request: Request<Replay>) -> Answer {
        let (answer, inner) = (inner.call(request.clone()), inner.clone());
        Box::pin(async move {
            let answer = answer.await?;
            let is_held = request.body().original().is_some();
            let Some(moved) = with_other_slash(&request, &answer).filter(|_| is_held) else {
                return Ok(answer);
            };
            *request.uri_mut() = moved;
            inner.oneshot(request).await
        })
    }
}

/// Some providers answer an expired token with a 400 or a 403.
fn is_stale_key(failure: &Failure) -> bool {
    failure.kind() == Kind::Auth
        && failure.delivery() == Delivery::Rejected
        && !failure.is_in_doubt()
}

fn refuses_usage(failure: &Failure) -> bool {
    let body = Reply::of(failure).map_or(&[][..], |reply| reply.body());
    let names = |field: &str| memchr::memmem::find(body, field.as_bytes()).is_some();
    failure.kind() == Kind::InvalidRequest && (names("stream_options") || names("include_usage"))
}
