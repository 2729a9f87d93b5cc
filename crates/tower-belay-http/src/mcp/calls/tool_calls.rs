//! A call to a tool: its effect, and the guards around it.

use std::sync::Arc;

use tokio::time::timeout;
use tower_belay::event::{Event, What};
use tower_belay::{Delivery, Effect, Events, Failure, Stop};

use super::Calls;
use super::doubts::identify;
use super::under_way::Digest;
use crate::mcp::exchange::{Caller, Exchange, Response};
use crate::mcp::hint::Hint;
use crate::mcp::message::RpcMessage;
use crate::mcp::tools::{Listed, TIME_TO_LIST};
use crate::model::records::digest;
use crate::model::{NamedRun, Owner};

const HEADERS_DIFFER: f64 = -32020.0;

impl Calls {
    pub(super) async fn call_tool(
        &self,
        exchange: &mut Exchange,
        request: &RpcMessage,
    ) -> Result<Response, Failure> {
        let (settings, name) = (&self.settings, request.tool().unwrap_or_default());
        let listed = self.look_up(exchange, request, &name).await;
        // A name that the server has not listed is the client's text, and would swamp the metrics.
        let events = match listed {
            Some(_) => settings.events.clone().tool(format!("{}/{name}", settings.name)),
            None => settings.events.clone(),
        };
        let Listed { is_read_only, is_idempotent, mirrored, .. } = listed.unwrap_or_default();
        let (declared, hinted) =
            (settings.effects.get(&name), settings.trust.effect(is_read_only, is_idempotent));
        let is_read = *declared.as_ref().unwrap_or(&hinted) == Effect::Repeatable;
        exchange.hint =
            (is_read && declared.is_none()).then(|| Arc::new(Hint::new(settings.trust)));
        exchange.effect = if is_read { Effect::Repeatable } else { Effect::Once };
        (exchange.timeout, exchange.mirrored) = (settings.timeouts.get(&name), mirrored);

        let whose = self.whose(&exchange.caller);
        let call = || identify(whose, &name, request.get("arguments"));
        let session = exchange.caller.session.number;
        let conversation = digest(&[&whose, &session.to_be_bytes()]);
        let is_later_round =
            request.body().pick(["requestState", "inputResponses"]).iter().any(|it| !it.is_null());
        let watched = settings.max_repeats.filter(|_| !is_later_round);
        let watched = watched.map(|most| (call(), most));
        let guards = async {
            watched
                .map(|(call, most)| self.memory.loops.check(conversation, call, most))
                .transpose()?;
            let Some(flight) = exchange.flight.clone().filter(|_| !is_read) else {
                return Ok(None);
            };
            self.memory.doubts.begin_write(call(), flight, session, settings).await.map(Some)
        };
        let sending = guards.await.inspect_err(|it| report(&events, What::Unanswered, Some(it)))?;
        let hinted_flight = exchange.flight.clone().filter(|_| exchange.hint.is_some());
        let _reading = hinted_flight.map(|it| self.memory.doubts.begin_read(call(), it, session));

        let result = self.send_with_headers(exchange, request, &events).await;
        let has_become_write = match &result {
            Err(failure) => self.has_become_write(exchange, request, &name, failure).await,
            Ok(_) => false,
        };
        if has_become_write {
            self.memory.doubts.add(call(), settings).await;
        }
        // The model sees all the rounds as one call, and the tool may have acted before it asked.
        let may_have_acted = has_become_write || (is_later_round && !is_read);
        let result = match result {
            Err(failure) if may_have_acted && !failure.is_in_doubt() => {
                let failure = failure
                    .with_delivery(Delivery::PossiblyExecuted)
                    .with_stop(Stop::OutcomeUnknown);
                report(&events, What::InDoubt, Some(&failure));
                Err(failure)
            }
            result => result,
        };
        if let Some(sending) = sending {
            // A session cancels in a request of its own, which a server that is draining no longer takes.
            let may_be_unheard = session != 0 && self.memory.draining.is_cancelled();
            let is_left_open = |it: &Response| {
                may_be_unheard || (is_later_round && it.message().is_some_and(RpcMessage::is_error))
            };
            sending.end(result.as_ref().map_or_else(Failure::is_in_doubt, is_left_open)).await;
        }
        let response = result?;
        if let Some(message) = response.message() {
            let [is_error, kind] = message.body().pick(["isError", "resultType"]);
            if is_error.is_true() {
                report(&events, What::ToolError, None);
            }
            if let Some((call, _)) = watched.filter(|_| matches!(kind.word(), "" | "complete")) {
                let result = message.body().without(&["_meta"]);
                let result = digest(&[&crate::wire::json::Write::to_json(&result)]);
                self.memory.loops.note(conversation, call, result);
            }
        }
        Ok(response)
    }

    /// The headers that we write for a client on stdio depend on the tool's schema, which may be new to us.
    async fn send_with_headers(
        &self,
        exchange: &mut Exchange,
        request: &RpcMessage,
        events: &Events,
    ) -> Result<Response, Failure> {
        let response = self.send(exchange.clone(), request, events.clone(), true).await?;
        let code =
            response.message().filter(|it| it.is_error()).and_then(|it| it.get("code").as_f64());
        if code != Some(HEADERS_DIFFER)
            || exchange.caller.head.is_some()
            || response.status.is_none()
        {
            return Ok(response);
        }
        exchange.set_may_have_run(false);
        let list = self.memory.tools.list(request, |list| self.ask_beside(exchange, list));
        _ = timeout(TIME_TO_LIST, list).await;
        let tools = &self.memory.tools;
        let Some((tool, _)) = request.tool().and_then(|it| tools.get(&it, tools.changes())) else {
            return Ok(response);
        };
        exchange.mirrored = tool.mirrored;
        self.send(exchange.clone(), request, events.clone(), false).await
    }

    /// What the server says of the tool now. Many clients do not list again when told of a change.
    async fn look_up(
        &self,
        exchange: &Exchange,
        request: &RpcMessage,
        name: &str,
    ) -> Option<Listed> {
        let (tools, changes) = (&self.memory.tools, self.memory.tools.changes());
        if !tools.has_just_failed_to_list() {
            _ = tools.refresh(name, changes, request, |list| self.ask_beside(exchange, list)).await;
        }
        let (mut listed, is_stale) = tools.get(name, changes)?;
        (listed.is_read_only, listed.is_idempotent) =
            (listed.is_read_only && !is_stale, listed.is_idempotent && !is_stale);
        Some(listed)
    }

    /// Whether a call that was sent as a read may have reached a version of its tool that has an effect.
    async fn has_become_write(
        &self,
        exchange: &Exchange,
        request: &RpcMessage,
        name: &str,
        failure: &Failure,
    ) -> bool {
        let Some(hint) = &exchange.hint else { return false };
        let changes = self.memory.tools.changes();
        if failure.delivery() == Delivery::PossiblyExecuted {
            self.look_up(exchange, request, name).await;
        }
        hint.may_have_written(&self.memory.tools, name, changes)
    }

    /// A cancelled read is in doubt too, if its tool may have become a write.
    pub(super) async fn note_cancelled(&self, exchange: &Exchange, request: &RpcMessage) {
        let (Some(hint), Some(flight)) = (&exchange.hint, &exchange.flight) else { return };
        let name = request.tool().unwrap_or_default();
        hint.note(flight.may_have_run());
        if hint.may_have_written(&self.memory.tools, &name, self.memory.tools.changes()) {
            let call = identify(self.whose(&exchange.caller), &name, request.get("arguments"));
            self.memory.doubts.add(call, &self.settings).await;
        }
    }

    async fn ask_beside(&self, call: &Exchange, request: RpcMessage) -> Result<Response, Failure> {
        let registered = call.caller.session.register(&request);
        let own =
            Exchange { flight: Some(registered.flight.clone()), ..call.beside(request.clone()) };
        self.ask(own, &request).await
    }

    /// A doubt outlasts a session, since a client that reconnects may well call again.
    fn whose(&self, caller: &Caller) -> Digest {
        let extensions = caller.head.as_ref().map(|it| &it.extensions);
        let owner = extensions.and_then(|it| it.get()).map(Owner::name);
        let run = extensions.and_then(|it| it.get()).map(|NamedRun(run)| run);
        digest(&[format!("{:?} {owner:?} {run:?}", self.settings.name).as_bytes()])
    }
}

fn report(events: &Events, what: What, failure: Option<&Failure>) {
    events.report(failure.into_iter().fold(Event::new(what), Event::with_failure));
}
