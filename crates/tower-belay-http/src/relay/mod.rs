//! What a reverse proxy does around a protected client.

mod compressed;
mod errors;
mod headers;
mod keep_alive;
mod keys;

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, stream};
use http::{HeaderName, HeaderValue, Request, Response};
use http_body::{Body as _, Frame};
use tower::{Layer, Service, ServiceExt};
use tower_belay::{Failure, Provenance};

use self::errors::StreamEnd;
use crate::client::Endpoint;
use crate::client::known_keys::KnownKeys;
use crate::client::location::Prefix;
use crate::client::passed_headers::Relayed;
use crate::dialect::error::IN_DOUBT;
use crate::dialect::{Api, Error};
use crate::model::Report;
use crate::wire::Body;
use crate::wire::framing::Format;

/// Makes a protected [`Client`](crate::Client) fit to serve other programs' requests.
///
/// - Hop-by-hop headers stop here, in both directions. An [`Endpoint`] passes on only the headers that
///   its kind of backend is known to use, and those that it is [told to](Endpoint::pass_header).
/// - A reply gets `x-belay-source`, `x-belay-quality` and `x-belay-attempts`, and `x-belay-flaw`,
///   `x-belay-dropped`, `x-belay-budget-max-tokens` and `x-belay-cut-by` if it has those.
/// - A failure becomes the most telling error in the caller's [`Api`]. It has
///   `x-should-retry: false` if another try would be unsafe or pointless, or would multiply the load
///   on the backend. One that is in doubt also has `x-belay-in-doubt: true`.
/// - An [`Owner`](crate::Owner)'s idempotency key is replaced by one that no other owner's can equal.
/// - A stream that fails after its commit ends with an error event, and in the Responses API with `response.failed`.
#[derive(Clone)]
pub struct RelayLayer {
    api: Api,
    keys: KnownKeys,
    keep_alive: Option<Duration>,
    caller: Option<Arc<str>>,
    prefix: Option<Arc<str>>,
    /// Set for one call, whose stream would be of the Responses API.
    is_for_a_response: bool,
}

impl RelayLayer {
    /// For callers that speak `api`.
    pub fn new(api: Api) -> Self {
        Self {
            api,
            keys: KnownKeys::default(),
            keep_alive: None,
            caller: None,
            prefix: None,
            is_for_a_response: false,
        }
    }

    /// Keeps the caller of a model's stream from timing out while the stream is being held.
    ///
    /// After `interval` with no response, the caller gets a 200, and then a comment each `interval`.
    /// The `x-belay-` labels come in a comment too, and a failure comes as an error event.
    #[must_use]
    pub fn keep_alive(self, interval: Duration) -> Self {
        Self { keep_alive: Some(interval.max(Duration::from_millis(1))), ..self }
    }

    /// Keeps the idempotency keys of a caller that is no [`Owner`](crate::Owner) apart from others', as an owner's are.
    #[must_use]
    pub fn caller(self, name: impl Into<Arc<str>>) -> Self {
        Self { caller: Some(name.into()), ..self }
    }

    /// Says under which path, such as `/tools/shop`, callers reach the backends' base URLs. A
    /// `Location` or `Link` within a base URL then leads back through the relay.
    #[must_use]
    pub fn prefix(self, path: &str) -> Self {
        Self { prefix: Some(path.trim_end_matches('/').into()), ..self }
    }

    /// Blanks `endpoint`'s credentials in every reply, in case a backend echoes them. A short word
    /// with no digits is taken for a placeholder, and left.
    #[must_use]
    pub fn redact(self, endpoint: &Endpoint) -> Self {
        Self { keys: self.keys.with(endpoint), ..self }
    }

    fn reply(&self, result: Result<Response<Body>, Failure>) -> Response<Body> {
        let (mut head, body) = match result {
            Ok(response) => response.into_parts(),
            Err(failure) => {
                let (mut head, body) = errors::explain(self.api, &failure).into_parts();
                head.extensions.insert(failure);
                (head, body)
            }
        };
        // A backend's HTTP/1.0 would end the caller's keep-alive, and make a cut look like an end.
        head.version = http::Version::default();
        headers::coming_down(&mut head.headers);
        let redactor = self.keys.redactor();
        redactor.scrub_headers(&mut head.headers);
        let body = compressed::unpacked_if_leaking(&mut head.headers, body, &redactor);

        let mut label = |name, text: &str| {
            HeaderValue::try_from(text)
                .map(|value| head.headers.insert(HeaderName::from_static(name), value))
                .ok()
        };
        if let Some(provenance) = head.extensions.get::<Provenance>() {
            label("x-belay-source", provenance.source());
            label("x-belay-quality", provenance.quality().as_str());
            provenance.age().and_then(|age| label("x-belay-age", &age.as_secs().to_string()));
        }
        if let Some(report) = head.extensions.get::<Report>() {
            label("x-belay-attempts", &report.attempts().to_string());
            report.dropped.as_header().and_then(|names| label("x-belay-dropped", names));
            report
                .output_limit()
                .and_then(|it| label("x-belay-budget-max-tokens", &it.to_string()));
            report.is_cut_by_budget().then(|| label("x-belay-cut-by", "budget"));
            let repairs = Vec::from_iter(report.repairs()).join(", ");
            (!repairs.is_empty()).then(|| label("x-belay-repaired", &repairs));
            report.flaw().and_then(|flaw| label("x-belay-flaw", flaw.as_str()));
        }
        if let Some(failure) = head.extensions.get::<Failure>() {
            label("x-belay-attempts", &failure.attempts().to_string());
            if Error::from(failure.clone()).is_final_for_relay() {
                label("x-should-retry", "false");
            }
            if errors::telling_reply(self.api, failure).is_some_and(|it| it.is_cut) {
                label("x-belay-cut-by", "proxy");
            }
            if failure.is_in_doubt() {
                label(IN_DOUBT, "true");
            }
        }
        let is_events = Format::of(&head.headers) == Some(Format::ServerSent);
        Response::from_parts(head, self.pass(body, if is_events { self.api } else { Api::Plain }))
    }

    fn pass(&self, body: Body, api: Api) -> Body {
        if self.keys.is_empty() && api == Api::Plain {
            return body;
        }
        let (mut redactor, length) = (self.keys.redactor(), body.size_hint().exact());
        let mut body = match body.into_whole() {
            Ok(whole) => return redactor.blank(whole).into(),
            Err(body) => Some(body),
        };
        let mut end = StreamEnd::new(api, self.is_for_a_response);
        let frames = stream::poll_fn(move |cx| {
            let Some(source) = &mut body else { return Poll::Ready(None) };
            let last = match ready!(Pin::new(source).poll_frame(cx)) {
                Some(Ok(frame)) => {
                    // Trailers are not announced to the caller, and could hold a key.
                    let data = frame.into_data().unwrap_or_default();
                    end.follow(&data);
                    return Poll::Ready(Some(Ok(Frame::data(redactor.pass(data)))));
                }
                Some(Err(failure)) => end
                    .last_events(&failure)
                    .map(|event| redactor.pass(event.into()))
                    .ok_or(failure),
                None => Ok(std::mem::take(&mut redactor.held)),
            };
            body = None;
            Poll::Ready(Some(last.map(Frame::data)))
        });
        // An error event makes a stream longer than it said.
        Body::from_frames(frames).with_length(length.filter(|_| api == Api::Plain))
    }
}

impl<S> Layer<S> for RelayLayer {
    type Service = Relay<S>;

    fn layer(&self, inner: S) -> Relay<S> {
        Relay { inner, layer: self.clone() }
    }
}

/// The service of a [`RelayLayer`]. It is always ready, and waits for the inner one in its future.
#[derive(Clone, Debug)]
pub struct Relay<S> {
    inner: S,
    layer: RelayLayer,
}

impl<S, B> Service<Request<B>> for Relay<S>
where
    S: Service<Request<B>, Response = Response<Body>, Error = Failure, Future: Send>
        + Clone
        + Send
        + 'static,
    B: Send + 'static,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        crate::model::remember_run(&mut request);
        keys::keep_apart(&mut request, self.layer.caller.as_deref());
        headers::going_up(request.headers_mut());
        request.extensions_mut().insert(Relayed);
        let prefix = self.layer.prefix.clone().map(|path| Prefix::new(path, &request));
        prefix.map(|it| request.extensions_mut().insert(it));
        let is_for_a_response = request.uri().path().contains("/responses");
        let layer = RelayLayer { is_for_a_response, ..self.layer.clone() };
        if let Some(interval) = layer.keep_alive.filter(|_| layer.api != Api::Plain) {
            let asked = crate::model::listen_for_stream(&mut request);
            let call = Box::pin(self.inner.clone().oneshot(request));
            return Box::pin(layer.reply_or_keep_alive(call, asked, interval).map(Ok));
        }
        Box::pin(self.inner.clone().oneshot(request).map(move |result| Ok(layer.reply(result))))
    }
}

impl std::fmt::Debug for RelayLayer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("RelayLayer").field("api", &self.api).finish_non_exhaustive()
    }
}
