//! Replies in the format of OpenAI's chat completions.

use std::time::Duration;

use serde_json::{Value, json};

use crate::Reply;

/// Every answer reports 20 tokens in and 10 out.
fn usage() -> Value {
    json!({ "prompt_tokens": 20, "completion_tokens": 10, "total_tokens": 30 })
}

fn envelope(object: &str, choices: &Value, usage: &Value) -> Value {
    json!({
        "id": "chatcmpl-test", "object": object, "created": 0, "model": "test",
        "choices": choices, "usage": usage,
    })
}

fn tool_call(name: &str, arguments: &Value) -> Value {
    let function = json!({ "name": name, "arguments": arguments.to_string() });
    json!({ "id": format!("call_{:08x}", rand::random::<u32>()), "type": "function", "function": function })
}

impl Reply {
    /// A whole chat answer. Like every answer here, it reports 20 tokens in and 10 out.
    pub fn chat(text: &str) -> Self {
        Self::chat_message(&json!({ "role": "assistant", "content": text }), "stop")
    }

    /// A whole chat answer that calls a tool.
    pub fn chat_call(tool: &str, arguments: &Value) -> Self {
        let message = json!({ "role": "assistant", "content": null, "tool_calls": [tool_call(tool, arguments)] });
        Self::chat_message(&message, "tool_calls")
    }

    /// A chat answer with any message and finish reason: tool calls, a refusal, a truncation.
    pub fn chat_message(message: &Value, finish_reason: &str) -> Self {
        let choices = json!([{ "index": 0, "message": message, "finish_reason": finish_reason }]);
        Self::json(200, &envelope("chat.completion", &choices, &usage()))
    }

    /// An error in OpenAI's envelope.
    pub fn chat_error(status: u16, code: &str, message: &str) -> Self {
        Self::json(status, &json!({ "error": { "message": message, "type": code, "code": code } }))
    }

    /// A 429 that asks for a wait.
    pub fn rate_limited(wait: Duration) -> Self {
        Self::chat_error(429, "rate_limit_exceeded", "Too many requests.")
            .header("retry-after-ms", &wait.as_millis().to_string())
    }

    /// Opens a chat stream, with an event that has a role and no content.
    pub fn chat_stream() -> Self {
        Self::status(200)
            .header("content-type", "text/event-stream")
            .delta(&json!({ "role": "assistant", "content": "" }))
    }

    /// Adds a piece of text to a chat stream.
    pub fn text(self, text: &str) -> Self {
        self.delta(&json!({ "content": text }))
    }

    /// Adds a tool call to a chat stream, which should then finish with `"tool_calls"`.
    pub fn call(mut self, tool: &str, arguments: &Value) -> Self {
        let mut call = tool_call(tool, arguments);
        call["index"] = self.tool_calls.into();
        self.tool_calls += 1;
        self.delta(&json!({ "tool_calls": [call] }))
    }

    /// Adds any delta to a chat stream, such as part of a tool call.
    pub fn delta(self, delta: &Value) -> Self {
        self.chunk(&json!([{ "index": 0, "delta": delta, "finish_reason": null }]), &Value::Null)
    }

    /// Ends a chat stream properly: a finish reason, the usage, and `[DONE]`.
    pub fn finish(self, reason: &str) -> Self {
        self.chunk(&json!([{ "index": 0, "delta": {}, "finish_reason": reason }]), &Value::Null)
            .chunk(&json!([]), &usage())
            .body("data: [DONE]\n\n")
    }

    fn chunk(self, choices: &Value, usage: &Value) -> Self {
        self.body(format!("data: {}\n\n", envelope("chat.completion.chunk", choices, usage)))
    }
}
