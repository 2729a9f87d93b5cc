//! One attempt over HTTP: send the request, and read the response until it commits.

mod ceilings;
mod denials;
mod events;
mod feed;
mod layer;
#[cfg(feature = "tonic")]
mod messages;
mod patience;
mod reader;
mod response;

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryFutureExt;
use futures_util::future::{BoxFuture, Either, select};
use http::{Method, Request, Response};
use tokio::time::{Instant, timeout};
use tower::{BoxError, Service, ServiceExt};
use tower_belay::timeout::OwnTime;
use tower_belay::{Attempt, Delivery, Effect, Failure, Kind, Kinds, Run, Stop, TimeoutLayer};

#[cfg(feature = "translate")]
pub(crate) use self::ceilings::Ceiling;
pub(crate) use self::events::AskedForUsage;
#[cfg(feature = "translate")]
pub(crate) use self::events::CUT_BY_BUDGET;
pub(crate) use self::layer::AlsoRejected;
pub use self::layer::{Hold, InspectLayer};
use crate::dialect::Sent;
use crate::dialect::error::forbid_resending;
use crate::model::{self, Asked, ModelRequest, asks_for_stream, path};
use crate::wire::secrets::Secrets;
use crate::wire::{Body, BufferLimit, Replay, Sends, errors, media};

/// The service of an [`InspectLayer`].
#[derive(Clone, Debug)]
pub struct Inspect<S> {
    inner: S,
    settings: Arc<InspectLayer>,
}

impl<S, B> Service<Request<Replay>> for Inspect<S>
where
    S: Service<Request<Replay>, Response = Response<B>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + 'static,
    B: http_body::Body<Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Body>;
    type Error = Failure;
    type Future = BoxFuture<'static, Result<Response<Body>, Failure>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        let unsent = |error| errors::failure(error).with_delivery(Delivery::NotSent);
        self.settings.order.poll_ready(|| self.inner.poll_ready(cx)).map_err(unsent)
    }

    fn call(&mut self, request: Request<Replay>) -> Self::Future {
        let clone = self.inner.clone();
        let (mut ready, settings) =
            (std::mem::replace(&mut self.inner, clone), self.settings.clone());
        let Some(mut limiting) = settings.ceilings.limiting(&request) else {
            return Box::pin(attempt(
                settings,
                (request, None),
                transport(move |it| ready.call(it)),
            ));
        };
        let spare = self.inner.clone();
        Box::pin(async move {
            let mut send = transport(move |it| ready.call(it));
            loop {
                match attempt(settings.clone(), limiting.apply(&settings.dialect), send).await {
                    // The caller's request was fine until we added to it.
                    Err(failure) if limiting.learn(&failure) => {}
                    result => return result.inspect(|_| settings.ceilings.remember(limiting)),
                }
                let spare = spare.clone();
                send = transport(move |it| spare.oneshot(it));
            }
        })
    }
}

fn transport<F, B, E>(send: impl FnOnce(Request<Replay>) -> F + Send + 'static) -> Transport
where
    F: Future<Output = Result<Response<B>, E>> + Send + 'static,
    B: http_body::Body<Error: Into<BoxError>> + Send + 'static,
    E: Into<BoxError> + 'static,
{
    Box::new(move |request| {
        Box::pin(send(request).map_ok(|response| response.map(Body::new)).map_err(errors::failure))
    })
}

type Transport =
    Box<dyn FnOnce(Request<Replay>) -> BoxFuture<'static, Result<Response<Body>, Failure>> + Send>;

/// What reading a response needs to know of its request.
struct Exchange {
    settings: Arc<InspectLayer>,
    asked: Asked,
    /// `None` if the request is itself a stream, or too large to hold.
    held_request: Option<Bytes>,
    buffer_limit: Option<BufferLimit>,
    rejected: Kinds,
    started: Instant,
    expects_body: bool,
    hides_usage: bool,
    /// It looks up or counts, so that whatever usage or error its answer holds is another call's.
    is_free: bool,
    is_optional: bool,
    names_stored_id: bool,
    has_hosted_tools: bool,
    starts_background: bool,
    /// It asks about the stored response with this id.
    follows: Option<String>,
    #[cfg_attr(not(feature = "tonic"), expect(dead_code))]
    is_grpc: bool,
}

impl Exchange {
    fn new(
        settings: Arc<InspectLayer>,
        request: &Request<Replay>,
        output_limit: Option<u64>,
    ) -> Self {
        let (body, is_model) = (request.body(), settings.dialect.is_model());
        let prompt = body.original().filter(|_| is_model).cloned();
        let read = is_model.then(|| ModelRequest::of(body)).flatten();
        let starts_background =
            read.is_some_and(|it| it.background && request.uri().path().ends_with("/responses"));
        let is_free = is_model && path::is_free(request.uri().path());
        let followed = path::stored_id(request.uri().path()).filter(|_| is_free);
        let effect = || match &settings.effect {
            Some(declared) => declared.get(request),
            None => model::effect(&settings.dialect, request),
        };
        let asked = Asked {
            has_effect: read.is_some_and(ModelRequest::may_act) && effect() != Effect::Repeatable,
            sent: Sent { secrets: Secrets::of(request), prompt },
            issued: settings.issued.clone(),
            owner: request.extensions().get().cloned(),
            stores: is_model && path::manages_state(request.uri().path()),
            continues: read
                .iter()
                .flat_map(|it| it.references().continued())
                .take(2)
                .map(Into::into)
                .collect(),
            is_in_thread: read.is_some_and(|it| it.is_in_thread),
            is_background: starts_background
                || followed.is_some_and(|it| settings.background.awaits(it)),
            output_limit,
        };
        let AlsoRejected(also_rejected) = request.extensions().get().copied().unwrap_or_default();
        Self {
            starts_background,
            follows: followed.map(Into::into),
            rejected: [settings.rejected, also_rejected].into(),
            settings,
            asked,
            held_request: body.original().cloned(),
            buffer_limit: request.extensions().get().cloned(),
            started: Instant::now(),
            is_free,
            is_optional: is_model && path::is_optional(request.uri().path()),
            names_stored_id: read.is_some_and(|it| it.references().all().next().is_some()),
            has_hosted_tools: read.is_some_and(|it| it.has_hosted_tools),
            expects_body: request.method() != Method::HEAD,
            hides_usage: request.extensions().get().is_some_and(|it: &AskedForUsage| it.is_hidden),
            is_grpc: media::is_grpc(request.headers()),
        }
    }
}

async fn attempt(
    settings: Arc<InspectLayer>,
    (mut request, output_limit): (Request<Replay>, Option<u64>),
    send: Transport,
) -> Result<Response<Body>, Failure> {
    let once = request.body().original().is_none().then(|| request.body().clone());
    if once.as_ref().is_some_and(Replay::is_spent) {
        // An earlier attempt took the body, and was cut off before it could say so.
        let failure = Failure::new(Kind::InvalidRequest).with_message("the body was sent already");
        return Err(failure.with_delivery(Delivery::NotSent).with_stop(Stop::NotReplayable));
    }
    let is_grpc = media::is_grpc(request.headers());
    let streams = (settings.dialect.is_model() || settings.first_token_timeout != Duration::MAX)
        && !settings.own_handlers
        && if is_grpc { once.is_none() } else { asks_for_stream(&request) };
    if streams && !is_grpc {
        Attempt::current().expect_stream();
    }
    announce(&mut request, &settings);

    let sends: Sends = request.extensions().get().cloned().unwrap_or_default();
    sends.count_one();
    let exchange = Exchange::new(settings, &request, output_limit);
    let result = async {
        let head = send(request);
        let response = match () {
            () if exchange.settings.own_handlers => {
                exchange.until_handled(head, once.as_ref()).await
            }
            () if streams => exchange.until_first_token(head).await,
            () => head.await,
        };
        let mut response = response?;
        if exchange.settings.own_handlers && Attempt::current().has_had_effect() {
            forbid_resending(&mut response);
        }
        // Whatever the last hop says, the first one has had the request.
        let was_redirected = response.extensions().get::<errors::Redirected>().is_some();
        exchange.read(response, &sends).await.map_err(|failure| match was_redirected {
            true => failure.with_delivery(Delivery::PossiblyExecuted),
            false => failure,
        })
    };
    result.await.map_err(|failure| {
        let sent_body =
            once.is_some_and(|body| body.is_spent() || failure.delivery() != Delivery::NotSent);
        let failure = blame_deadline(failure);
        if sent_body && !failure.is_in_doubt() {
            failure.with_stop(Stop::NotReplayable)
        } else {
            failure
        }
    })
}

/// Tells the server what the layers above know about this attempt.
fn announce(request: &mut Request<Replay>, settings: &InspectLayer) {
    let attempt = Attempt::current();
    if let Some(key) = attempt.idempotency_key().and_then(|key| key.try_into().ok()) {
        request.headers_mut().entry("idempotency-key").or_insert(key);
    }
    if media::is_grpc(request.headers()) && !settings.own_handlers {
        #[cfg(feature = "tonic")]
        crate::wire::grpc_timeout::announce(request.headers_mut(), &attempt);
    }
}

/// A server that was told our deadline times out when we do. That is not its fault.
fn blame_deadline(failure: Failure) -> Failure {
    let deadline = Run::current().and_then(|run| run.deadline());
    match failure.kind() == Kind::Timeout && deadline.is_some_and(|it| it <= Instant::now()) {
        true => Failure::new(Kind::DeadlineExceeded).with_delivery(failure.delivery()),
        false => failure,
    }
}

impl Exchange {
    /// A handler's time starts once it has its request, so an upload may take as long as it needs.
    async fn until_handled<T>(
        &self,
        handler: impl Future<Output = Result<T, Failure>>,
        unheld: Option<&Replay>,
    ) -> Result<T, Failure> {
        let mut handler = pin!(handler);
        if let Some(body) = unheld
            && let Either::Left((result, _)) = select(handler.as_mut(), pin!(body.released())).await
        {
            return result;
        }
        let timeout = TimeoutLayer::new(self.settings.first_token_timeout);
        let is_default = self.settings.first_token_is_default;
        if is_default { timeout.pause_for_inner() } else { timeout }.bound(handler).await
    }

    async fn until_first_token<T>(
        &self,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let limit = self.settings.first_token_timeout;
        if limit == Duration::MAX {
            return work.await;
        }
        let _own_time = self.started.checked_add(limit).map(OwnTime::until);
        timeout(limit.saturating_sub(self.started.elapsed()), work).await.unwrap_or_else(|_| {
            Err(Failure::new(Kind::Timeout).with_message(format!("no content in {limit:?}")))
        })
    }
}
