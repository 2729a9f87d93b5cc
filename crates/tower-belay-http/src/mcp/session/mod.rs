//! One client's connection: its calls in flight, the questions put to it, and how it was set up.

mod flight;
mod questions;
mod setup;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use http::HeaderValue;
use tokio_util::sync::CancellationToken;

pub(super) use self::flight::Flight;
use self::questions::Questions;
use self::setup::Setup;
use super::message::{INITIALIZED, Id, RpcMessage, id_of};
use super::tools::Tools;
use crate::wire::lock;

pub(super) struct Session {
    pub(super) tools: Arc<Tools>,
    /// The most bytes in one message.
    pub(super) max_message: usize,
    /// The id of a session that we did not see begin, and so cannot open again.
    pub(super) adopted: Option<HeaderValue>,
    /// Tells it from the other sessions, unless it lasts for only one request.
    pub(super) number: u64,
    pub(super) setup: Mutex<Setup>,
    pub(super) initialized: CancellationToken,
    /// The replica that holds its state.
    pub(super) home: Mutex<Option<Arc<str>>>,
    links: Mutex<HashMap<Arc<str>, Arc<Link>>>,
    flights: Mutex<Flights>,
    questions: Mutex<Questions>,
}

#[derive(Default)]
struct Flights {
    by_id: HashMap<Id, Arc<Flight>>,
    by_token: HashMap<Id, Arc<Flight>>,
}

/// The session as one remote server knows it. It is locked during a handshake.
pub(super) type Link = tokio::sync::Mutex<Option<Arc<Opened>>>;

#[derive(Default)]
pub(super) struct Opened {
    pub(super) id: Option<HeaderValue>,
    pub(super) version: Option<HeaderValue>,
    /// The client's own ids of events are from another session.
    pub(super) is_replayed: bool,
    /// The latest event on its standing stream.
    pub(super) last_event: Mutex<Option<HeaderValue>>,
    pub(super) replaced: CancellationToken,
}

/// A request's place among those in flight.
pub(super) struct Registered<'a> {
    session: &'a Session,
    keys: [Option<Id>; 2],
    pub(super) flight: Arc<Flight>,
}

impl Session {
    pub(super) fn new(tools: Arc<Tools>, max_message: usize) -> Self {
        let (setup, initialized, home, links, flights, questions) = Default::default();
        let (adopted, number) = (None, 0);
        Self {
            tools,
            max_message,
            adopted,
            number,
            setup,
            initialized,
            home,
            links,
            flights,
            questions,
        }
    }

    /// For a session that outlasts a request.
    pub(super) fn lasting(self, adopted: Option<HeaderValue>) -> Self {
        Self { adopted, number: rand::random(), ..self }
    }

    pub(super) fn link(&self, server: &Arc<str>) -> Arc<Link> {
        lock(&self.links).entry(server.clone()).or_default().clone()
    }

    pub(super) fn register(&self, request: &RpcMessage) -> Registered<'_> {
        let mut flights = lock(&self.flights);
        let id = request.id().filter(|id| !flights.by_id.contains_key(*id)).cloned();
        let token = id_of(request.get("_meta").get("progressToken"));
        let token = token.filter(|token| !flights.by_token.contains_key(token));
        let flight = Arc::new(Flight::new(id.is_none()));
        flights.by_id.extend(id.clone().map(|id| (id, flight.clone())));
        flights.by_token.extend(token.clone().map(|token| (token, flight.clone())));
        Registered { session: self, keys: [id, token], flight }
    }

    pub(super) fn flight(&self, id: &Id) -> Option<Arc<Flight>> {
        lock(&self.flights).by_id.get(id).cloned()
    }

    /// Takes note of what the client has set up, once a server has accepted it.
    pub(super) fn remember(&self, message: &RpcMessage) {
        lock(&self.setup).remember(message);
        if message.is(INITIALIZED) {
            self.initialized.cancel();
        }
    }

    /// Takes note of a server's request or notification, and gives what the client is to get of it.
    pub(super) fn hear(&self, server: &Arc<str>, message: RpcMessage) -> Option<RpcMessage> {
        if message.is_request() {
            let waiting = Vec::from_iter(lock(&self.flights).by_id.values().map(Arc::downgrade));
            return Some(lock(&self.questions).open(server, message, waiting));
        }
        if let Some(id) = message.cancels() {
            let known_as = lock(&self.questions).withdraw(server, &id).filter(|it| *it != id);
            return Some(known_as.map_or(message.clone(), |it| message.cancelling(&it)));
        }
        let is_news = match message.method().unwrap_or_default() {
            "notifications/progress" => {
                let [token, value] = message.body().pick(["progressToken", "progress"]);
                let flight =
                    id_of(token).and_then(|it| lock(&self.flights).by_token.get(&it).cloned());
                flight.is_none_or(|it| it.note_progress(value.as_f64()))
            }
            "notifications/subscriptions/acknowledged" => {
                let id = message.get("_meta").get("io.modelcontextprotocol/subscriptionId");
                id_of(id).and_then(|id| self.flight(&id)).is_none_or(|it| it.note_acknowledged())
            }
            "notifications/tools/list_changed" => {
                self.tools.note_change();
                true
            }
            _ => true,
        };
        is_news.then_some(message)
    }

    /// The server that is to get the client's answer, if it is known, and the answer under that server's
    /// id. `None` if whoever asked has gone.
    pub(super) fn answer(&self, answer: RpcMessage) -> Option<(Option<Arc<str>>, RpcMessage)> {
        lock(&self.questions).answer(answer)
    }

    /// For a server that has lost its state. The client is to get the cancellations.
    pub(super) fn abandon_questions(&self, server: &str) -> Vec<RpcMessage> {
        lock(&self.questions).abandon(server)
    }

    /// Whether any request is in flight, other than a subscription that has begun.
    pub(super) fn has_work(&self) -> bool {
        lock(&self.flights).by_id.values().any(|it| !it.is_acknowledged())
    }

    /// Whether a call is waiting for the client.
    pub(super) fn is_asking(&self) -> bool {
        lock(&self.questions).holds_up_a_call()
    }
}

impl Drop for Registered<'_> {
    fn drop(&mut self) {
        let (mut flights, [id, token]) = (lock(&self.session.flights), &self.keys);
        id.as_ref().map(|id| flights.by_id.remove(id));
        token.as_ref().map(|token| flights.by_token.remove(token));
    }
}
