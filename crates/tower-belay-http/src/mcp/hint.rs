//! A call that is repeatable only because of its tool's hint, which the server may take back.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tower::ServiceExt;
use tower_belay::{Delivery, Effect, Failure, Kind};

use super::Trust;
use super::exchange::Exchange;
use super::message::RpcMessage;
use super::replica::Sender;
use super::tools::{Changes, Tools};

pub(super) struct Hint {
    trust: Trust,
    /// An attempt has ended with no answer, and may have run.
    is_lost: AtomicBool,
}

impl Hint {
    pub(super) fn new(trust: Trust) -> Self {
        Self { trust, is_lost: AtomicBool::new(false) }
    }

    pub(super) fn note(&self, is_lost: bool) {
        self.is_lost.fetch_or(is_lost, Relaxed);
    }

    /// Lets a lost call be sent again only if its tool is known to be a read still.
    pub(super) async fn check(
        &self,
        server: &Sender,
        exchange: &Exchange,
        call: &RpcMessage,
    ) -> Result<(), Failure> {
        if !self.is_lost.load(Relaxed) {
            return Ok(());
        }
        let (tools, name) = (&exchange.caller.session.tools, call.tool().unwrap_or_default());
        let ask = |list| server.clone().oneshot(exchange.beside(list));
        let changes = tools.changes();
        let failure = match tools.refresh(&name, changes, call, ask).await {
            Ok(()) if !self.may_have_written(tools, &name, changes) => return Ok(()),
            Ok(()) => Failure::new(Kind::InvalidRequest)
                .with_message("its answer was lost, and the tool is no longer listed as a read"),
            Err(failure) => {
                let why = failure.message().map(|it| format!(": {it}")).unwrap_or_default();
                failure.with_message(format!("its answer was lost, and tools/list failed{why}"))
            }
        };
        Err(failure.with_delivery(Delivery::NotSent))
    }

    /// Whether the call is lost, and the server has taken the hint back or may have.
    pub(super) fn may_have_written(&self, tools: &Tools, name: &str, changes: Changes) -> bool {
        self.is_lost.load(Relaxed)
            && tools.get(name, changes).is_none_or(|(it, is_stale)| {
                is_stale
                    || self.trust.effect(it.is_read_only, it.is_idempotent) != Effect::Repeatable
            })
    }
}
