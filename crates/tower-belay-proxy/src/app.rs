//! One configuration at work. A request keeps the one that it began with.

use std::borrow::Cow;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use axum::Router;
use axum::body::Body as Incoming;
use http::header::{CONTENT_LENGTH, UPGRADE};
use http::request::Parts;
use http::{Method, Request, Response, StatusCode};
use tokio::task::block_in_place;
use tower::{Layer, ServiceExt, service_fn};
use tower_belay::{Kind, Provenance};
use tower_belay_http::{Api, Body, BufferLimit, ModelApi, RelayLayer, Replay};
use tracing::Instrument;

use crate::access_log::Entry;
use crate::chains::{Chains, Upstreams};
use crate::config::Config;
use crate::guard::{Caller, Guard, Refusal};
use crate::paths::{Path, api_of, leave_azure};
use crate::reload_state::ReloadState;
use crate::reply::{self, Held, Outgoing};
use crate::routes::{Route, Routes, describe};
use crate::spending::Spending;
use crate::{pages, traces};

/// Reading or translating a larger one can take long enough to hold up the thread's other requests.
const LARGE_BODY: usize = 1 << 20;
const TEXT: &str = "text/plain; charset=utf-8";

pub(crate) struct App {
    pub(crate) config: Config,
    pub(crate) state: Arc<ReloadState>,
    routes: Routes,
    tools: Vec<Route>,
    upstreams: Upstreams,
    relays: [(Api, RelayLayer); 4],
    guard: Guard,
    buffer_limit: BufferLimit,
    spending: Spending,
    pages: Router,
}

impl App {
    /// Goes on from `earlier`, which is left as it was if this fails.
    pub(crate) fn new(
        config: Config,
        state: Arc<ReloadState>,
        earlier: Option<&Self>,
    ) -> anyhow::Result<Arc<Self>> {
        state.open_files(&config)?;
        let most_buffered = config.limits.max_buffered_bytes();
        let same_limit =
            earlier.filter(|it| it.config.limits.max_buffered_bytes() == most_buffered);
        let buffer_limit = same_limit
            .map_or_else(|| BufferLimit::new(most_buffered.get()), |it| it.buffer_limit.clone());
        let mut chains = Chains {
            config: &config,
            state: &state,
            earlier: earlier.map(|it| &it.upstreams),
            built: Upstreams::default(),
        };
        let routes = config.routes.iter().map(|(name, route)| {
            let first = &config.backends[&config.members(&route.backends[0])[0]];
            let is_openai =
                first.dialect.as_ref().is_some_and(|it| matches!(it.name(), "openai" | "azure"));
            Ok(Route {
                name: name.as_str().into(),
                chain: chains.route(name, route)?,
                prefix: None,
                keep_alive: route.keep_alive.map(|it| it.0),
                stores_responses: first.speaks.contains(&ModelApi::Responses)
                    || (is_openai && first.speaks.is_empty()),
            })
        });
        let routes = Routes(routes.collect::<anyhow::Result<_>>()?);
        let tools = config.tools.iter().map(|(name, tool)| {
            Ok(Route {
                name: name.as_str().into(),
                chain: chains.tool(name, tool)?,
                prefix: Some(format!("/tools/{name}")),
                keep_alive: None,
                stores_responses: false,
            })
        });
        let (tools, upstreams) = (tools.collect::<anyhow::Result<_>>()?, chains.built);

        let relay =
            |api| (api, upstreams.endpoints().fold(RelayLayer::new(api), RelayLayer::redact));
        let relays = [Api::OpenAi, Api::Anthropic, Api::Gemini, Api::Plain].map(relay);
        let spending = Spending::new(&config, &state, earlier.map(|it| &it.spending))?;

        spending.show(&state.monitor, earlier.map(|it| &it.spending));
        state.fleet.iter().for_each(|fleet| upstreams.share(fleet));
        Ok(Arc::new(Self {
            relays,
            guard: Guard::new(&config, state.places.clone(), &buffer_limit),
            pages: state.monitor.router(),
            config,
            state,
            routes,
            tools,
            upstreams,
            buffer_limit,
            spending,
        }))
    }

    pub(crate) async fn handle(self: Arc<Self>, request: Request<Incoming>) -> Response<Outgoing> {
        let ((mut head, body), id) = (request.into_parts(), reply::new_id());
        let is_logged = self.config.access_log && !Path::is_monitoring(head.uri.path());
        let mut held = Held {
            place: None,
            entry: is_logged.then(|| Entry::begin(&self.state.access_log, &id, &head)),
        };
        let span = traces::span_of(&head);
        let deployment = leave_azure(&mut head.uri);
        let api = api_of(head.uri.path(), &head.headers);
        let is_for_mcp = self.is_for_mcp(head.uri.path());
        let response = self.answer(api, deployment, head, body, &mut held).instrument(span).await;
        let refuse =
            |it| if is_for_mcp { reply::refuse_for_mcp(it) } else { reply::refuse(api, it) };
        reply::finish(response.unwrap_or_else(refuse), id, held)
    }

    async fn answer(
        &self,
        api: Api,
        deployment: Option<String>,
        mut head: Parts,
        body: Incoming,
        held: &mut Held,
    ) -> Result<Response<Body>, Refusal> {
        let uri = head.uri.clone();
        let path = Path::of(uri.path());
        let method_is_right = match path {
            Path::Health | Path::Ready | Path::Models | Path::Model(_) => {
                matches!(head.method, Method::GET | Method::HEAD)
            }
            Path::ForAModel(_) => head.method == Method::POST,
            Path::StoredResponse(_) | Path::Tool(_) | Path::Other => true,
        };
        match path {
            // Codex then uses HTTP at once, where after a 405 it would try seven times.
            _ if head
                .headers
                .get(UPGRADE)
                .is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"websocket")) =>
            {
                let why = "WebSocket is not served; send the request over HTTP";
                return Err((StatusCode::UPGRADE_REQUIRED, "websocket_unsupported", why.into()));
            }
            _ if !method_is_right => {
                return Err((
                    StatusCode::METHOD_NOT_ALLOWED,
                    "method_not_allowed",
                    "this path does not take that method".into(),
                ));
            }
            Path::Health => return Ok(reply::own(StatusCode::OK, TEXT, "ok\n".into())),
            Path::Ready => return Ok(self.readiness()),
            _ => {}
        }
        let caller = self.guard.identify(&head.headers)?;
        held.entry.iter_mut().for_each(|entry| entry.set_client(caller.name.as_ref()));

        let json = |value: serde_json::Value| {
            Ok(reply::own(StatusCode::OK, "application/json", value.to_string()))
        };
        let mut model = deployment.as_deref().map(Cow::Borrowed);
        let named = match path {
            Path::Models => return json(self.routes.list(caller)),
            Path::Model(name) => {
                return self.routes.for_model(&name, caller).and_then(|_| json(describe(&name)));
            }
            Path::Tool(name) => Some(self.tool(name, &mut head)?.for_caller(caller)?),
            Path::StoredResponse(id) => {
                // If this fails, so does the route's own check of the id's owner.
                _ = self.state.stored_ids.load(&[id]).await;
                Some(self.routes.for_stored(id, caller)?)
            }
            Path::ForAModel(in_path) => {
                model = model.or(in_path);
                None
            }
            _ if Path::is_monitoring(uri.path()) => {
                if let Some(client) = &caller.name {
                    return Ok(pages::for_client(&self.state.monitor, client, uri.path()));
                }
                let Ok(page) = self.pages.clone().oneshot(Request::from_parts(head, body)).await;
                return Ok(page.map(Body::new));
            }
            _ => return Err(not_found("there is no such path")),
        };
        let (body, place) = self.guard.admit(caller, &head.headers, body).await?;
        held.place = Some(place);
        let is_large = body.bytes().is_some_and(|it| it.len() > LARGE_BODY);
        let mut forward = pin!(async {
            let route = match named {
                Some(route) => route,
                None => {
                    let model = model.as_deref().map_or_else(|| model_of(&body), Ok)?;
                    held.entry.iter_mut().for_each(|entry| entry.set_model(model));
                    self.routes.for_model(model, caller)?
                }
            };
            // Backends are sent OpenAI's path, which does not name the model.
            let named = deployment.as_ref().map(|it| body.with_model(it));
            if named.is_some() {
                head.headers.remove(CONTENT_LENGTH);
            }
            let request = Request::from_parts(head, named.unwrap_or_else(|| body.clone()));
            self.forward(api, route, caller, request, held).await
        });
        match is_large {
            true => poll_fn(|cx| block_in_place(|| forward.as_mut().poll(cx))).await,
            false => forward.await,
        }
    }

    async fn forward(
        &self,
        api: Api,
        route: &Route,
        caller: &Caller,
        mut request: Request<Replay>,
        held: &mut Held,
    ) -> Result<Response<Body>, Refusal> {
        held.entry.iter_mut().for_each(|entry| entry.set_route(&route.name));
        let client = caller.name.as_deref().unwrap_or_default();
        let run = self
            .spending
            .run_of(client, request.headers_mut(), held.entry.is_some())
            .map_err(|failure| {
                let invalid = failure.kind() == Kind::InvalidRequest;
                let status =
                    if invalid { StatusCode::BAD_REQUEST } else { StatusCode::TOO_MANY_REQUESTS };
                (status, failure.kind().as_str(), failure.to_string())
            })?;
        held.entry.iter_mut().for_each(|entry| entry.run = Some(run.clone()));

        request.extensions_mut().clear();
        request.extensions_mut().insert(caller.buffer_limit.clone());
        caller.owner.clone().map(|owner| request.extensions_mut().insert(owner));
        let (_, relay) =
            self.relays.iter().find(|(speaks, _)| *speaks == api).expect("each API has a relay");
        let relay = route.keep_alive.into_iter().fold(relay.clone(), RelayLayer::keep_alive);
        let relay = caller.alias.clone().into_iter().fold(relay, RelayLayer::caller);
        let relay = route.prefix.iter().fold(relay, |relay, path| relay.prefix(path));
        let (chain, cutoff) = (route.chain.clone(), self.state.cutoff.clone());
        let watched = service_fn(move |request| chain.clone().send(request, cutoff.clone()));
        let Ok(response) = run.scope(relay.layer(watched).oneshot(request)).await;
        if let Some((entry, answer)) =
            held.entry.as_mut().zip(response.extensions().get::<Provenance>())
        {
            self.config.model_of(answer.source()).into_iter().for_each(|it| entry.set_model(it));
        }
        Ok(response)
    }

    fn is_for_mcp(&self, path: &str) -> bool {
        let name = path.strip_prefix("/tools/").and_then(|rest| rest.split('/').next());
        name.and_then(|it| self.config.tools.get(it)).is_some_and(|it| self.config.is_mcp(it))
    }

    /// Also takes the tool's prefix off the path.
    fn tool(&self, name: &str, head: &mut Parts) -> Result<&Route, Refusal> {
        let tool = self
            .tools
            .iter()
            .find(|it| *it.name == *name)
            .ok_or_else(|| not_found("there is no such tool"))?;
        let rest =
            &head.uri.path_and_query().map_or("", |it| it.as_str())["/tools/".len() + name.len()..];
        let rest = format!("/{}", rest.strip_prefix('/').unwrap_or(rest));
        head.uri = rest.parse().map_err(|_| not_found("there is no such path"))?;
        Ok(tool)
    }

    fn readiness(&self) -> Response<Body> {
        let ReloadState { fleet, budgets, draining, .. } = &*self.state;
        let why_not = match fleet {
            _ if draining.is_cancelled() => "it is shutting down",
            Some(fleet) if self.spending.needs_redis && !fleet.is_connected() => {
                "Redis is unavailable"
            }
            _ if budgets.trouble().is_some() => "the state file cannot be written",
            _ => return reply::own(StatusCode::OK, TEXT, "ready\n".into()),
        };
        reply::own(StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("not ready: {why_not}\n"))
    }
}

fn model_of(body: &Replay) -> Result<&str, Refusal> {
    body.model().map_err(|failure| {
        (StatusCode::BAD_REQUEST, "invalid_request", failure.message().unwrap_or_default().into())
    })
}

fn not_found(why: &str) -> Refusal {
    (StatusCode::NOT_FOUND, "not_found", why.into())
}
