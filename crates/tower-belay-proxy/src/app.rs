//! The proxy's paths.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{any, get, post};
use axum::{Json, Router};
use http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use http::request::Parts;
use http::{HeaderValue, StatusCode};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tower::{Layer, ServiceExt};
use tower_belay::Kind;
use tower_belay_fleet::Fleet;
use tower_belay_http::{Api, RelayLayer, Replay};
use tower_belay_monitor::Monitor;

use crate::chains::{Chain, Chains, endpoint};
use crate::config::Config;
use crate::guard::{Guard, Refusal};
use crate::spending::Spending;

struct App {
    /// Each with how often to show life while it holds a stream.
    routes: BTreeMap<String, (Chain, Option<Duration>)>,
    tools: BTreeMap<String, Chain>,
    relays: [(Api, RelayLayer); 3],
    guard: Guard,
    spending: Spending,
}

pub(crate) fn build(
    config: &Config,
    monitor: &Monitor,
    fleet: Option<&Fleet>,
) -> anyhow::Result<Router> {
    let mut chains = Chains::new(config, monitor, fleet)?;
    let routes = config.routes.iter().map(|(name, route)| {
        Ok((name.clone(), (chains.route(name, route)?, route.keep_alive.map(|it| it.0))))
    });
    let routes = routes.collect::<anyhow::Result<_>>()?;
    let tools =
        config.tools.iter().map(|(name, tool)| Ok((name.clone(), chains.tool(name, tool)?)));
    let tools = tools.collect::<anyhow::Result<_>>()?;

    let endpoints = config.backends.iter().flat_map(|(name, backend)| {
        backend.keys(name).into_iter().map(|(_, key)| endpoint(name, backend, key, false))
    });
    let endpoints = endpoints.collect::<anyhow::Result<Vec<_>>>()?;
    let relay = |api| (api, endpoints.iter().fold(RelayLayer::new(api), RelayLayer::redact));
    let relays = [Api::OpenAi, Api::Anthropic, Api::Plain].map(relay);
    let spending = Spending::new(config, fleet)?;
    monitor.watch("overall", &spending.overall);
    let guard = Guard::new(config, chains.buffer_limit);
    let app = Arc::new(App { routes, tools, relays, guard, spending });

    let unknown = async |request: Request| {
        refuse(api_of(request.uri().path()), not_found("there is no such path"))
    };
    let pages = monitor.router().route("/v1/models", get(models)).fallback(unknown);
    let router = pages.layer(middleware::from_fn_with_state(app.clone(), identified));
    let model_paths = ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/embeddings"];
    let router =
        model_paths.into_iter().fold(router, |router, path| router.route(path, post(forward)));
    Ok(router.route("/tools/{*rest}", any(forward)).route("/healthz", get("ok\n")).with_state(app))
}

async fn identified(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    match app.guard.identify(request.headers()) {
        Ok(()) => next.run(request).await,
        Err(refusal) => refuse(Api::OpenAi, refusal),
    }
}

/// With the fields that OpenAI's SDKs want, and those that Anthropic's do.
async fn models(State(app): State<Arc<App>>) -> Json<Value> {
    let model = |id| {
        json!({
            "id": id, "object": "model", "created": 0, "owned_by": "belay",
            "type": "model", "display_name": id, "created_at": "1970-01-01T00:00:00Z",
        })
    };
    Json(
        json!({ "object": "list", "data": app.routes.keys().map(model).collect::<Vec<_>>(), "has_more": false }),
    )
}

async fn forward(State(app): State<Arc<App>>, request: Request) -> Response {
    let api = api_of(request.uri().path());
    app.forward(api, request).await.unwrap_or_else(|refusal| refuse(api, refusal))
}

impl App {
    async fn forward(&self, api: Api, request: Request) -> Result<Response, Refusal> {
        let (mut head, body) = request.into_parts();
        self.guard.identify(&head.headers)?;
        let (body, permit) = self.guard.admit(&head.headers, body).await?;
        let (chain, keep_alive) = match api {
            Api::Plain => (self.tool(&mut head)?, None),
            _ => self.route(&body).map(|(chain, keep_alive)| (chain, *keep_alive))?,
        };
        let run = self.spending.run_of(&head.headers).map_err(|failure| {
            let invalid = failure.kind() == Kind::InvalidRequest;
            let status =
                if invalid { StatusCode::BAD_REQUEST } else { StatusCode::TOO_MANY_REQUESTS };
            (status, failure.kind().as_str(), failure.to_string())
        })?;

        head.extensions.clear();
        let (_, relay) =
            self.relays.iter().find(|(speaks, _)| *speaks == api).expect("each API has a relay");
        let relay = keep_alive.into_iter().fold(relay.clone(), RelayLayer::keep_alive);
        let call = relay.layer(chain.clone()).oneshot(Request::from_parts(head, body));
        let Ok(response) = run.scope(call).await;
        // The request keeps its place until its reply has been sent.
        let holding = move |failure| (&permit, failure).1;
        Ok(response.map(|body| axum::body::Body::new(body.map_err(holding))))
    }

    fn route(&self, body: &Replay) -> Result<&(Chain, Option<Duration>), Refusal> {
        let model = body.model().map_err(|failure| {
            (
                StatusCode::BAD_REQUEST,
                "invalid_request",
                failure.message().unwrap_or_default().into(),
            )
        })?;
        self.routes.get(model).ok_or_else(|| {
            let known: Vec<_> = self.routes.keys().map(String::as_str).collect();
            (
                StatusCode::NOT_FOUND,
                "model_not_found",
                format!("no route has that model name; there are: {}", known.join(", ")),
            )
        })
    }

    /// Also takes the tool's prefix off the path.
    fn tool(&self, head: &mut Parts) -> Result<&Chain, Refusal> {
        let address = head
            .uri
            .path_and_query()
            .and_then(|it| it.as_str().strip_prefix("/tools/"))
            .unwrap_or_default();
        let (name, rest) = address.split_at(address.find(['/', '?']).unwrap_or(address.len()));
        let chain = self.tools.get(name).ok_or_else(|| not_found("there is no such tool"))?;
        let rest = format!("/{}", rest.strip_prefix('/').unwrap_or(rest));
        head.uri = rest.parse().map_err(|_| not_found("there is no such path"))?;
        Ok(chain)
    }
}

fn api_of(path: &str) -> Api {
    match path {
        _ if path.starts_with("/tools/") => Api::Plain,
        _ if path.starts_with("/v1/messages") => Api::Anthropic,
        _ => Api::OpenAi,
    }
}

fn not_found(why: &str) -> Refusal {
    (StatusCode::NOT_FOUND, "not_found", why.into())
}

fn refuse(api: Api, (status, code, message): Refusal) -> Response {
    let mut response = api.error(status, code, &format!("belay: {message}"));
    let header = match status {
        StatusCode::UNAUTHORIZED => Some((WWW_AUTHENTICATE, "Basic realm=\"belay\"")),
        StatusCode::SERVICE_UNAVAILABLE => Some((RETRY_AFTER, "1")),
        _ => None,
    };
    response
        .headers_mut()
        .extend(header.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response.map(axum::body::Body::new)
}
