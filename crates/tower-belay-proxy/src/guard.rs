//! Who may use the proxy, and how much of it.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{AUTHORIZATION, HOST, REFERER};
use http::uri::Authority;
use http::{HeaderMap, HeaderValue, StatusCode, Uri};
use subtle::ConstantTimeEq;
use tower_belay::Kind;
use tower_belay_http::{BufferLimit, Owner, Replay};

use crate::config::{Config, Limits};
use crate::output::lock;

/// A status, a code and a message.
pub(crate) type Refusal = (StatusCode, &'static str, String);

pub(crate) struct Guard {
    tokens: Vec<(String, Caller)>,
    anybody: Caller,
    limits: Limits,
    places: Arc<Places>,
}

/// Who a request is from.
#[derive(Clone)]
pub(crate) struct Caller {
    /// `None` unless it is one of `[clients]`.
    pub(crate) name: Option<Arc<str>>,
    pub(crate) owner: Option<Owner>,
    /// Tells the idempotency keys of one of `client_tokens_env` from the others'. It is the variable's
    /// name, so that the keys stay the same when the list or the token changes.
    pub(crate) alias: Option<Arc<str>>,
    routes: Option<Vec<String>>,
    /// Its share of the bytes that may be held, and the count of its requests in progress.
    pub(crate) buffer_limit: BufferLimit,
    in_progress: Arc<AtomicU32>,
}

impl Caller {
    pub(crate) fn may_use(&self, route: &str) -> bool {
        self.routes.as_ref().is_none_or(|routes| routes.iter().any(|it| it == route))
    }
}

/// The requests in progress, in all and for each client.
#[derive(Default)]
pub(crate) struct Places {
    all: Arc<AtomicU32>,
    by_client: Mutex<HashMap<String, Arc<AtomicU32>>>,
}

/// A request's place among those in progress.
pub(crate) struct Place([Arc<AtomicU32>; 2]);

impl Drop for Place {
    fn drop(&mut self) {
        self.0.iter().for_each(|it| _ = it.fetch_sub(1, Relaxed));
    }
}

impl Guard {
    pub(crate) fn new(config: &Config, places: Arc<Places>, buffer_limit: &BufferLimit) -> Self {
        let parties = config.clients.len() + config.client_tokens_env.len();
        let unnamed = |party: &str| Caller {
            name: None,
            owner: (!config.clients.is_empty()).then(|| Owner::new("")),
            alias: None,
            routes: None,
            buffer_limit: buffer_limit.share(party, parties),
            in_progress: lock(&places.by_client).entry(party.into()).or_default().clone(),
        };
        let named = config.clients.iter().map(|(name, client)| {
            let (owner, routes) = (Some(Owner::new(&**name)), client.routes.clone());
            (
                client.token_env.value.clone(),
                Caller { name: Some(name.as_str().into()), owner, routes, ..unnamed(name) },
            )
        });
        let others = config.client_tokens_env.iter().map(|token| {
            let party = format!("${}", token.variable);
            (token.value.clone(), Caller { alias: Some(party.as_str().into()), ..unnamed(&party) })
        });
        let (tokens, anybody) = (named.chain(others).collect(), unnamed(""));
        Self { tokens, anybody, limits: config.limits, places }
    }

    /// Beyond an even share, a client gets no more places than it leaves free for the others.
    fn place_for(&self, caller: &Caller) -> Result<Place, Refusal> {
        let place = Place([self.places.all.clone(), caller.in_progress.clone()]);
        let [all, own] = place.0.each_ref().map(|it| it.fetch_add(1, Relaxed) + 1);
        let most = self.limits.max_requests.get();
        let why = match most.checked_sub(all) {
            Some(free) if own <= free.max(most.div_ceil(self.tokens.len().max(1) as u32)) => {
                return Ok(place);
            }
            Some(_) => format!(
                "this client has its share of the {most} requests that limits.max_requests allows"
            ),
            None => format!("{most} requests are in progress, which is limits.max_requests"),
        };
        Err((StatusCode::SERVICE_UNAVAILABLE, "too_many_requests", why))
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
        caller: &Caller,
        headers: &HeaderMap,
        body: axum::body::Body,
    ) -> Result<(Replay, Place), Refusal> {
        if is_from_a_page(headers) {
            return Err((
                StatusCode::FORBIDDEN,
                "browser_request",
                "requests from a browser are refused".into(),
            ));
        }
        let place = self.place_for(caller)?;
        let read = caller.buffer_limit.read(body, self.limits.max_body_bytes().get());
        let failure = match tokio::time::timeout(self.limits.body_timeout.0, read).await {
            Ok(Ok(body)) => return Ok((body, place)),
            Ok(Err(failure)) => failure,
            Err(_) => {
                let why = "the body took longer to arrive than limits.body_timeout";
                return Err((StatusCode::REQUEST_TIMEOUT, "request_timeout", why.into()));
            }
        };
        let (status, code, setting) = match failure.kind() {
            Kind::ContextOverflow => {
                (StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", "; see limits.max_body_bytes")
            }
            Kind::Overloaded => (
                StatusCode::SERVICE_UNAVAILABLE,
                "too_many_bytes",
                "; see limits.max_buffered_bytes",
            ),
            _ => (StatusCode::BAD_REQUEST, "invalid_request", ""),
        };
        Err((status, code, format!("{}{setting}", failure.message().unwrap_or_default())))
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
    let plain =
        ["x-api-key", "api-key", "x-goog-api-key"].into_iter().filter_map(|name| headers.get(name));
    authorization.into_iter().chain(plain.map(|value| value.as_bytes().into()))
}

/// Browsers add at least one of these headers to whatever a page makes them send. Go's client and
/// reqwest add a `Referer` too, but only when they follow a tool's redirect.
fn is_from_a_page(headers: &HeaderMap) -> bool {
    let is_a_tool = |referer: &HeaderValue| {
        Uri::try_from(referer.as_bytes()).is_ok_and(|url| {
            let host = url.authority().map(|it| it.as_str().as_bytes());
            url.path().starts_with("/tools/")
                && host.is_some_and(|it| headers.get(HOST).is_some_and(|own| own == it))
        })
    };
    ["origin", "sec-fetch-site"].iter().any(|name| headers.contains_key(*name))
        || !headers.get_all(REFERER).iter().all(is_a_tool)
}
