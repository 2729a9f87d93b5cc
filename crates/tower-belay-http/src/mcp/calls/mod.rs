//! What the layer does with each of a client's messages.

mod doubts;
mod listening;
mod loops;
mod memory;
mod pins;
mod requests;
mod settings;
mod tool_calls;
mod under_way;
mod words;

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;
use http::StatusCode;
use tower::ServiceExt;
use tower_belay::{Effect, Failure};

pub(super) use self::memory::{Memory, Ongoing};
pub(super) use self::settings::Settings;
use super::exchange::{Caller, Exchange, Intent, Response};
use super::judgement::effect_of;
use super::message::{RpcMessage, is_json, members};
use super::replica::Reached;
use crate::wire::lock;

const LARGEST_BATCH: usize = 1_024;

/// A layer over its servers.
pub(super) struct Calls {
    pub(super) settings: Settings,
    pub(super) memory: Arc<Memory>,
    pub(super) replicas: Vec<Reached>,
}

impl Calls {
    /// Only a message that is no request can end in a failure. A request is told of its own.
    pub(super) async fn take(&self, caller: &Caller, text: Bytes) -> Result<Response, Failure> {
        let Some(batch) = members(&text) else { return self.take_one(caller, text).await };
        if !(1..=LARGEST_BATCH).contains(&batch.len()) {
            return Ok(invalid(-32600, &format!("a batch has 1 to {LARGEST_BATCH} messages")));
        }
        // Each gives up its turn at once, so that the server's next response can be read.
        let take = async |text| self.take_one(caller, text).await.ok()?.frame.message;
        let responses =
            Vec::from_iter(join_all(batch.into_iter().map(take)).await.into_iter().flatten());
        Ok(if responses.is_empty() {
            Response::default()
        } else {
            RpcMessage::batch(&responses).into()
        })
    }

    async fn take_one(&self, caller: &Caller, text: Bytes) -> Result<Response, Failure> {
        match RpcMessage::parse(text.clone()) {
            Some(message) => self.take_message(caller, message).await,
            None if is_json(&text) => Ok(invalid(-32600, "the message is not JSON-RPC")),
            None => Ok(invalid(-32700, "the message is not JSON")),
        }
    }

    pub(super) async fn take_message(
        &self,
        caller: &Caller,
        message: RpcMessage,
    ) -> Result<Response, Failure> {
        let session = &caller.session;
        if message.is_request() {
            return Ok(self.answer(caller, &message).await);
        }
        if let Some(flight) = message.cancels().and_then(|id| session.flight(&id)) {
            flight.cancel(message);
            return Ok(Response::default());
        }
        let routed =
            if message.is_response() { session.answer(message) } else { Some((None, message)) };
        let Some((asker, message)) = routed else { return Ok(Response::default()) };
        let server = self.starting_with(asker.or_else(|| lock(&session.home).clone())).next();
        let effect = message.method().map_or(Effect::Repeatable, effect_of);
        let exchange = Exchange { effect, ..Exchange::new(Intent::Send(message.clone()), caller) };
        let result = server.expect("there is one at least").retried.clone().oneshot(exchange).await;
        // Whatever has become of this server, the next one has to be told.
        session.remember(&message);
        result
    }

    /// Ends the client's session on every server, and gives the response of its own.
    pub(super) async fn close(&self, caller: &Caller) -> Result<Response, Failure> {
        let close = |it: &Reached| it.bare.clone().oneshot(Exchange::new(Intent::Close, caller));
        let home = lock(&caller.session.home).clone();
        join_all(Vec::from_iter(self.starting_with(home).map(close))).await.swap_remove(0)
    }

    /// Every replica, in its usual order, except that `first` is.
    fn starting_with(&self, first: Option<Arc<str>>) -> impl Iterator<Item = &Reached> {
        let at = first.and_then(|first| self.replicas.iter().position(|it| it.name == first));
        let (before, rest) = self.replicas.split_at(at.unwrap_or(0));
        rest[..1].iter().chain(before).chain(&rest[1..])
    }
}

fn invalid(code: i64, why: &str) -> Response {
    Response::from(RpcMessage::error_for(None, code, &format!("belay: {why}")))
        .with_status(StatusCode::BAD_REQUEST)
}
