//! Joins responses.

use serde_json::{Value, json};

use super::{Diverged, Flow, LONGEST_TEXT, MOST_HELD, Protocol};
use crate::conversation::responses::output_text;
use crate::conversation::seal::MARK;
use crate::model::items::new_id;
use crate::wire::framing::write_event;
use crate::wire::json::Write;

/// The calls that the caller runs itself. A hosted tool has acted, so nothing can take over after one.
const CALLS: [&str; 3] = ["function_call", "custom_tool_call", "tool_search_call"];

#[derive(Default)]
pub(super) struct Responses {
    /// The first stream's.
    id: Value,
    seen: Seen,
    /// The same, as it was when holding began.
    before_held: Seen,
    /// The calls of a continuation: each one's index there, and its index and id here.
    calls: Vec<(Value, usize, String)>,
    /// Pieces have come of the continuation's message in progress.
    has_spoken: bool,
}

/// What has been written.
#[derive(Clone, Default)]
struct Seen {
    sequence: u64,
    items: Vec<Value>,
    bytes: usize,
    /// The message or reasoning that is not done.
    open: Option<Open>,
}

#[derive(Clone)]
struct Open {
    index: usize,
    /// The text of its part in progress, and whether that text is done.
    part: Option<(String, bool)>,
}

fn name_of(event: &Value) -> &str {
    event["type"].as_str().and_then(|it| it.strip_prefix("response.")).unwrap_or_default()
}

impl Seen {
    /// Fails at what no continuation could take over from.
    fn follow(&mut self, event: &Value, bytes: usize) -> Result<(), Diverged> {
        self.sequence =
            event["sequence_number"].as_u64().unwrap_or(self.sequence).saturating_add(1);
        let (item, kind) = (&event["item"], event["item"]["type"].as_str().unwrap_or_default());
        let is_prose = matches!(kind, "message" | "reasoning");
        self.bytes += if item.is_object() || event["part"].is_object() { bytes } else { 0 };
        match (name_of(event), &mut self.open) {
            _ if self.bytes > 2 * MOST_HELD => return Err(Diverged),
            ("output_item.added", open) if event["output_index"] == self.items.len() => {
                if open.is_some() || !(is_prose || CALLS.contains(&kind)) {
                    return Err(Diverged);
                }
                *open = is_prose.then_some(Open { index: self.items.len(), part: None });
                self.items.push(item.clone());
            }
            ("output_item.done", open) => {
                let index = event["output_index"].as_u64().ok_or(Diverged)? as usize;
                *self.items.get_mut(index).ok_or(Diverged)? = item.clone();
                open.take_if(|it| it.index == index);
            }
            ("content_part.added", Some(open)) if event["part"]["type"] == "output_text" => {
                open.part = Some(Default::default());
            }
            ("output_text.delta", Some(Open { part: Some((text, _)), .. }))
                if text.len() < LONGEST_TEXT =>
            {
                text.extend(event["delta"].as_str());
            }
            ("output_text.done", Some(Open { part: Some((_, is_done)), .. })) => *is_done = true,
            ("content_part.done", Some(open)) if open.part.is_some() => {
                let item = &mut self.items[open.index];
                let earlier = item["content"].as_array().into_iter().flatten().cloned();
                (item["content"], open.part) =
                    (earlier.chain([event["part"].clone()]).collect(), None);
            }
            ("output_item.added" | "output_text.delta" | "refusal.delta", _) => {
                return Err(Diverged);
            }
            _ => {}
        }
        Ok(())
    }
}

impl Responses {
    /// Writes an event of ours, or of a continuation.
    fn emit(&mut self, name: &str, mut event: Value, flow: &mut Flow) -> Result<(), Diverged> {
        let name = format!("response.{}", name.replace(char::is_control, ""));
        (event["type"], event["sequence_number"]) =
            (name.clone().into(), self.seen.sequence.into());
        let mut bytes = Vec::new();
        write_event(&mut bytes, Some(&name), &event);
        flow.write(&bytes);
        self.seen.follow(&event, bytes.len())
    }

    /// The same, for an event about the open item's part.
    fn emit_inside(
        &mut self,
        name: &str,
        mut event: Value,
        flow: &mut Flow,
    ) -> Result<(), Diverged> {
        let index = self.seen.open.as_ref().ok_or(Diverged)?.index;
        let item = &self.seen.items[index];
        (event["item_id"], event["output_index"]) = (item["id"].clone(), index.into());
        event["content_index"] = item["content"].as_array().map_or(0, Vec::len).into();
        self.emit(name, event, flow)
    }

    fn close(&mut self, flow: &mut Flow) -> Result<(), Diverged> {
        let Some(Open { index, part }) = self.seen.open.clone() else { return Ok(()) };
        if let Some((text, is_done)) = part {
            if !is_done {
                self.emit_inside(
                    "output_text.done",
                    json!({ "text": text, "logprobs": [] }),
                    flow,
                )?;
            }
            self.emit_inside("content_part.done", json!({ "part": part_of(&text) }), flow)?;
        }
        let mut item = self.seen.items[index].clone();
        match item["type"] == "reasoning" {
            // Half a thought cannot be sent back. With this mark, it is left out of the next request.
            true => item["encrypted_content"] = MARK.into(),
            false => item["status"] = "completed".into(),
        }
        self.emit("output_item.done", json!({ "output_index": index, "item": item }), flow)
    }

    /// A continuation's text goes on in the message that was cut.
    fn say(&mut self, piece: &str, is_last: bool, flow: &mut Flow) -> Result<(), Diverged> {
        let news = flow.news(piece, is_last)?;
        if !news.is_empty() {
            let takes_text = |open: &Open| {
                self.seen.items[open.index]["type"] == "message"
                    && !matches!(open.part, Some((_, true)))
            };
            if !self.seen.open.as_ref().is_some_and(takes_text) {
                self.close(flow)?;
                let item = json!({ "id": new_id("msg"), "type": "message", "role": "assistant", "status": "in_progress", "content": [] });
                self.emit(
                    "output_item.added",
                    json!({ "output_index": self.seen.items.len(), "item": item }),
                    flow,
                )?;
            }
            if self.seen.open.as_ref().is_some_and(|it| it.part.is_none()) {
                self.emit_inside("content_part.added", json!({ "part": part_of("") }), flow)?;
            }
            self.emit_inside("output_text.delta", json!({ "delta": news, "logprobs": [] }), flow)?;
        }
        if is_last { self.close(flow) } else { Ok(()) }
    }

    /// Holds a tool call, and all that follows it.
    fn guard(&mut self, event: &Value, flow: &mut Flow) {
        if event["item"]["type"].as_str().is_some_and(|it| CALLS.contains(&it))
            && flow.held.is_none()
        {
            self.before_held = self.seen.clone();
            flow.hold();
        }
    }

    /// Its reasoning would start again, so that is left out. Its calls then need ids that no backend knows.
    fn continue_with(&mut self, mut event: Value, flow: &mut Flow) -> Result<(), Diverged> {
        let (name, theirs) = (name_of(&event).to_owned(), event["output_index"].clone());
        match (&*name, event["item"]["type"].as_str()) {
            ("output_text.delta", _) => {
                self.has_spoken = true;
                return self.say(event["delta"].as_str().unwrap_or_default(), false, flow);
            }
            ("output_item.done", Some("message")) if !std::mem::take(&mut self.has_spoken) => {
                let parts = event["item"]["content"].as_array().into_iter().flatten();
                return self.say(
                    &String::from_iter(parts.filter_map(|it| it["text"].as_str())),
                    false,
                    flow,
                );
            }
            (_, Some("message" | "reasoning")) => return Ok(()),
            ("output_item.added", Some(kind)) if CALLS.contains(&kind) => {
                let prefix = event["item"]["id"]
                    .as_str()
                    .and_then(|it| it.split_once('_'))
                    .map_or("fc", |it| it.0);
                self.say("", true, flow)?;
                self.guard(&event, flow);
                self.calls.push((theirs.clone(), self.seen.items.len(), new_id(prefix)));
            }
            ("output_item.added" | "refusal.delta", _) => return Err(Diverged),
            _ => {}
        }
        let Some((_, index, id)) = self.calls.iter().find(|it| it.0 == theirs) else {
            return if event["item"].is_object() { Err(Diverged) } else { Ok(()) };
        };
        event["output_index"] = (*index).into();
        for place in ["/item_id", "/item/id"] {
            event.pointer_mut(place).into_iter().for_each(|it| *it = id.clone().into());
        }
        self.emit(&name, event, flow)
    }

    fn end(&mut self, mut event: Value, flow: &mut Flow) -> Result<(), Diverged> {
        self.say("", true, flow)?;
        flow.give_up();
        let response = event.get_mut("response").filter(|it| it.is_object()).ok_or(Diverged)?;
        (response["id"], response["output"]) = (self.id.clone(), self.seen.items.clone().into());
        response["store"] = false.into();
        let name = name_of(&event).to_owned();
        self.emit(&name, event, flow)
    }
}

fn part_of(text: &str) -> Value {
    serde_json::from_slice(&output_text(text).to_json()).expect("we wrote it")
}

impl Protocol for Responses {
    fn read(&mut self, mut event: Value, raw: &[u8], flow: &mut Flow) -> Result<(), Diverged> {
        flow.count(&event["delta"]);
        event.pointer_mut("/response/usage").into_iter().for_each(|it| flow.sum(it));
        let is_last = matches!(name_of(&event), "completed" | "incomplete");
        if flow.is_joined() {
            return if is_last { self.end(event, flow) } else { self.continue_with(event, flow) };
        }
        if self.id.is_null() {
            self.id = event["response"]["id"].clone();
        }
        self.guard(&event, flow);
        if name_of(&event) == "output_text.delta" {
            flow.news(event["delta"].as_str().unwrap_or_default(), false)?;
        }
        if is_last || !flow.can_resume || self.seen.follow(&event, raw.len()).is_err() {
            flow.give_up();
        }
        flow.write(raw);
        Ok(())
    }

    fn forget_held(&mut self) {
        self.seen = std::mem::take(&mut self.before_held);
        self.calls.clear();
    }
}
