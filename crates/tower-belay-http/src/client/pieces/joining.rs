//! Joins a stream into the message that it stands for.
//!
//! It keeps the fields that we do not know, which the neutral form would drop, because a provider
//! may want them back on the next turn.

use std::collections::VecDeque;

use serde_json::{Value, json};
use tower_belay::{Failure, Kind};

use super::Piece;

/// The fields whose strings come in pieces.
const JOINED: [&str; 10] = [
    "arguments",
    "belay_signatures",
    "content",
    "partial_json",
    "reasoning",
    "reasoning_content",
    "refusal",
    "summary",
    "text",
    "thinking",
];

type Ready = VecDeque<Piece>;

#[derive(Default)]
pub(super) struct Joining {
    reply: Option<Reply>,
    stop: String,
}

enum Reply {
    Message(Value),
    Blocks(Value),
    Items(Value),
}

impl Joining {
    pub(super) fn whole(&mut self, answer: &Value, ready: &mut Ready) {
        self.choice(&answer["choices"][0], "message", ready);
        if answer["content"].is_array() {
            list(&answer["content"]).for_each(|it| say(&it["text"], &it["thinking"], ready));
            self.reply = Some(Reply::Blocks(answer["content"].clone()));
            self.note_stop(&answer["stop_reason"]);
        }
        let parts = list(&answer["output"]).flat_map(|it| list(&it["content"]));
        parts
            .filter(|it| it["type"] == "output_text")
            .for_each(|it| say(&it["text"], &Value::Null, ready));
        self.response(answer);
    }

    pub(super) fn event(&mut self, event: &Value, ready: &mut Ready) {
        let delta = &event["delta"];
        match event["type"].as_str().unwrap_or_default() {
            "message_start" => self.reply = Some(Reply::Blocks(json!([]))),
            "content_block_start" | "content_block_delta" => self.block(event, ready),
            "message_delta" => self.note_stop(&delta["stop_reason"]),
            "response.output_text.delta" | "response.refusal.delta" => {
                say(delta, &Value::Null, ready)
            }
            "response.reasoning_summary_text.delta" | "response.reasoning_text.delta" => {
                say(&Value::Null, delta, ready)
            }
            "response.completed" | "response.incomplete" => self.response(&event["response"]),
            _ => {
                let firsts =
                    list(&event["choices"]).filter(|it| it["index"].as_u64().unwrap_or(0) == 0);
                firsts.for_each(|it| self.choice(it, "delta", ready));
            }
        }
    }

    fn choice(&mut self, choice: &Value, field: &str, ready: &mut Ready) {
        let more = &choice[field];
        if more.is_object()
            && let Reply::Message(message) =
                self.reply.get_or_insert_with(|| Reply::Message(json!({ "role": "assistant" })))
        {
            let thought = more.get("reasoning_content").filter(|it| it.is_string());
            say(&more["content"], thought.unwrap_or(&more["reasoning"]), ready);
            list(&more["content"]).for_each(|part| say(&part["text"], &Value::Null, ready));
            say(&more["refusal"], &Value::Null, ready);
            merge(message, more, "");
        }
        self.note_stop(&choice["finish_reason"]);
    }

    fn block(&mut self, event: &Value, ready: &mut Ready) {
        let mut more = event.get("content_block").unwrap_or(&event["delta"]).clone();
        let (Some(Reply::Blocks(blocks)), Some(fields)) = (&mut self.reply, more.as_object_mut())
        else {
            return;
        };
        fields.insert("index".into(), event["index"].clone());
        let citation = fields.remove("citation");
        fields.extend(citation.map(|it| ("citations".into(), json!([it]))));
        say(&more["text"], &more["thinking"], ready);
        merge(blocks, &json!([more]), "");
    }

    fn response(&mut self, response: &Value) {
        if response["output"].is_array() {
            self.reply = Some(Reply::Items(response["output"].clone()));
            self.note_stop(&response["incomplete_details"]["reason"]);
        }
    }

    fn note_stop(&mut self, reason: &Value) {
        reason
            .as_str()
            .filter(|it| !it.is_empty())
            .into_iter()
            .for_each(|it| self.stop = it.into());
    }

    pub(super) fn end(self, ready: &mut Ready) -> Result<(), Failure> {
        let mut flaw = match &*self.stop {
            "length"
            | "max_output_tokens"
            | "max_tokens"
            | "model_context_window_exceeded"
            | "model_length" => Some(Kind::Truncated),
            "content_filter" => Some(Kind::ContentFilter),
            "refusal" => Some(Kind::Refusal),
            _ => None,
        };
        let is_whole = flaw.is_none();
        let mut call = |id: &Value, name: &Value, arguments: String| {
            ready.extend(is_whole.then(|| Piece::Call {
                id: text(id),
                name: text(name),
                arguments,
            }));
            is_whole
        };
        let messages = match self.reply {
            Some(Reply::Message(mut message)) => {
                flaw = flaw.or((!text(&message["refusal"]).is_empty()).then_some(Kind::Refusal));
                let mut calls =
                    entries(message.as_object_mut().and_then(|it| it.remove("tool_calls")));
                calls.retain_mut(|it| {
                    let written = complete_call(it);
                    call(&it["id"], &it["function"]["name"], written)
                });
                match calls.is_empty() {
                    true => merge(&mut message["content"], &"".into(), ""),
                    false => message["tool_calls"] = calls.into(),
                }
                vec![message]
            }
            Some(Reply::Blocks(blocks)) => {
                let mut blocks = entries(Some(blocks));
                blocks.retain_mut(|block| {
                    let written = block.as_object_mut().and_then(|it| it.remove("partial_json"));
                    let written = written.map(|it| text(&it)).filter(|it| !it.is_empty());
                    written
                        .iter()
                        .flat_map(|it| serde_json::from_str(it))
                        .for_each(|it| block["input"] = it);
                    block["type"] != "tool_use"
                        || call(
                            &block["id"],
                            &block["name"],
                            written.unwrap_or_else(|| block["input"].to_string()),
                        )
                });
                vec![json!({ "role": "assistant", "content": blocks })]
            }
            Some(Reply::Items(items)) => {
                let mut items = entries(Some(items));
                items.retain(|it| {
                    it["type"] != "function_call"
                        || call(&it["call_id"], &it["name"], text(&it["arguments"]))
                });
                items
            }
            None => {
                return Err(Failure::new(Kind::Malformed)
                    .with_message("the response is not a model's reply"));
            }
        };
        ready.push_back(Piece::End { messages, flaw });
        Ok(())
    }
}

/// Makes a chat call one that any server takes back, and gives its arguments as they were written.
fn complete_call(call: &mut Value) -> String {
    let id = call["id"].as_str().filter(|it| !it.is_empty());
    let id = id.map_or_else(|| format!("call_{:016x}", rand::random::<u64>()), Into::into);
    let written = match &call["function"]["arguments"] {
        whole @ Value::Object(_) => whole.to_string(),
        written => text(written),
    };
    let is_json = serde_json::from_str(&written).is_ok_and(|it: Value| it.is_object());
    let mut function = call["function"].as_object().cloned().unwrap_or_default();
    function.insert("arguments".into(), if is_json { &*written } else { "{}" }.into());
    (call["id"], call["type"], call["function"]) = (id.into(), "function".into(), function.into());
    written
}

fn merge(known: &mut Value, more: &Value, field: &str) {
    match (known, more) {
        (_, Value::Null) => {}
        (Value::String(known), Value::String(more))
            if JOINED.contains(&field) || known.is_empty() =>
        {
            *known += more
        }
        (known @ Value::Null, Value::Array(_) | Value::Object(_)) => {
            *known = if more.is_array() { json!([]) } else { json!({}) };
            merge(known, more, field);
        }
        (known @ Value::Null, _) => *known = more.clone(),
        (Value::Object(known), Value::Object(more)) => {
            for (field, more) in more.iter().filter(|it| !it.1.is_null()) {
                merge(known.entry(field).or_insert(Value::Null), more, field);
            }
        }
        (Value::Array(known), Value::Array(more)) => {
            for piece in more {
                match known.iter_mut().rfind(|it| continues(it, piece, field)) {
                    Some(entry) => merge(entry, piece, ""),
                    None => known.push(piece.clone()),
                }
            }
        }
        _ => {}
    }
}

/// Some servers give every call the same index, or none, and only its id or name tells it from the last.
fn continues(entry: &Value, piece: &Value, field: &str) -> bool {
    let (known, id) = (text(&entry["id"]), text(&piece["id"]));
    let is_unnamed = text(&piece["function"]["name"]).is_empty();
    (piece["index"].is_number() || (field == "tool_calls" && is_unnamed))
        && entry["index"] == piece["index"]
        && (id.is_empty() || known.is_empty() || known == id)
}

/// The objects in a list that has been joined, without their numbers.
fn entries(list: Option<Value>) -> Vec<Value> {
    let Some(Value::Array(mut entries)) = list else { return Vec::new() };
    entries.retain_mut(|it| it.as_object_mut().map(|it| it.remove("index")).is_some());
    entries
}

fn say(words: &Value, thought: &Value, ready: &mut Ready) {
    let said = |it| Some(text(it)).filter(|it| !it.is_empty());
    ready.extend(said(thought).map(Piece::Reasoning));
    ready.extend(said(words).map(Piece::Text));
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}
