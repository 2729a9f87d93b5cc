//! Serves clients over streamable HTTP. Each keeps the id of its session, whatever becomes of the server's.

use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::header::{ALLOW, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderValue, Method, Request, StatusCode};
use tokio::sync::mpsc;
use tower::Service;
use tower_belay::{Failure, Run};

use super::events::as_event;
use crate::mcp::calls::Ongoing;
use crate::mcp::exchange::{Caller, Exchange, Frame, Intent, Response};
use crate::mcp::gather;
use crate::mcp::layer::Mcp;
use crate::mcp::message::{INITIALIZE, RpcMessage};
use crate::mcp::remote::SESSION;
use crate::mcp::session::Session;
use crate::model::{Owner, remember_run};
use crate::wire::{Body, Replay, lock};

/// Begins the id of a session that no server knows of.
const OURS: &str = "belay-";

impl Service<Request<Replay>> for Mcp {
    type Response = http::Response<Body>;
    type Error = Failure;
    type Future = BoxFuture<'static, Result<Self::Response, Failure>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<Replay>) -> Self::Future {
        remember_run(&mut request);
        Box::pin(self.clone().respond(request).map(Ok))
    }
}

impl Mcp {
    async fn respond(self, request: Request<Replay>) -> http::Response<Body> {
        let ((head, body), limit) = (request.into_parts(), self.0.settings.max_message);
        let Some(text) = body.bytes().filter(|it| it.len() <= limit).map(gather::trim) else {
            let outline = body.bytes().and_then(|it| gather::outline(it));
            let refusal = Response::from(gather::refusal(outline.as_ref(), limit));
            return whole(refusal.with_status(StatusCode::PAYLOAD_TOO_LARGE), false);
        };
        let message = RpcMessage::parse(text.clone());
        let initializes = message.as_ref().is_some_and(|it| it.is(INITIALIZE));
        let is_request = message.as_ref().is_some_and(RpcMessage::is_request);
        let (owner, id) =
            (head.extensions.get::<Owner>().cloned(), head.headers.get(SESSION).cloned());
        let session = match id.as_ref().filter(|_| !initializes) {
            Some(id) => self.find_session(id, owner.as_ref(), &head),
            None if initializes => Some(Arc::new(self.new_session().lasting(None))),
            None => Some(Arc::new(self.new_session())),
        };
        let Some(session) = session else {
            return whole(refusal(StatusCode::NOT_FOUND, "there is no such session"), false);
        };

        if let Some(paused) = self.resume(&session, &head) {
            return self.stream(&session, Frame::default(), paused);
        }
        let (sink, mut frames) = mpsc::channel(1);
        let caller = Caller { session: session.clone(), sink, head: Some(Arc::new(head)) };
        let mut work = Run::carry(self.clone().work(caller, message.ok_or(text))).boxed();
        if initializes {
            // Its head has to wait for the session's id.
            drop(frames);
            let mut response = work.await;
            // A stateless server gives no id, but without one we cannot tell which call a client cancels.
            let ours = || response.message().filter(|it| !it.is_error()).map(|_| new_id(OURS));
            if let Some(id) = response.headers.get(SESSION).cloned().or_else(ours) {
                response.headers.insert(SESSION, self.keep_session(id, owner, session));
            }
            return whole(response, true);
        }
        let mut response = tokio::select! {
            biased;
            response = &mut work => match frames.try_recv() {
                Ok(first) => self.stream(&session, first, Ongoing { frames, work: std::future::ready(response).boxed() }),
                Err(_) => whole(response, is_request),
            },
            Some(first) = frames.recv() => self.stream(&session, first, Ongoing { frames, work }),
        };
        response.headers_mut().remove(SESSION);
        if let Some(id) = id.filter(|_| response.status().is_success()) {
            response.headers_mut().insert(SESSION, id);
        }
        response
    }

    async fn work(self, caller: Caller, message: Result<RpcMessage, Bytes>) -> Response {
        let method = caller.head.as_ref().map(|it| it.method.clone()).unwrap_or_default();
        let result = match (method, message) {
            (Method::POST, Ok(message)) => self.0.take_message(&caller, message).await,
            (Method::POST, Err(text)) => self.0.take(&caller, text).await,
            (Method::GET, _) => self.0.listen(&Exchange::new(Intent::Listen, &caller)).await,
            (Method::DELETE, _) => self.0.close(&caller).await,
            _ => {
                let mut refusal = refusal(StatusCode::METHOD_NOT_ALLOWED, "MCP has no such method");
                refusal.headers.insert(ALLOW, HeaderValue::from_static("GET, POST, DELETE"));
                Ok(refusal)
            }
        };
        result.unwrap_or_else(|failure| {
            let mut response = refusal(StatusCode::BAD_GATEWAY, &failure.to_string());
            response.labels.insert(failure);
            response
        })
    }

    /// `None` if it is somebody else's. One that we do not know may be from before our own restart.
    fn find_session(
        &self,
        id: &HeaderValue,
        owner: Option<&Owner>,
        head: &Parts,
    ) -> Option<Arc<Session>> {
        let (mut known, mut adopted) =
            (lock(&self.0.memory.sessions), lock(&self.0.memory.adopted));
        let sessions = if known.contains_key(id) { &mut known } else { &mut adopted };
        if !sessions.contains_key(id) {
            let servers_id = (!id.as_bytes().starts_with(OURS.as_bytes())).then(|| id.clone());
            let session = Arc::new(self.new_session().lasting(servers_id));
            sessions.insert(id.clone(), (owner.cloned(), session));
        }
        let (_, session) = sessions.get(id).filter(|it| it.0.as_ref() == owner)?.clone();
        if head.method == Method::DELETE {
            sessions.remove(id);
        }
        Some(session)
    }

    /// Gives the id that the client is to use: the server's, unless another server has given it out too.
    fn keep_session(
        &self,
        mut id: HeaderValue,
        owner: Option<Owner>,
        session: Arc<Session>,
    ) -> HeaderValue {
        let mut sessions = lock(&self.0.memory.sessions);
        if sessions.contains_key(&id) {
            id = new_id("");
        }
        sessions.insert(id.clone(), (owner, session));
        id
    }
}

fn new_id(prefix: &str) -> HeaderValue {
    format!("{prefix}{:032x}", rand::random::<u128>()).try_into().expect("it is ASCII")
}

fn refusal(status: StatusCode, why: &str) -> Response {
    Response::from(RpcMessage::error_for(None, -32600, &format!("belay: {why}")))
        .with_status(status)
}

fn whole(response: Response, is_request: bool) -> http::Response<Body> {
    let Response { frame, status, mut headers, labels, .. } = response;
    // A request that has been cancelled gets a stream with nothing in it.
    let is_stream =
        frame.event.is_some() || (is_request && frame.message.is_none() && status.is_none());
    let (media, body) = match &frame.message {
        _ if is_stream => (Some("text/event-stream"), as_event(frame)),
        Some(message) => (Some("application/json"), message.text().clone()),
        None => (None, Bytes::new()),
    };
    [CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE].iter().for_each(|it| _ = headers.remove(it));
    headers.extend(media.map(|it| (CONTENT_TYPE, HeaderValue::from_static(it))));
    let (mut head, body) = http::Response::new(Body::from(body)).into_parts();
    let usual = if media.is_some() { StatusCode::OK } else { StatusCode::ACCEPTED };
    (head.status, head.headers, head.extensions) = (status.unwrap_or(usual), headers, labels);
    http::Response::from_parts(head, body)
}
