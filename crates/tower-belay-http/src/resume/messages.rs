//! Joins messages.

use serde_json::{Value, json};

use super::{Diverged, Flow, Protocol};
use crate::conversation::seal::MARK;
use crate::wire::framing::write_event;

#[derive(Default)]
pub(super) struct Messages {
    blocks: Blocks,
    /// The same, as they were when holding began.
    before_held: Blocks,
    /// All that is held is the start of a text block. A block that stayed empty could not be sent back.
    holds_start: bool,
    /// The caller has blocks already, so a continuation's thinking would start again or come after them.
    mutes_thinking: bool,
    /// The block in progress is such thinking.
    is_muted: bool,
    /// The signature of an empty block that stands for it before the next tool call.
    stand_in: Option<String>,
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
            let delta = json!({ "type": "signature_delta", "signature": MARK });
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

    /// Tells the next request that this turn lacks the thinking that led to its tool call.
    fn emit_stand_in(&mut self, flow: &mut Flow) {
        let Some(signature) = self.stand_in.take() else { return };
        let block = json!({ "type": "thinking", "thinking": "", "signature": "" });
        self.emit(json!({ "type": "content_block_start", "content_block": block }), flow);
        let delta = json!({ "type": "signature_delta", "signature": signature });
        self.emit(json!({ "type": "content_block_delta", "delta": delta }), flow);
        self.close(flow);
    }

    fn hold(&mut self, flow: &mut Flow) {
        self.before_held = self.blocks;
        flow.hold();
    }

    /// Holds a tool call, and gives up on what no continuation could take over from.
    fn guard(&mut self, event: &Value, flow: &mut Flow) {
        flow.note_arguments(&event["delta"]["partial_json"]);
        match (event["type"].as_str(), event["content_block"]["type"].as_str()) {
            (_, Some("tool_use")) if flow.held.is_none() => self.hold(flow),
            (Some("message_delta"), _) => {
                flow.owes_ending = true;
                flow.give_up();
            }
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
            "message_stop" => {
                if flow.is_joined() && !flow.holds_half_a_call() {
                    self.say("", true, flow)?;
                }
                flow.write_ending(raw);
            }
            _ if !flow.is_joined() => {
                if std::mem::take(&mut self.holds_start) {
                    flow.release();
                }
                if block == Some("text") && text == Some("") && flow.held.is_none() {
                    self.hold(flow);
                    self.holds_start = true;
                }
                self.guard(&event, flow);
                flow.news(text.unwrap_or_default(), false)?;
                self.follow(&event);
                flow.write(raw);
            }
            "message_start" => {
                (self.is_muted, self.stand_in) = (false, None);
                self.mutes_thinking = self.blocks.closed > 0 || self.blocks.open.is_some();
            }
            "content_block_start"
                if self.mutes_thinking
                    && matches!(block, Some("thinking" | "redacted_thinking")) =>
            {
                (self.is_muted, self.stand_in) = (true, Some(MARK.into()));
            }
            "content_block_delta" if self.is_muted => {
                let ours = event["delta"]["signature"].as_str().filter(|it| it.starts_with(MARK));
                ours.into_iter().for_each(|it| self.stand_in = Some(it.into()));
            }
            "content_block_stop"
                if std::mem::take(&mut self.is_muted) || self.blocks.open != Some(Open::Other) => {}
            "content_block_delta" if text.is_none() && self.blocks.open.is_none() => {}
            _ if let Some(text) = text => self.say(text, false, flow)?,
            kind => {
                if matches!(kind, "content_block_start" | "message_delta") {
                    self.say("", true, flow)?;
                }
                self.guard(&event, flow);
                if block == Some("tool_use") {
                    self.emit_stand_in(flow);
                }
                self.emit(event, flow);
            }
        }
        Ok(())
    }

    fn forget_held(&mut self) {
        self.blocks = self.before_held;
    }
}
