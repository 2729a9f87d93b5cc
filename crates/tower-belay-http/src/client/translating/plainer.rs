//! Asks once more, if a backend refuses something that it was sent only as the better choice: a later
//! system turn, an effort, or reasoning that may be another backend's.

use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::{Request, Response};
use tower::{Layer, Service, ServiceExt};
use tower_belay::{Failure, Kind};

use super::request::Plainly;
use super::{Translate, TranslateLayer};
use crate::conversation::Codec;
use crate::dialect::Reply;
use crate::wire::{Body, Replay};

const COMPLAINTS: &[&str] = &[
    "encrypted",
    "reasoning",
    "rs_",
    "signature",
    "redacted_thinking",
    "effort",
    "system",
    "role",
];

#[derive(Clone)]
pub(in crate::client) struct Plainer<S> {
    layer: TranslateLayer,
    inner: Translate<S>,
}

impl<S> Plainer<S> {
    pub(in crate::client) fn new(layer: TranslateLayer, inner: S) -> Self {
        Self { inner: layer.layer(inner), layer }
    }
}

impl<S> Service<Request<Replay>> for Plainer<S>
where
    S: Service<Request<Replay>, Response = Response<Body>, Error = Failure, Future: Send + 'static>,
    S: Clone + Send + 'static,
{
    type Response = Response<Body>;
    type Error = Failure;
    type Future = BoxFuture<'static, Result<Response<Body>, Failure>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<Replay>) -> Self::Future {
        let may_differ = Codec::of_turn(request.uri().path()).is_some_and(|api| {
            api != Codec::Chat || matches!(self.layer.needs(&request), Ok(Some(_)))
        });
        if !may_differ || request.body().original().is_none() {
            return self.inner.call(request);
        }
        let (Self { layer, inner }, mut again) = (self.clone(), request.clone());
        let answer = self.inner.call(request);
        Box::pin(async move {
            let failure = match answer.await {
                Err(failure) if is_about_form(&failure) => failure,
                answer => return answer,
            };
            let body = |request: &_| layer.rewrite(request).ok().flatten().map(|it| it.body);
            let refused = body(&again);
            again.extensions_mut().insert(Plainly);
            if body(&again).is_none_or(|it| Some(it) == refused) {
                return Err(failure);
            }
            inner.oneshot(again).await
        })
    }
}

fn is_about_form(failure: &Failure) -> bool {
    let said =
        failure.find_source().map(|it: &Reply| it.body().to_ascii_lowercase()).unwrap_or_default();
    matches!(failure.kind(), Kind::InvalidRequest | Kind::NotFound)
        && failure.usage().is_none()
        && COMPLAINTS.iter().any(|it| memchr::memmem::find(&said, it.as_bytes()).is_some())
}
