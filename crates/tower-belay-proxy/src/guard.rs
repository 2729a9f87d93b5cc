//! Who may use the proxy, and how much of it.

use std::net::IpAddr;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{AUTHORIZATION, HOST};
use http::uri::Authority;
use http::{HeaderMap, StatusCode};
use subtle::ConstantTimeEq;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tower_belay::Kind;
use tower_belay_http::{BufferLimit, Replay};

use crate::config::{Config, Limits};

/// A status, a code and a message.
pub(crate) type Refusal = (StatusCode, &'static str, String);

pub(crate) struct Guard {
    tokens: Vec<String>,
    limits: Limits,
    places: Arc<Semaphore>,
    buffer_limit: BufferLimit,
}

impl Guard {
    pub(crate) fn new(config: &Config, buffer_limit: BufferLimit) -> Self {
        let tokens = config.client_tokens_env.iter().map(|token| token.value.clone()).collect();
        let places = Arc::new(Semaphore::new(config.limits.max_requests.get() as usize));
        Self { tokens, limits: config.limits, places, buffer_limit }
    }

    /// For everything but `/healthz`.
    pub(crate) fn identify(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        if self.tokens.is_empty() {
            // A page can point its own domain at 127.0.0.1, but cannot change the name that it asks for.
            let local = headers.get(HOST).is_none_or(|host| is_local(host.as_bytes()));
            let why = "without client tokens, the Host must be localhost or a loopback address";
            return local
                .then_some(())
                .ok_or_else(|| (StatusCode::FORBIDDEN, "forbidden_host", why.into()));
        }
        let known =
            |offer: Vec<u8>| self.tokens.iter().any(|token| token.as_bytes().ct_eq(&offer).into());
        let why = "send a client token as the API key";
        offers(headers)
            .any(known)
            .then_some(())
            .ok_or_else(|| (StatusCode::UNAUTHORIZED, "invalid_api_key", why.into()))
    }

    /// For a request that can spend. The permit is its place among those in progress.
    pub(crate) async fn admit(
        &self,
        headers: &HeaderMap,
        body: axum::body::Body,
    ) -> Result<(Replay, OwnedSemaphorePermit), Refusal> {
        // Browsers add at least one of these to whatever a page makes them send, and SDKs add none.
        if ["origin", "referer", "sec-fetch-site"].iter().any(|name| headers.contains_key(*name)) {
            return Err((
                StatusCode::FORBIDDEN,
                "browser_request",
                "requests from a browser are refused".into(),
            ));
        }
        let Limits { max_body_bytes, max_requests, body_timeout, .. } = self.limits;
        let busy = |_| {
            (
                StatusCode::SERVICE_UNAVAILABLE,
                "too_many_requests",
                format!("{max_requests} requests are in progress"),
            )
        };
        let permit = self.places.clone().try_acquire_owned().map_err(busy)?;
        let read = self.buffer_limit.read(body, max_body_bytes.get());
        let failure = match tokio::time::timeout(body_timeout.0, read).await {
            Ok(Ok(body)) => return Ok((body, permit)),
            Ok(Err(failure)) => failure,
            Err(_) => {
                let why = "the body took too long to arrive";
                return Err((StatusCode::REQUEST_TIMEOUT, "request_timeout", why.into()));
            }
        };
        let (status, code) = match failure.kind() {
            Kind::ContextOverflow => (StatusCode::PAYLOAD_TOO_LARGE, "request_too_large"),
            Kind::Overloaded => (StatusCode::SERVICE_UNAVAILABLE, "too_many_bytes"),
            _ => (StatusCode::BAD_REQUEST, "invalid_request"),
        };
        Err((status, code, failure.message().unwrap_or_default().into()))
    }
}

fn is_local(host: &[u8]) -> bool {
    Authority::try_from(host).is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost")
            || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    })
}

/// As OpenAI's SDKs, Anthropic's and Azure's send a key, and as a browser sends a password.
fn offers(headers: &HeaderMap) -> impl Iterator<Item = Vec<u8>> {
    let authorization = headers.get(AUTHORIZATION).and_then(|value| {
        let (scheme, credentials) = value.to_str().ok()?.split_once(' ')?;
        if !scheme.eq_ignore_ascii_case("basic") {
            return Some(credentials.trim().into());
        }
        BASE64_STANDARD
            .decode(credentials)
            .ok()?
            .splitn(2, |byte| *byte == b':')
            .nth(1)
            .map(Vec::from)
    });
    let plain = ["x-api-key", "api-key"].into_iter().filter_map(|name| headers.get(name));
    authorization.into_iter().chain(plain.map(|value| value.as_bytes().into()))
}
