//! The parts of a chat request and its answer that structured output touches, in OpenAI's and
//! Anthropic's forms.

use std::fmt;

use serde_json::{Value, json};
use tower_belay::{Failure, Kind};

/// The text that was rejected, on its way to the repair. It prints nothing of itself.
#[derive(thiserror::Error)]
#[error("the answer was rejected")]
pub(super) struct Rejected(pub(super) String);

impl fmt::Debug for Rejected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Rejected")
    }
}

pub(super) fn text_of(answer: &Value) -> Result<String, Failure> {
    let choice = &answer["choices"][0];
    let message = if choice.is_null() { answer } else { &choice["message"] };
    let refused = message["refusal"].as_str().is_some_and(|refusal| !refusal.is_empty());
    match choice["finish_reason"].as_str().or(answer["stop_reason"].as_str()) {
        // Even text that parses may have lost its end: `12` of `123`.
        Some("length" | "model_length" | "max_tokens" | "model_context_window_exceeded") => {
            Err(Failure::new(Kind::Truncated).with_message("the answer ran out of tokens"))
        }
        Some("content_filter" | "sensitive") => Err(Kind::ContentFilter.into()),
        reason if refused || reason == Some("refusal") => Err(Kind::Refusal.into()),
        _ => Ok(match &message["content"] {
            Value::Array(parts) => parts.iter().filter_map(|part| part["text"].as_str()).collect(),
            content => content.as_str().unwrap_or_default().to_owned(),
        }),
    }
}

/// Adds to the user's turn, as some chat templates insist that roles alternate.
pub(super) fn say(request: &mut Value, text: &str) -> Option<()> {
    let messages = request.get_mut("messages")?.as_array_mut()?;
    match messages.last_mut().filter(|last| last["role"] == "user").map(|last| &mut last["content"])
    {
        Some(Value::String(content)) => *content += &format!("\n\n{text}"),
        Some(Value::Array(parts)) => parts.push(json!({ "type": "text", "text": text })),
        _ => messages.push(json!({ "role": "user", "content": text })),
    }
    Some(())
}

pub(super) fn ask_again(original: &Value, complaint: &Failure) -> Option<Value> {
    let mut request = original.clone();
    if let Some(Rejected(text)) =
        complaint.find_source().filter(|it: &&Rejected| !it.0.trim().is_empty())
    {
        let messages = request.get_mut("messages")?.as_array_mut()?;
        messages.push(json!({ "role": "assistant", "content": text }));
    }
    let why = complaint.message().unwrap_or(complaint.kind().as_str());
    let brief = if complaint.kind() == Kind::Truncated { " Keep it shorter." } else { "" };
    say(
        &mut request,
        &format!("Your last answer was unusable: {why}. Reply with the JSON only.{brief}"),
    )?;
    // Some models reject the field, so a request without one stays without.
    if let Some(temperature) = request["temperature"].as_f64() {
        request["temperature"] = (temperature / 2.0).into();
    }
    Some(request)
}
