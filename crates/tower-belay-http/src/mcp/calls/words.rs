//! Tells the model, or else the client, why a request has no answer.

use std::time::Duration;

use http::StatusCode;
use serde_json::json;
use tower_belay::{Delivery, Effect, Failure, Limit};

use crate::dialect::Reply;
use crate::mcp::exchange::{Exchange, Response};
use crate::mcp::message::{CALL, RpcMessage};

const WHAT_TO_DO: &str =
    "Find out whether it took effect, with a tool that only reads, or tell the user.";

pub(super) fn explain(
    exchange: &Exchange,
    request: &RpcMessage,
    failure: &Failure,
    doubt_lasts: Duration,
) -> Response {
    let cause = failure.without_advice();
    if !request.is(CALL) {
        // Some clients go by the status to choose another transport.
        let status = Reply::of(failure).map(Reply::status).filter(StatusCode::is_client_error);
        return Response { status, ..request.error(-32603, &format!("belay: {failure:#}")).into() };
    }
    let is_unsent = failure.delivery() != Delivery::PossiblyExecuted;
    let (status, text) = match (failure.is_in_doubt(), failure.limit()) {
        (true, _) if is_unsent => (
            "in_doubt",
            format!(
                "This call was not run. The same call was made before, and its outcome is unknown, so to \
                 run it again might repeat its effect. {WHAT_TO_DO} It is refused for {} more at most.",
                whole_seconds(failure.retry_after().unwrap_or(doubt_lasts))
            ),
        ),
        (true, _) => (
            "in_doubt",
            format!(
                "The outcome of this call is unknown: it may or may not have taken effect. Do not \
                 repeat it. {WHAT_TO_DO} The same call is refused for up to {}. Cause: {cause}",
                whole_seconds(doubt_lasts)
            ),
        ),
        (_, Some(Limit::Repeats)) => (
            "skipped",
            "This call was not run, because it is a loop: the same call has kept giving the same \
             result. Use that result, do something else, or wait a minute before you call again."
                .into(),
        ),
        (_, Some(_)) => (
            "skipped",
            format!(
                "This call was not run, because its budget is spent. Finish with what you have. Cause: {cause}"
            ),
        ),
        _ => {
            let meaning = match exchange.effect {
                Effect::Repeatable => {
                    "The tool failed, so this says nothing about whether there are results."
                }
                _ => "This call was not run, so it has had no effect.",
            };
            ("failed", format!("{meaning} Cause: {cause}"))
        }
    };
    // A client that has asked for a task can read no tool's result here.
    if request.get("task").is_object() {
        return request.error(-32603, &text).into();
    }
    let mut result = json!({
        "content": [{ "type": "text", "text": text }],
        "isError": true,
        "_meta": { "belay/status": status },
    });
    if request.modern_version().is_some() {
        result["resultType"] = "complete".into();
    }
    request.result(&result).into()
}

fn whole_seconds(time: Duration) -> humantime::FormattedDuration {
    humantime::format_duration(Duration::from_secs(time.as_secs_f64().ceil() as u64))
}
