//! Joins messages.

use serde_json::{Value, json};

use super::{Diverged, Flow, Protocol};
use crate::translate::answer::write_event;
use crate::translate::reasoning::UNSIGNED;

#[derive(Default)]
pub(super) struct Messages {
    blocks: Blocks,
    /// The same, as they were when holding began.
    before_held: Blocks,
    /// The continuation's block in progress is thinking, which would start again or come after the text.
    is_muted: bool,
}

/// The blocks that have been written.
#[derive(Clone, Copy, Default)]
struct Blocks {
    closed: u64,
    open: Option<Open>,
}

#[derive(Clone, Copy, PartialEq)]
enum Open {
    Text,
    UnsignedThinking,
    Other,
}

impl Messages {
    /// Writes an event of ours, or of a continuation.
    fn emit(&mut self, mut event: Value, flow: &mut Flow) {
        let name = event["type"].as_str().unwrap_or_default().replace(char::is_control, "");
        if name.starts_with("content_block") {
            event["index"] = self.blocks.closed.into();
        }
        self.follow(&event);
        let mut bytes = Vec::new();
        write_event(&mut bytes, Some(&name), event);
        flow.write(&bytes);
    }

    fn follow(&mut self, event: &Value) {
        let Blocks { closed, open } = &mut self.blocks;
        match (event["type"].as_str(), event["content_block"]["type"].as_str()) {
            (Some("content_block_start"), Some("text")) => *open = Some(Open::Text),
            (Some("content_block_start"), Some("thinking")) => *open = Some(Open::UnsignedThinking),
            (Some("content_block_start"), _) => *open = Some(Open::Other),
            (Some("content_block_stop"), _) => (*closed, *open) = (*closed + 1, None),
            _ if event["delta"]["type"] == "signature_delta" => *open = Some(Open::Other),
            _ => {}
        }
    }

    fn close(&mut self, flow: &mut Flow) {
        // Half a thought has no signature. With this one, it is left out of the next request.
        if self.blocks.open == Some(Open::UnsignedThinking) {
            let delta = json!({ "type": "signature_delta", "signature": UNSIGNED });
            self.emit(json!({ "type": "content_block_delta", "delta": delta }), flow);
        }
        if self.blocks.open.is_some() {
            self.emit(json!({ "type": "content_block_stop" }), flow);
        }
    }

    /// A continuation's text goes on in the block that was cut.
    fn say(&mut self, piece: &str, is_last: bool, flow: &mut Flow) -> Result<(), Diverged> {
        let news = flow.news(piece, is_last)?;
        if !news.is_empty() {
            if self.blocks.open != Some(Open::Text) {
                self.close(flow);
                self.emit(json!({ "type": "content_block_start", "content_block": { "type": "text", "text": "" } }), flow);
            }
            self.emit(json!({ "type": "content_block_delta", "delta": { "type": "text_delta", "text": news } }), flow);
        }
        if is_last {
            self.close(flow);
        }
        Ok(())
    }

    /// Holds a tool call, and gives up on what no continuation could take over from.
    fn guard(&mut self, event: &Value, flow: &mut Flow) {
        match (event["type"].as_str(), event["content_block"]["type"].as_str()) {
            (_, Some("tool_use")) if flow.held.is_none() => {
                self.before_held = self.blocks;
                flow.hold();
            }
            (Some("message_delta" | "message_stop"), _) => flow.give_up(),
            (_, None | Some("text" | "thinking" | "redacted_thinking" | "tool_use")) => {}
            (_, Some(_)) => flow.give_up(),
        }
    }
}

impl Protocol for Messages {
    fn read(&mut self, mut event: Value, raw: &[u8], flow: &mut Flow) -> Result<(), Diverged> {
        ["text", "thinking", "partial_json"]
            .into_iter()
            .for_each(|key| flow.count(&event["delta"][key]));
        ["/usage", "/message/usage"]
            .into_iter()
            .for_each(|at| event.pointer_mut(at).into_iter().for_each(|it| flow.sum(it)));
        let block = event["content_block"]["type"].as_str();
        let text = event["delta"]["text"].as_str().or(event["content_block"]["text"].as_str());
        match event["type"].as_str().unwrap_or_default() {
            "ping" => flow.out.extend_from_slice(raw),
            _ if !flow.is_joined() => {
                self.guard(&event, flow);
                flow.news(text.unwrap_or_default(), false)?;
                self.follow(&event);
                flow.write(raw);
            }
            "message_start" => self.is_muted = false,
            "content_block_start" if matches!(block, Some("thinking" | "redacted_thinking")) => {
                self.is_muted = true
            }
            "content_block_stop"
                if std::mem::take(&mut self.is_muted) || self.blocks.open != Some(Open::Other) => {}
            "content_block_delta"
                if self.is_muted || (text.is_none() && self.blocks.open.is_none()) => {}
            _ if let Some(text) = text => self.say(text, false, flow)?,
            kind => {
                if matches!(kind, "content_block_start" | "message_delta" | "message_stop") {
                    self.say("", true, flow)?;
                }
                self.guard(&event, flow);
                self.emit(event, flow);
            }
        }
        Ok(())
    }

    fn forget_held(&mut self) {
        self.blocks = self.before_held;
    }
}
