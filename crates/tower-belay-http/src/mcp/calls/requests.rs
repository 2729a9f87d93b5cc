//! Takes a request through the replicas, and gives it a response whatever happens.

use std::sync::atomic::Ordering::Relaxed;

use tower::{Layer, ServiceExt};
use tower_belay::{
    BudgetLayer, Delivery, Effect, Events, Failure, FallbackLayer, Kind, Outcome, Stop,
};

use super::{Calls, words};
use crate::mcp::exchange::{Caller, Exchange, Intent, PATIENCE_FOR_A_READ, Response};
use crate::mcp::judgement::effect_of;
use crate::mcp::message::{CALL, INITIALIZE, LISTEN, RpcMessage};
use crate::mcp::replica::{self, Reached, Said};
use crate::wire::lock;

impl Calls {
    pub(super) async fn answer(&self, caller: &Caller, request: &RpcMessage) -> Response {
        let registered = caller.session.register(request);
        let (flight, method) = (&registered.flight, request.method().unwrap_or_default());
        let mut exchange = Exchange {
            flight: Some(flight.clone()),
            effect: effect_of(method),
            max_time: self.settings.max_time,
            ..Exchange::new(Intent::Send(request.clone()), caller)
        };
        let work = async {
            match method {
                CALL => self.call_tool(&mut exchange, request).await,
                LISTEN => self.listen(&exchange).await,
                _ => self.ask(exchange.clone(), request).await,
            }
        };
        let result = tokio::select! {
            biased;
            result = work => Some(result),
            () = flight.cancelled.cancelled() => None,
            () = self.memory.stopping.cancelled() => None,
        };
        if flight.cancelled.is_cancelled() {
            self.note_cancelled(&exchange, request).await;
            return Response::default();
        }
        let result = result.unwrap_or_else(|| {
            let cut = Failure::new(Kind::Unreachable).with_message("belay is shutting down");
            Err(match (flight.may_have_run(), &exchange.effect) {
                (false, _) => cut.with_delivery(Delivery::NotSent),
                (true, Effect::Repeatable) => cut,
                (true, _) => cut.with_stop(Stop::OutcomeUnknown),
            })
        });
        result.unwrap_or_else(|failure| {
            let mut response = match failure.find_source() {
                Some(Said(error, status)) => Response { status: *status, ..error.clone().into() },
                None => words::explain(&exchange, request, &failure, self.settings.doubt_lasts),
            };
            response.labels.insert(failure);
            response
        })
    }

    /// For any request but a tool's call. It counts against no budget.
    pub(super) async fn ask(
        &self,
        mut exchange: Exchange,
        request: &RpcMessage,
    ) -> Result<Response, Failure> {
        let (session, changes) = (exchange.caller.session.clone(), self.memory.tools.changes());
        let is_quick = request.method().is_some_and(|it| it == "ping" || it.ends_with("/list"));
        exchange.patience = is_quick.then_some(PATIENCE_FOR_A_READ);
        let is_clients_list = request.is("tools/list") && !exchange.is_own;
        let response = self.send(exchange, request, self.settings.events.clone(), false).await?;
        if let Some(result) = response.message().filter(|it| !it.is_error()) {
            session.remember(request);
            if is_clients_list {
                self.memory.tools.learn(result.body(), changes);
            }
        }
        Ok(response)
    }

    pub(super) async fn send(
        &self,
        exchange: Exchange,
        request: &RpcMessage,
        events: Events,
        is_counted: bool,
    ) -> Result<Response, Failure> {
        let (session, has_others) = (exchange.caller.session.clone(), self.replicas.len() > 1);
        let pinned = has_others.then(|| self.memory.pins.find(request)).flatten();
        let mut replicas = self.starting_with(pinned.clone().or_else(|| self.home_of(&exchange)));
        let sender = |it: &Reached| if is_counted { &it.charged } else { &it.protected }.clone();
        let first = replicas.next().expect("there is one at least");
        let chain = FallbackLayer::new(replica::effect, &*first.name).events(events.clone());
        let chain = self.settings.hedge.into_iter().fold(chain, FallbackLayer::hedge);
        let chain = (replicas.filter(|_| pinned.is_none()))
            .fold(chain, |chain, it| chain.then(&*it.name, sender(it)))
            .layer(sender(first));

        let makes_state = request.is(INITIALIZE) || exchange.effect != Effect::Repeatable;
        let Outcome { value: mut response, provenance, .. } = match is_counted {
            true => {
                let budget = BudgetLayer::new().optional().only_sent().events(events);
                budget.layer(chain).oneshot(exchange).await?
            }
            false => chain.oneshot(exchange).await?,
        };
        if let Some(message) = response.message().filter(|_| has_others) {
            self.memory.pins.note(message, provenance.source());
            if makes_state && pinned.is_none() {
                *lock(&session.home) = Some(provenance.source().into());
            }
        }
        response.labels.insert(provenance);
        Ok(response)
    }

    /// A session stays where its state is. What has none takes its turn in the pool.
    pub(super) fn home_of(&self, exchange: &Exchange) -> Option<std::sync::Arc<str>> {
        let session = &exchange.caller.session;
        lock(&session.home).clone().or_else(|| {
            let pooled = self.settings.pooled.clamp(1, self.replicas.len());
            let turn = session.adopted.is_none().then(|| self.memory.turn.fetch_add(1, Relaxed))?;
            Some(self.replicas[turn % pooled].name.clone())
        })
    }
}
