use std::convert::Infallible;

use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use serde_json::{Value, json};

use super::{Answer, JobStatus, Update, Updates};
use crate::{Format, ToolCall};

/// The events are `text`, `retracted`, `call`, `result` and `end`, and the data of each is JSON.
impl IntoResponse for Updates {
    fn into_response(self) -> Response {
        let events = self.map(|update| {
            let (name, data) = match update {
                Update::Text(text) => ("text", text.into()),
                Update::Retracted => ("retracted", json!({})),
                Update::Call(it) => ("call", call(&it)),
                Update::Result(result) => ("result", json!(result)),
                Update::End(end) => ("end", status(&end.status)),
            };
            Ok::<_, Infallible>(Event::default().event(name).data(data.to_string()))
        });
        Sse::new(events).keep_alive(KeepAlive::new()).into_response()
    }
}

fn call(call: &ToolCall) -> Value {
    json!({ "id": call.id(), "name": call.name(), "arguments": call.to_json(Format::Mcp)["arguments"] })
}

/// A failure's message is left out, as it can describe the operator's account.
fn status(status: &JobStatus) -> Value {
    let answered = |status, Answer { text, provenance, flaw }: &Answer, limit| {
        let (source, quality) = (provenance.source(), provenance.quality());
        json!({ "status": status, "text": text, "source": source, "quality": quality, "flaw": flaw, "limit": limit })
    };
    match status {
        JobStatus::Answered(answer) => answered("answered", answer, None),
        JobStatus::WrappedUp(answer, limit) => answered("wrapped_up", answer, Some(limit)),
        JobStatus::Paused(waiting) => {
            json!({ "status": "paused", "calls": Vec::from_iter(waiting.iter().map(|it| call(&it.call))) })
        }
        JobStatus::InDoubt(steps) => json!({ "status": "in_doubt", "steps": steps }),
        JobStatus::Failed(failure) => json!({ "status": "failed", "kind": failure.kind() }),
    }
}
