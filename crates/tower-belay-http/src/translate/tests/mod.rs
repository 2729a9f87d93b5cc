mod answers;
mod properties;
mod requests;
mod responses;

use serde_json::{Value, json};

use super::*;
use crate::conversation::Codec::{Chat, Messages, Responses};
use crate::conversation::Quirks;
use crate::dialect::Dialect;
use crate::testing::{assemble, sse};

fn target(dialect: &str) -> Target {
    Target {
        quirks: Quirks::of(&Dialect::named(dialect).unwrap()),
        tag: dialect.into(),
        ..Target::default()
    }
}

/// Translates between chat and messages.
fn across(request: &[u8], to: Codec, target: &Target) -> Result<Translated, Unsupported> {
    translate(request, [if to == Chat { Messages } else { Chat }, to], target)
}

fn sent(request: &Value, to: Codec, target: &Target) -> Translated {
    across(request.to_string().as_bytes(), to, target).unwrap()
}

/// A block as a reply has it, with every key of Anthropic's schema.
fn in_reply(mut block: Value) -> Value {
    match block["type"].as_str() {
        Some("text") => block["citations"] = Value::Null,
        _ => block["caller"] = json!({ "type": "direct" }),
    }
    block
}

fn parsed(text: &[u8]) -> Value {
    serde_json::from_slice(text).unwrap()
}

fn body(request: &Value, to: Codec, dialect: &str) -> Value {
    parsed(&sent(request, to, &target(dialect)).body)
}

fn user(words: &str) -> Value {
    json!({ "role": "user", "content": words })
}

fn tool_use(id: &str, name: &str, input: Value) -> Value {
    Value::from_iter([
        ("type", "tool_use".into()),
        ("id", id.into()),
        ("name", name.into()),
        ("input", input),
    ])
}

fn result(id: &str) -> Value {
    json!({ "type": "tool_result", "tool_use_id": id, "content": "done" })
}

fn call(id: &str, name: &str, arguments: &str) -> Value {
    json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } })
}

/// A request that suits either API, and has a tool.
fn asking(to: Codec, name: &str) -> Value {
    let tool = match to {
        Chat => json!({ "name": name, "input_schema": { "type": "object" } }),
        _ => json!({ "type": "function", "function": { "name": name } }),
    };
    json!({ "messages": [user("Go.")], "tools": [tool], "stream_options": { "include_usage": true } })
}

/// What the caller makes of the `events` of a backend that speaks `backend`.
fn streamed(request: &Value, backend: Codec, dialect: &str, events: &[Value]) -> Value {
    let caller = if backend == Chat { Messages } else { Chat };
    let mut stream = sent(request, backend, &target(dialect)).way_back.stream();
    let mut out = stream.push(&sse(events)).unwrap();
    out.extend(stream.end().unwrap());
    assemble(caller, &out)
}

fn chunk(delta: Value) -> Value {
    Value::from_iter([
        ("id", json!("c1")),
        ("model", json!("m")),
        ("choices", json!([Value::from_iter([("delta", delta)])])),
    ])
}

fn finish(reason: &str) -> Value {
    json!({ "choices": [{ "delta": {}, "finish_reason": reason }] })
}
