//! A server that is reached over streamable HTTP, whose session is opened again when it expires.

mod blanking;
mod headers;
mod reading;
mod transport;

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::{HeaderValue, Method, Request, StatusCode};
use tokio::time::sleep;
use tower::{BoxError, Service, ServiceExt};
use tower_belay::{Category, Delivery, Effect, Failure, Kind};

use self::blanking::Blanking;
pub(super) use self::headers::SESSION;
use self::reading::{Place, read};
use super::exchange::{Caller, Exchange, Frame, Intent, Response};
use super::gather;
use super::message::{CANCELLED, INITIALIZE, INITIALIZED, RpcMessage};
use super::replica::MOST_WAITED;
use super::session::Opened;
use crate::client::Endpoint;
use crate::dialect::Reply;
use crate::wire::{Body, HttpService, Replay, lock};

const TRIES_TO_RESUME: u32 = 3;
/// Added to the wait for each try that has failed, so that a gateway has time to recover.
const BACKOFF: Duration = Duration::from_secs(1);
const SHORTEST_WAIT: Duration = Duration::from_millis(50);

/// An MCP server at a URL. Each legacy client gets a session of its own there.
///
/// An expired session is opened again with the client's handshake, and a stream that is cut is resumed
/// if the server allows. For a client on stdio, it writes the headers that the modern era requires.
#[derive(Clone, Debug)]
pub struct RemoteServer {
    http: HttpService,
    blanking: Blanking,
}

impl RemoteServer {
    /// `transport` is an HTTP client that follows no redirects, such as [`Reqwest`](crate::Reqwest).
    pub fn new<S, B>(endpoint: Endpoint, transport: S) -> Self
    where
        S: Service<Request<Replay>, Response = http::Response<B>, Error: Into<BoxError>>,
        S: Clone + Send + Sync + 'static,
        S::Future: Send,
        B: http_body::Body<Error: Into<BoxError>> + Send + 'static,
    {
        Self { blanking: Blanking::new(&endpoint), http: transport::over(endpoint, transport) }
    }

    async fn exchange(self, exchange: Exchange) -> Result<Response, Failure> {
        let (session, message) = (&exchange.caller.session, exchange.message());
        let link = session.link(&exchange.server);
        let has_handshake = lock(&session.setup).has_handshake();
        let is_legacy = has_handshake || exchange.caller.head.is_some();
        if message.is_some_and(|it| it.is(INITIALIZE)) {
            let mut link = link.lock().await;
            let (opened, response) = self.initialize(&exchange, false).await?;
            *link = opened.or(link.take());
            return Ok(response);
        }
        // In the modern era, dropping the request's stream has cancelled it.
        if message.is_some_and(|it| it.is(CANCELLED)) && !is_legacy {
            return Ok(Response::default());
        }
        if matches!(exchange.intent, Intent::Close) {
            let opened = link.lock().await.take().unwrap_or_else(|| adopted(&exchange));
            return match opened.id.is_some() || (exchange.caller.head.is_some() && !has_handshake) {
                true => self.send(&exchange, &opened).await.or_else(|it| pass_on(&exchange, it)),
                false => Ok(Response::default().with_status(StatusCode::NO_CONTENT)),
            };
        }

        let mut expired = None;
        loop {
            exchange.set_may_have_run(false);
            let mut held = link.lock().await;
            let opened = self.open(&exchange, &mut held, expired.as_ref()).await?;
            // No request may overtake the end of the handshake.
            let _held = message.is_some_and(|it| it.is(INITIALIZED)).then_some(held);
            exchange.set_may_have_run(true);
            match self.send(&exchange, &opened).await {
                Err(it) if has_handshake && opened.id.is_some() && is_expired(&it) => {
                    if expired.replace(opened).is_some() {
                        return pass_on(&exchange, it);
                    }
                }
                result => return result.or_else(|it| pass_on(&exchange, it)),
            }
        }
    }

    /// The client's session on this server, in place of one that has `expired`.
    async fn open(
        &self,
        exchange: &Exchange,
        link: &mut Option<Arc<Opened>>,
        expired: Option<&Arc<Opened>>,
    ) -> Result<Arc<Opened>, Failure> {
        if let Some(old) = link.take_if(|it| expired.is_some_and(|old| Arc::ptr_eq(it, old))) {
            tracing::info!(
                "an MCP session on {} has expired, and is opened again",
                exchange.server
            );
            old.replaced.cancel();
            exchange.caller.session.tools.note_restart();
            exchange.abandon_questions().await;
        }
        if let Some(opened) = link {
            return Ok(opened.clone());
        }
        let Some((initialize, rest)) = lock(&exchange.caller.session.setup).replay() else {
            return Ok(adopted(exchange));
        };
        let replay = async {
            let (opened, _) = self.initialize(&exchange.beside(initialize), true).await?;
            let refused = Failure::new(Kind::ServerError);
            let opened = opened.ok_or(refused.with_message("the server refused the handshake"))?;
            for message in rest {
                let own = exchange.beside(message);
                self.send(&own, &opened).await.or_else(|it| pass_on(&own, it))?;
            }
            Ok(link.insert(opened).clone())
        };
        replay.await.map_err(|failure: Failure| failure.with_delivery(Delivery::NotSent))
    }

    async fn initialize(
        &self,
        exchange: &Exchange,
        is_replayed: bool,
    ) -> Result<(Option<Arc<Opened>>, Response), Failure> {
        let sent = self.send(exchange, &Opened::default()).await;
        let response = sent.or_else(|it| pass_on(exchange, it))?;
        let opened = response.message().filter(|it| !it.is_error()).map(|result| {
            let version = result.get("protocolVersion").as_str();
            let version = version.and_then(|it| HeaderValue::try_from(&*it).ok());
            let id = response.headers.get(SESSION).cloned();
            Arc::new(Opened { id, version, is_replayed, ..Opened::default() })
        });
        Ok((opened, response))
    }

    async fn send(&self, exchange: &Exchange, opened: &Opened) -> Result<Response, Failure> {
        let (method, last_event) = match exchange.intent {
            Intent::Send(_) => (Method::POST, None),
            Intent::Listen => (Method::GET, headers::where_to_listen_from(exchange, opened)),
            Intent::Close => (Method::DELETE, None),
        };
        let request = headers::request(exchange, opened, method, last_event);
        let (head, body) = self.http.clone().oneshot(request).await?.into_parts();
        let mut place = Place::default();
        let frame = match exchange.message() {
            Some(_) if head.status == StatusCode::ACCEPTED && is_answered_elsewhere(exchange) => {
                Default::default()
            }
            Some(request) if request.is_request() => {
                let read = read(exchange, &head.headers, body, &self.blanking, &mut place).await;
                self.finish(exchange, opened, read, place).await?
            }
            None if matches!(exchange.intent, Intent::Listen) => {
                exchange.pass(Default::default()).await;
                let read = read(exchange, &head.headers, body, &self.blanking, &mut place);
                let ending = opened.replaced.run_until_cancelled(read).await;
                let last_event = &mut *lock(&opened.last_event);
                *last_event = place.last_event.or(last_event.take());
                ending.unwrap_or_else(|| Err(cut()))?.unwrap_or_default()
            }
            _ => Default::default(),
        };
        Ok(Response { frame, headers: head.headers, ..Response::default() }
            .with_status(head.status))
    }

    /// Follows a request's stream to its response, from one connection to the next.
    async fn finish(
        &self,
        exchange: &Exchange,
        opened: &Opened,
        mut ending: reading::Ending,
        mut place: Place,
    ) -> Result<Frame, Failure> {
        let (mut tries, mut hint) = (0, None);
        loop {
            let is_orderly = ending.is_ok();
            let lost = match ending {
                Ok(Some(frame)) => return Ok(frame),
                Ok(None) => cut(),
                // To ask again is surer than to resume.
                Err(it) if it.kind() != Kind::Unreachable || exchange.effect != Effect::Once => {
                    return Err(it.with_delivery(Delivery::PossiblyExecuted));
                }
                Err(failure) => failure.with_delivery(Delivery::PossiblyExecuted),
            };
            let is_modern = exchange.message().is_some_and(|it| it.modern_version().is_some());
            if place.last_event.is_none() || is_modern || tries == TRIES_TO_RESUME {
                return Err(lost);
            }
            let Caller { head, session, .. } = &exchange.caller;
            let can_poll = head.is_some() && session.number != 0 && !exchange.is_own;
            match place.last_event.clone().zip(place.retry).filter(|_| is_orderly && can_poll) {
                // The server wants no connection held open, so the client does the waiting.
                Some(pause) if !exchange.message().is_some_and(|it| it.is(INITIALIZE)) => {
                    exchange.flight.iter().for_each(|it| it.note_interrupted());
                    exchange.pass(Frame { pause: Some(pause), ..Frame::default() }).await;
                    // Once that frame has been taken, this call is not polled until the client is back.
                    _ = exchange.caller.sink.reserve().await;
                }
                _ => {
                    let asked_for = place.retry.max(hint.take()).unwrap_or_default();
                    sleep(asked_for.max(SHORTEST_WAIT + BACKOFF * tries)).await;
                }
            }
            let request = headers::request(exchange, opened, Method::GET, place.last_event.clone());
            ending = match self.http.clone().oneshot(request).await.map(http::Response::into_parts)
            {
                Ok((head, body)) => {
                    read(exchange, &head.headers, body, &self.blanking, &mut place).await
                }
                Err(it) if it.category() == Category::Transient => {
                    hint = it.retry_after().map(|it| it.min(MOST_WAITED));
                    Err(lost)
                }
                Err(_) => return Err(lost),
            };
            tries = if ending.is_ok() { 0 } else { tries + 1 };
        }
    }
}

impl Service<Exchange> for RemoteServer {
    type Response = Response;
    type Error = Failure;
    type Future = BoxFuture<'static, Result<Response, Failure>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, exchange: Exchange) -> Self::Future {
        Box::pin(self.clone().exchange(exchange))
    }
}

fn adopted(exchange: &Exchange) -> Arc<Opened> {
    Arc::new(Opened { id: exchange.caller.session.adopted.clone(), ..Opened::default() })
}

/// The deprecated transport answers on its standing stream, and names its session in the URL.
/// In any other, a bare 202 to a request is an answer that never comes.
fn is_answered_elsewhere(exchange: &Exchange) -> bool {
    let is_modern = exchange.message().is_some_and(|it| it.modern_version().is_some());
    let head = exchange.caller.head.as_ref().filter(|_| !is_modern);
    head.is_some_and(|it| {
        !it.headers.contains_key(SESSION) && (it.uri.path() != "/" || it.uri.query().is_some())
    })
}

fn cut() -> Failure {
    Failure::new(Kind::Unreachable).with_message("the server ended its stream without an answer")
}

/// The specification says 404. Servers that copy the SDKs' examples say 400.
fn is_expired(failure: &Failure) -> bool {
    let Some(reply) = failure.find_source::<Reply>() else { return false };
    let words = failure.message().unwrap_or_default().to_lowercase();
    match reply.status() {
        StatusCode::NOT_FOUND => true,
        StatusCode::BAD_REQUEST => words.contains("session") || words.contains("not initialized"),
        _ => false,
    }
}

/// A refusal that belongs to the protocol is the server's answer, and is for the client to act on.
fn pass_on(exchange: &Exchange, failure: Failure) -> Result<Response, Failure> {
    let is_in_doubt =
        exchange.effect != Effect::Repeatable && failure.delivery() == Delivery::PossiblyExecuted;
    let is_refusal =
        matches!(failure.kind(), Kind::InvalidRequest | Kind::NotFound) && !is_in_doubt;
    let Some(reply) = failure.find_source::<Reply>().filter(|_| is_refusal) else {
        return Err(failure);
    };
    let said = RpcMessage::parse(gather::trim(reply.body())).filter(RpcMessage::is_error);
    let is_request = exchange.message().is_some_and(RpcMessage::is_request);
    let is_of_session = exchange.caller.session.adopted.is_some() && is_expired(&failure);
    if said.is_none() && is_request && !is_of_session {
        return Err(failure);
    }
    let id = exchange.message().filter(|_| is_request).and_then(RpcMessage::id);
    let ours = || RpcMessage::error_for(id, -32600, failure.message().unwrap_or_default());
    let response =
        Response { headers: reply.headers().clone(), ..said.unwrap_or_else(ours).into() };
    Ok(response.with_status(reply.status()))
}

type Received = Result<http::Response<Body>, Failure>;
