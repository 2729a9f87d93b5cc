//! Who may use the proxy, and how much of it.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{AUTHORIZATION, HOST};
use http::uri::Authority;
use http::{HeaderMap, StatusCode};
use subtle::ConstantTimeEq;
use tower_belay::Kind;
use tower_belay_http::{BufferLimit, Owner, Replay};

use crate::config::{Config, Limits};

/// A status, a code and a message.
pub(crate) type Refusal = (StatusCode, &'static str, String);

pub(crate) struct Guard {
    tokens: Vec<(String, Caller)>,
    anybody: Caller,
    limits: Limits,
    in_progress: Arc<AtomicU32>,
    buffer_limit: BufferLimit,
}

/// Who a request is from.
#[derive(Clone)]
pub(crate) struct Caller {
    /// `None` unless it is one of `[clients]`.
    pub(crate) name: Option<Arc<str>>,
    pub(crate) owner: Option<Owner>,
    routes: Option<Vec<String>>,
}

impl Caller {
    pub(crate) fn may_use(&self, route: &str) -> bool {
        self.routes.as_ref().is_none_or(|routes| routes.iter().any(|it| it == route))
    }
}

/// A request's place among those in progress.
pub(crate) struct Place(Arc<AtomicU32>);

impl Drop for Place {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Guard {
    pub(crate) fn new(
        config: &Config,
        in_progress: Arc<AtomicU32>,
        buffer_limit: BufferLimit,
    ) -> Self {
        let anybody = Caller {
            name: None,
            owner: (!config.clients.is_empty()).then(|| Owner::new("")),
            routes: None,
        };
        let named = config.clients.iter().map(|(name, client)| {
            let (owner, routes) = (Some(Owner::new(&**name)), client.routes.clone());
            (
                client.token_env.value.clone(),
                Caller { name: Some(name.as_str().into()), owner, routes },
            )
        });
        let unnamed =
            config.client_tokens_env.iter().map(|token| (token.value.clone(), anybody.clone()));
        Self {
            tokens: named.chain(unnamed).collect(),
            anybody,
            limits: config.limits,
            in_progress,
            buffer_limit,
        }
    }

    /// For everything but `/healthz` and `/readyz`.
    pub(crate) fn identify(&self, headers: &HeaderMap) -> Result<&Caller, Refusal> {
        if self.tokens.is_empty() {
            // A page can point its own domain at 127.0.0.1, but cannot change the name that it asks for.
            let local = headers.get(HOST).is_none_or(|host| is_local(host.as_bytes()));
            let why = "without client tokens, the Host must be localhost or a loopback address";
            return local
                .then_some(&self.anybody)
                .ok_or_else(|| (StatusCode::FORBIDDEN, "forbidden_host", why.into()));
        }
        let known = |offer: Vec<u8>| {
            self.tokens.iter().find(|(token, _)| token.as_bytes().ct_eq(&offer).into())
        };
        let why = "send a client token as the API key";
        offers(headers)
            .find_map(known)
            .map(|(_, caller)| caller)
            .ok_or_else(|| (StatusCode::UNAUTHORIZED, "invalid_api_key", why.into()))
    }

    /// For a request that can spend.
    pub(crate) async fn admit(
        &self,
        headers: &HeaderMap,
        body: axum::body::Body,
    ) -> Result<(Replay, Place), Refusal> {
        // Browsers add at least one of these to whatever a page makes them send, and SDKs add none.
        if ["origin", "referer", "sec-fetch-site"].iter().any(|name| headers.contains_key(*name)) {
            return Err((
                StatusCode::FORBIDDEN,
                "browser_request",
                "requests from a browser are refused".into(),
            ));
        }
        let Limits { max_body_bytes, max_requests, body_timeout, .. } = self.limits;
        let place = Place(self.in_progress.clone());
        if self.in_progress.fetch_add(1, Relaxed) >= max_requests.get() {
            let why = format!("{max_requests} requests are in progress");
            return Err((StatusCode::SERVICE_UNAVAILABLE, "too_many_requests", why));
        }
        let read = self.buffer_limit.read(body, max_body_bytes.get());
        let failure = match tokio::time::timeout(body_timeout.0, read).await {
            Ok(Ok(body)) => return Ok((body, place)),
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
