//! What a reverse proxy does around a protected client.

mod api;
mod headers;
mod redact;

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, stream};
use http::{HeaderName, HeaderValue, Request, Response};
use http_body::{Body as _, Frame};
use http_body_util::BodyExt;
use memchr::memmem::Finder;
use tower::{Layer, Service, ServiceExt};
use tower_belay::{Failure, Provenance};

pub use self::api::Api;
use self::redact::Redactor;
use crate::error::{Error, IN_DOUBT};
use crate::events::Format;
use crate::{Body, Endpoint, Report};

/// Makes a protected [`Client`](crate::Client) fit to serve other programs' requests.
///
/// - Hop-by-hop headers stop here, in both directions.
/// - A reply gets `x-belay-source`, `x-belay-quality` and `x-belay-attempts`, and `x-belay-flaw` if
///   it has one.
/// - A failure becomes the most telling error in the caller's [`Api`], with `x-should-retry: false`.
///   One that reads as a refusal, though the request may have run, also has `x-belay-in-doubt: true`.
/// - A stream that fails after its commit ends with an error event.
#[derive(Clone)]
pub struct RelayLayer {
    api: Api,
    keys: Arc<[Finder<'static>]>,
}

impl RelayLayer {
    /// For callers that speak `api`.
    pub fn new(api: Api) -> Self {
        Self { api, keys: Arc::new([]) }
    }

    /// Blanks `endpoint`'s credentials in every reply, in case a backend echoes them. A short word
    /// with no digits is taken for a placeholder, and left.
    #[must_use]
    pub fn redact(self, endpoint: &Endpoint) -> Self {
        let (secrets, mut keys) = (endpoint.secrets(), self.keys.to_vec());
        for key in secrets.unmistakable() {
            keys.retain(|known| known.needle() != key.as_bytes());
            keys.push(Finder::new(key).into_owned());
        }
        Self { keys: keys.into(), ..self }
    }

    fn reply(&self, result: Result<Response<Body>, Failure>) -> Response<Body> {
        let (mut head, body) = match result {
            Ok(response) => response.into_parts(),
            Err(failure) => {
                let (mut head, body) = self.api.explain(&failure).into_parts();
                head.extensions.insert(failure);
                (head, body)
            }
        };
        // A backend's HTTP/1.0 would end the caller's keep-alive, and make a cut look like an end.
        head.version = http::Version::default();
        headers::coming_down(&mut head.headers);
        Redactor::new(self.keys.clone()).scrub_headers(&mut head.headers);

        let mut label = |name, text: &str| {
            HeaderValue::try_from(text)
                .map(|value| head.headers.insert(HeaderName::from_static(name), value))
                .ok()
        };
        if let Some(provenance) = head.extensions.get::<Provenance>() {
            label("x-belay-source", provenance.source());
            label("x-belay-quality", provenance.quality().as_str());
        }
        if let Some(report) = head.extensions.get::<Report>() {
            label("x-belay-attempts", &report.attempts().to_string());
            report.flaw().and_then(|flaw| label("x-belay-flaw", flaw.as_str()));
        }
        if let Some(failure) = head.extensions.get::<Failure>() {
            label("x-belay-attempts", &failure.attempts().to_string());
            label("x-should-retry", "false");
            if Error::from(failure.clone()).hides_doubt() {
                label(IN_DOUBT, "true");
            }
        }
        let is_events = Format::of(&head.headers) == Some(Format::ServerSent);
        Response::from_parts(head, self.pass(body, if is_events { self.api } else { Api::Plain }))
    }

    fn pass(&self, body: Body, api: Api) -> Body {
        if body.is_end_stream() || (self.keys.is_empty() && api == Api::Plain) {
            return body;
        }
        let length = body.size_hint().exact();
        let frames = stream::unfold(
            Some((body, Redactor::new(self.keys.clone()))),
            move |state| async move {
                let (mut body, mut redactor) = state?;
                let last = match body.frame().await {
                    Some(Ok(frame)) => {
                        // Trailers are not announced to the caller, and could hold a key.
                        let data = redactor.pass(frame.into_data().unwrap_or_default());
                        return Some((Ok(Frame::data(data)), Some((body, redactor))));
                    }
                    Some(Err(failure)) => api
                        .last_event(&failure)
                        .map(|event| redactor.pass(event.into()))
                        .ok_or(failure),
                    None => Ok(redactor.held),
                };
                Some((last.map(Frame::data), None))
            },
        );
        Body::from_frames(frames).with_length(length)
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
        headers::going_up(request.headers_mut());
        let layer = self.layer.clone();
        Box::pin(self.inner.clone().oneshot(request).map(move |result| Ok(layer.reply(result))))
    }
}

impl std::fmt::Debug for RelayLayer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("RelayLayer").field("api", &self.api).finish_non_exhaustive()
    }
}
