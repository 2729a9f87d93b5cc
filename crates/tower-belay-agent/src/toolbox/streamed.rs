//! Joins the pieces in which a stream brings tool calls.

use std::collections::BTreeMap;

use serde_json::Value;

use super::ToolCall;

/// Assembles the tool calls in a streamed chat completion, Anthropic message or OpenAI response.
///
/// Give it each event's JSON. It hands over no call that the stream or a token limit has cut.
///
/// ```
/// use serde_json::json;
/// use tower_belay_agent::StreamedCalls;
///
/// let call = json!({ "index": 0, "id": "1", "function": { "name": "time", "arguments": "{}" } });
/// let mut calls = StreamedCalls::new();
/// calls.push(&json!({ "choices": [{ "delta": { "tool_calls": [call] } }] }));
/// assert!(calls.clone().finish().is_empty());
///
/// calls.push(&json!({ "choices": [{ "delta": {}, "finish_reason": "tool_calls" }] }));
/// assert_eq!(calls.finish()[0].name(), "time");
/// ```
#[derive(Clone, Debug, Default)]
pub struct StreamedCalls {
    calls: Vec<Partial>,
    /// From each index in the stream to the call that it now continues.
    open: BTreeMap<u64, usize>,
    ended_well: bool,
}

#[derive(Clone, Debug, Default)]
struct Partial {
    id: String,
    name: String,
    arguments: String,
}

impl StreamedCalls {
    /// No events yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes in one event. Of several choices, only the first is read.
    pub fn push(&mut self, event: &Value) {
        let mut choices = event["choices"].as_array().into_iter().flatten();
        let choice =
            choices.find(|it| it["index"].as_u64().unwrap_or(0) == 0).unwrap_or(&Value::Null);
        for piece in choice["delta"]["tool_calls"].as_array().into_iter().flatten() {
            let function = &piece["function"];
            self.add(&piece["index"], &piece["id"], &function["name"], &function["arguments"]);
        }
        let (block, index) = (&event["content_block"], &event["index"]);
        if block["type"] == "tool_use" {
            self.add(index, &block["id"], &block["name"], &Value::Null);
        } else if index.as_u64().is_some_and(|it| self.open.contains_key(&it)) {
            self.add(index, &Value::Null, &Value::Null, &event["delta"]["partial_json"]);
        }
        if event["type"] == "response.output_item.done" && event["item"]["type"] == "function_call"
        {
            let item = &event["item"];
            self.add(&event["output_index"], &item["call_id"], &item["name"], &item["arguments"]);
        }
        self.ended_well |= event["type"] == "response.completed";
        if let Some(reason) =
            choice["finish_reason"].as_str().or(event["delta"]["stop_reason"].as_str())
        {
            self.ended_well = matches!(reason, "tool_calls" | "stop" | "tool_use" | "end_turn");
        }
    }

    fn add(&mut self, index: &Value, id: &Value, name: &Value, arguments: &Value) {
        let (index, id) = (index.as_u64().unwrap_or(0), id.as_str().unwrap_or_default());
        // Some servers give every call the same index, and only its id tells it from the last.
        let continues = |at: &usize| id.is_empty() || ["", id].contains(&&*self.calls[*at].id);
        let at = self.open.get(&index).copied().filter(continues).unwrap_or(self.calls.len());
        if at == self.calls.len() {
            self.calls.push(Partial::default());
            self.open.insert(index, at);
        }
        let call = &mut self.calls[at];
        for (known, given) in
            [(&mut call.id, id), (&mut call.name, name.as_str().unwrap_or_default())]
        {
            if known.is_empty() {
                *known = given.into();
            }
        }
        match arguments {
            Value::Null => {}
            Value::String(text) => call.arguments += text,
            whole => call.arguments += &whole.to_string(),
        }
    }

    /// The calls, in order. There are none unless the model said that it had finished.
    pub fn finish(self) -> Vec<ToolCall> {
        let calls = self.calls.into_iter().filter(|_| self.ended_well);
        calls.map(|it| ToolCall::new(it.id, it.name, it.arguments)).collect()
    }
}
