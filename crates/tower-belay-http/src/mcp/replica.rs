//! One server's settings, and each attempt that is made on it.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::FutureExt;
use http::StatusCode;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Layer, Service, ServiceExt, service_fn};
use tower_belay::admission::AdmissionHandle;
use tower_belay::breaker::BreakerHandle;
use tower_belay::stack::StackLayer;
use tower_belay::{
    Delivery, Effect, Events, Failure, Kind, Meter, RetryLayer, Stack, Stop, TimeoutLayer,
};

use super::exchange::{Exchange, Intent, Response};
use super::judgement::failure_of;
use super::message::{RpcMessage, own_id};
use crate::dialect::shorten;
use crate::model::records::in_background;

/// For a server that turns a request down. Many clients give up after a minute, and would not learn why.
pub(super) const MOST_WAITED: Duration = Duration::from_secs(20);

/// The standard stack, as it is typed for an MCP server.
pub type McpStack = Stack<Exchange, Response>;

pub(super) type Sender = BoxCloneSyncService<Exchange, Response, Failure>;

/// One of an [`McpLayer`](super::McpLayer)'s servers: its name and settings. Clones share one breaker.
#[derive(Clone)]
#[must_use]
pub struct Replica {
    pub(super) name: Arc<str>,
    timeout: Duration,
    stack: McpStack,
    call_price: Option<u64>,
    layer: Arc<OnceLock<StackLayer<Exchange, Response>>>,
}

/// A replica over its server.
#[derive(Clone)]
pub(super) struct Reached {
    pub(super) name: Arc<str>,
    /// For calls to tools, and for other requests.
    pub(super) charged: Sender,
    pub(super) protected: Sender,
    /// For notifications and answers. A queue could hold them behind the very call that waits for them.
    pub(super) retried: Sender,
    /// For what has no end that could be waited for.
    pub(super) bare: Sender,
}

/// A JSON-RPC error that was worth another try. The client gets the last one as it came.
#[derive(Debug, thiserror::Error)]
#[error("code {}", String::from_utf8_lossy(.0.get("code").text()))]
pub(super) struct Said(pub(super) RpcMessage, pub(super) Option<StatusCode>);

impl Replica {
    /// A server with the settings of [`Stack::new`], and ten minutes for an attempt.
    pub fn new(name: impl Into<Arc<str>>) -> Self {
        let (name, timeout) = (name.into(), Duration::from_mins(10));
        Self { name, timeout, stack: Stack::new(effect), call_price: None, layer: Arc::default() }
    }

    /// How long an attempt may go without an answer or progress. Time that the client takes over the
    /// server's questions is not counted.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Changes the stack's settings, except for its effect and its timeout.
    pub fn stack(self, change: impl FnOnce(McpStack) -> McpStack) -> Self {
        Self { stack: change(self.stack), layer: Arc::default(), ..self }
    }

    /// Charges each attempt at a tool's call to the current run, if there is one.
    pub fn call_price(self, price: u64) -> Self {
        Self { call_price: Some(price), ..self }
    }

    /// Says where its attempts are reported.
    pub fn events(self, events: Events) -> Self {
        self.stack(|stack| stack.events(events))
    }

    /// Goes on with `earlier`'s [breaker, pause and queue](Stack::continuing).
    pub fn continuing(self, earlier: &Self) -> Self {
        self.stack(|stack| stack.continuing(earlier.layer()))
    }

    /// Its breaker. Take it once the replica is configured.
    pub fn breaker(&self) -> BreakerHandle {
        self.layer().breaker()
    }

    /// Its limits, if it has any. Take them as you would its breaker.
    pub fn admission(&self) -> Option<AdmissionHandle> {
        self.layer().admission()
    }

    fn layer(&self) -> &StackLayer<Exchange, Response> {
        self.layer.get_or_init(|| self.own_stack().named(self.name.clone()))
    }

    fn own_stack(&self) -> McpStack {
        self.stack.clone().effect(effect).timeout(Duration::MAX)
    }

    pub(super) fn over<S>(&self, server: S) -> Reached
    where
        S: Service<Exchange, Response = Response, Error: Into<BoxError>, Future: Send>,
        S: Clone + Send + Sync + 'static,
    {
        let (name, timeout) = (self.name.clone(), self.timeout);
        let named = move |exchange| Exchange { server: name.clone(), ..exchange };
        let bare = Sender::new(server.map_request(named).map_err(|it| Failure::from(it.into())));
        let retried = (RetryLayer::new(effect), TimeoutLayer::new(timeout)).layer(bare.clone());
        let server = bare.clone();
        let attempts = service_fn(move |exchange| attempt(server.clone(), exchange, timeout));
        let priced = self.call_price.map(|price| {
            let stack = self.own_stack().meter(Meter::per_call(price).optional());
            stack.continuing(self.layer()).named(self.name.clone())
        });
        Reached {
            charged: Sender::new(priced.as_ref().unwrap_or(self.layer()).layer(attempts.clone())),
            name: self.name.clone(),
            protected: Sender::new(self.layer().layer(attempts)),
            retried: Sender::new(retried),
            bare,
        }
    }
}

impl<T: Into<Arc<str>>> From<T> for Replica {
    fn from(name: T) -> Self {
        Self::new(name)
    }
}

impl std::fmt::Debug for Replica {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Replica").field("name", &self.name).finish_non_exhaustive()
    }
}

pub(super) fn effect(exchange: &Exchange) -> Effect {
    exchange.effect.clone()
}

async fn attempt(
    server: Sender,
    mut exchange: Exchange,
    timeout: Duration,
) -> Result<Response, Failure> {
    let (Some(flight), Some(request)) = (exchange.flight.clone(), exchange.message().cloned())
    else {
        return server.oneshot(exchange).await;
    };
    if flight.cancelled.is_cancelled() {
        return Err(Failure::new(Kind::InvalidRequest).with_delivery(Delivery::NotSent));
    }
    let hint = exchange.hint.clone();
    if let Some(hint) = &hint {
        hint.check(&server, &exchange, &request).await?;
    }
    let (is_first, timeout) = (flight.begin_attempt(), exchange.timeout.unwrap_or(timeout));
    // Whatever a server still says of an earlier attempt must not be taken for this one's answer.
    if !is_first || flight.shares_id {
        exchange.intent = Intent::Send(request.with_id(&own_id()));
    }
    exchange.patience =
        Some(exchange.patience.filter(|_| is_first).unwrap_or(timeout).min(timeout));

    let mut unfinished = Unfinished::new(&server, &exchange);
    let (max_time, is_write) = (exchange.max_time, exchange.effect != Effect::Repeatable);
    let unless_unsent =
        |it: Failure| if flight.may_have_run() { it } else { it.with_delivery(Delivery::NotSent) };
    let result = tokio::select! {
        biased;
        // To end so, and not be dropped, gives the doubt its cause and its tool.
        () = flight.cancelled.cancelled(), if is_write => {
            unfinished.cancel(|id| Some(flight.cancellation()?.cancelling(id)));
            let cancelled = Failure::new(Kind::Unknown).with_message("the client cancelled it");
            Err(unless_unsent(cancelled.only_this_request()))
        }
        result = server.oneshot(exchange) => result,
        failure = flight.time_out(timeout, max_time) => {
            unfinished.cancel(|id| Some(RpcMessage::cancellation(id, "timed out")));
            Err(unless_unsent(failure))
        }
    };
    unfinished.finish();
    let result = result.and_then(|response| judge(response, &request));
    let is_turned_down = |it: &Failure| it.delivery() != Delivery::PossiblyExecuted;
    flight.set_may_have_run(!result.as_ref().is_err_and(is_turned_down));
    let result = result.map_err(|failure| {
        hint.iter().for_each(|it| it.note(!is_turned_down(&failure)));
        let waited = flight.age().saturating_add(failure.retry_after().unwrap_or_default());
        let is_too_late =
            is_turned_down(&failure) && failure.stop().is_none() && waited > MOST_WAITED;
        if is_too_late { failure.with_stop(Stop::WaitTooLong) } else { failure }
    });
    // Whoever is to look into a doubt has to know the tool.
    let Some(tool) = request.tool() else { return result };
    result.map_err(|failure| {
        let why = failure.message().map(|it| format!("{it}, ")).unwrap_or_default();
        failure.with_message(format!("{why}in a call to {}", shorten(tool.into())))
    })
}

fn judge(mut response: Response, request: &RpcMessage) -> Result<Response, Failure> {
    let Some((mut message, id)) = response.frame.message.clone().zip(request.id()) else {
        return Ok(response);
    };
    if message.id() != Some(id) {
        message = message.with_id(id);
        // It is still an event, though its text is no longer the server's.
        response.frame.event.iter_mut().for_each(bytes::Bytes::clear);
        response.frame.message = Some(message.clone());
    }
    let [code, text] = message.body().pick(["code", "message"]);
    let failure = code.as_f64().filter(|_| message.is_error());
    let failure = failure.map(|code| failure_of(code as i64, &text.as_str().unwrap_or_default()));
    let is_refused = response.status.is_some_and(|it| it.is_client_error());
    match failure.filter(|it| it.kind() == Kind::ServerError && !is_refused) {
        Some(failure) => Err(failure.with_source(Said(message, response.status))),
        None => Ok(response),
    }
}

/// A request that a server is at work on. If the client cancels it, the server is told.
pub(super) struct Unfinished(Option<(Sender, Exchange)>);

impl Unfinished {
    pub(super) fn new(server: &Sender, exchange: &Exchange) -> Self {
        Self(Some((server.clone(), exchange.clone())))
    }

    pub(super) fn finish(&mut self) {
        self.0 = None;
    }

    fn cancel(
        &mut self,
        write: impl FnOnce(&super::message::Id) -> Option<RpcMessage>,
    ) -> Option<()> {
        let (server, exchange) = self.0.take()?;
        exchange.flight.as_ref().filter(|it| it.may_have_run())?;
        let cancellation = exchange.beside(write(exchange.message()?.id()?)?);
        let sending = tokio::time::timeout(Duration::from_secs(30), server.oneshot(cancellation));
        in_background(sending.boxed());
        Some(())
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        let flight = self.0.as_ref().and_then(|(_, exchange)| exchange.flight.clone());
        self.cancel(|id| Some(flight?.cancellation()?.cancelling(id)));
    }
}
