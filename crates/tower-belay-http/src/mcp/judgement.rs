//! What an MCP request does, and what its errors mean. The toolbox's MCP client judges by this too.

use bytes::Bytes;
use http::Response;
use http::header::RETRY_AFTER;
use tower_belay::{Delivery, Effect, Failure, Kind};

use crate::dialect::{Dialect, may_follow_an_effect, shorten};

/// Which of a server's hints about its tools to believe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Trust {
    /// Every tool is a write.
    None,
    /// A tool with `readOnlyHint` may be repeated.
    #[default]
    ReadOnly,
    /// So may a tool with `idempotentHint`.
    Idempotent,
}

impl Trust {
    /// The effect of a tool that has these hints.
    pub fn effect(self, is_read_only: bool, is_idempotent: bool) -> Effect {
        match self {
            Self::ReadOnly if is_read_only => Effect::Repeatable,
            Self::Idempotent if is_read_only || is_idempotent => Effect::Repeatable,
            _ => Effect::Once,
        }
    }
}

/// What a JSON-RPC error from an MCP server amounts to.
///
/// The protocol's own codes for a bad request, and the one that sends the user to a URL, mean that
/// nothing was done. After any other, the call may have run. None counts against a breaker, since the
/// server has answered.
pub fn failure_of(code: i64, message: &str) -> Failure {
    let kind = match code {
        -32700 | -32602..=-32600 | -32022..=-32020 | -32042 => Kind::InvalidRequest,
        -32002 => Kind::NotFound,
        -32603 | -32019..=-32000 => Kind::ServerError,
        _ => Kind::Unknown,
    };
    Failure::new(kind).with_message(shorten(message.into())).only_this_request()
}

/// What an HTTP error from an MCP server amounts to, where only its status and `Retry-After` are known.
pub fn failure_of_status(status: u16, retry_after: Option<&str>) -> Failure {
    let response =
        retry_after.iter().fold(Response::builder(), |it, wait| it.header(RETRY_AFTER, *wait));
    let response = response.status(status).body(Bytes::new()).ok();
    let failure = response.and_then(|it| Dialect::http().read(&it).err());
    doubting(status, failure.unwrap_or(Kind::Unknown.into()))
}

pub(super) fn doubting(status: u16, failure: Failure) -> Failure {
    match may_follow_an_effect(status) {
        true => failure.with_delivery(Delivery::PossiblyExecuted),
        false => failure,
    }
}

/// For any method but a tool's call. One that we do not know may do anything.
pub(super) fn effect_of(method: &str) -> Effect {
    const HARMLESS: [&str; 17] = [
        "completion/complete",
        "initialize",
        "logging/setLevel",
        "ping",
        "prompts/get",
        "prompts/list",
        "resources/list",
        "resources/read",
        "resources/subscribe",
        "resources/templates/list",
        "resources/unsubscribe",
        "server/discover",
        "tasks/cancel",
        "tasks/get",
        "tasks/list",
        "tasks/result",
        "tools/list",
    ];
    let is_harmless = HARMLESS.contains(&method) || method.starts_with("notifications/");
    if is_harmless { Effect::Repeatable } else { Effect::Once }
}

#[test]
fn only_a_status_that_turns_a_request_down_shows_that_it_did_not_run() {
    let may_have_run = |it| failure_of_status(it, None).delivery() == Delivery::PossiblyExecuted;
    assert_eq!([400, 429, 499, 501].map(may_have_run), [false, false, true, true]);
}
