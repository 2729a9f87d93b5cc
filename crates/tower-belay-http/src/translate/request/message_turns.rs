//! Chat messages, as the system prompt and the turns of a messages request.

use std::collections::{HashMap, VecDeque};

use super::{Draft, Unsupported, text, unknown, unsupported};
use crate::translate::reasoning::{SIGNATURES, signed_blocks};
use crate::wire::json::{Array, Json, Object, object};

const IMAGE_TYPES: &[&str] = &["image/jpeg", "image/png", "image/gif", "image/webp"];
const FIELDS: [&str; 11] = [
    "role",
    "content",
    "tool_calls",
    "tool_call_id",
    "reasoning_content",
    SIGNATURES,
    "refusal",
    "name",
    "audio",
    "function_call",
    "cache_control",
];

pub(super) fn write(turns: Json<'_>, draft: &mut Draft<'_>) -> Result<(), Unsupported> {
    let mut writer = Writer::default();
    turns.try_elements(|turn| writer.add(turn, draft))?;
    draft.is_prefill = writer.role == "assistant";
    let ends_blank = writer.leading.is_empty() && writer.blocks.is_empty();
    let is_in_tool_loop = writer.role == "user" && !writer.leading.is_empty();
    draft.rules_out_thinking |= is_in_tool_loop && !writer.has_thought;
    writer.begin("")?;
    if ends_blank || !writer.unanswered.is_empty() {
        return unsupported("a conversation that ends in a blank turn, or in a tool call");
    }
    draft.require("system", "system", writer.system.non_empty())?;
    if draft.has_cache_mark {
        draft.hint("cache_control", "cache_control", object! { "type": "ephemeral" });
    }
    draft.require("messages", "messages", writer.done)
}

#[derive(Default)]
struct Writer {
    system: Array,
    done: Array,
    /// The turn in progress. Its results or thinking have to come before all else.
    role: &'static str,
    leading: Array,
    blocks: Array,
    /// The calls that still lack a result: their new ids by the caller's, which several may share.
    unanswered: HashMap<String, VecDeque<String>>,
    /// Whether the tool loop in progress has signed thinking.
    has_thought: bool,
}

impl Writer {
    fn begin(&mut self, role: &'static str) -> Result<(), Unsupported> {
        if self.role == role {
            return Ok(());
        }
        if self.role == "user" && !self.unanswered.is_empty() {
            return unsupported("a tool call that has no result");
        }
        self.has_thought &= self.role != "user" || !self.leading.is_empty();
        self.leading.append(&mut self.blocks);
        let content = std::mem::take(&mut self.leading).non_empty();
        self.done.push(content.map(|content| object! { "role": self.role, "content": content }));
        self.role = role;
        Ok(())
    }

    fn add(&mut self, turn: Json<'_>, draft: &mut Draft<'_>) -> Result<(), Unsupported> {
        let [
            role,
            content,
            calls,
            answers,
            reasoning,
            signatures,
            refusal,
            name,
            audio,
            old_call,
            cache,
        ] = turn.pick(FIELDS);
        draft.has_cache_mark |= cache.is_object();
        if audio.says_anything() || old_call.says_anything() {
            return unsupported("a turn with `audio` or `function_call`");
        }
        let mut blocks = content_blocks(content, draft)?;
        match role.word() {
            "system" | "developer" if self.role.is_empty() => {
                self.system.append(&mut blocks);
                return Ok(());
            }
            "tool" => return self.result(answers, blocks),
            "user" => self.begin("user")?,
            // Moving it to the top would change every later turn's prefix.
            "system" | "developer" => {
                draft.dropped.add("role");
                self.begin("user")?;
            }
            "assistant" => {
                self.begin("assistant")?;
                let [words, lines] =
                    [reasoning, signatures].map(|it| it.as_str().unwrap_or_default());
                match signed_blocks(&words, &lines, &draft.target.tag) {
                    Some(mut thinking) => {
                        self.leading.append(&mut thinking);
                        self.has_thought = true;
                    }
                    None => draft.drop_hint("reasoning_content", reasoning),
                }
                blocks.push(text_block(refusal));
                calls.try_elements(|call| self.call(call, draft).map(|call| blocks.push(call)))?;
            }
            _ => return unknown("a turn", role),
        }
        draft.drop_hint("name", name);
        self.blocks.append(&mut blocks);
        Ok(())
    }

    fn call(&mut self, call: Json<'_>, draft: &mut Draft<'_>) -> Result<Object, Unsupported> {
        let [id, function] = call.pick(["id", "function"]);
        let [name, arguments] = function.pick(["name", "arguments"]);
        let (name, callers_id) = (draft.tool_name(name)?, text(id, "a tool call with no id")?);
        let id = draft.context.ids.next(&callers_id);
        let written = match arguments.is_string() {
            true => text(arguments, "a tool call whose arguments are not Unicode")?,
            false => {
                String::from_utf8_lossy(if arguments.is_null() { b"" } else { arguments.text() })
            }
        };
        let input = match written.trim() {
            "" => Json::parse(b"{}"),
            written => Json::parse(written.as_bytes()),
        };
        let Some(input) = input.ok().filter(|it| it.is_object()) else {
            return unsupported("a tool call whose arguments are not a JSON object");
        };
        self.unanswered.entry(callers_id.into()).or_default().push_back(id.clone());
        Ok(object! { "type": "tool_use", "id": id, "name": name, "input": input })
    }

    fn result(&mut self, id: Json<'_>, content: Array) -> Result<(), Unsupported> {
        self.begin("user")?;
        let callers_id = text(id, "a tool result with no id")?;
        let Some((callers_id, mut ids)) = self.unanswered.remove_entry(&*callers_id) else {
            return unsupported("a tool result that follows no call");
        };
        let id = ids.pop_front();
        self.unanswered.extend((!ids.is_empty()).then_some((callers_id, ids)));
        self.leading.push(
            object! { "type": "tool_result", "tool_use_id": id, "content": content.non_empty() },
        );
        Ok(())
    }
}

fn content_blocks(content: Json<'_>, draft: &mut Draft<'_>) -> Result<Array, Unsupported> {
    if content.is_string() || content.is_null() {
        return Ok(Array::default().with(text_block(content)));
    }
    if !content.is_array() {
        return unsupported("content that is neither text nor parts");
    }
    let mut blocks = Array::default();
    content.try_elements(|part| {
        let [kind, words, refusal, image, cache] =
            part.pick(["type", "text", "refusal", "image_url", "cache_control"]);
        draft.has_cache_mark |= cache.is_object();
        blocks.push(match kind.word() {
            "text" => text_block(words),
            "refusal" => text_block(refusal),
            "image_url" => Some(object! { "type": "image", "source": image_source(image, draft)? }),
            _ => return unknown("a part", kind),
        });
        Ok(())
    })?;
    Ok(blocks)
}

/// The messages API refuses a block that is blank.
fn text_block(words: Json<'_>) -> Option<Object> {
    (words.is_string() && words.says_anything()).then(|| object! { "type": "text", "text": words })
}

fn image_source(image: Json<'_>, draft: &mut Draft<'_>) -> Result<Object, Unsupported> {
    let [url, detail] =
        if image.is_string() { [image, Json::NULL] } else { image.pick(["url", "detail"]) };
    if detail.word() != "auto" {
        draft.drop_hint("detail", detail);
    }
    let url = text(url, "an image with no URL")?;
    let Some(inline) = url.strip_prefix("data:") else {
        return Ok(object! { "type": "url", "url": url });
    };
    let (media_type, data) = inline.split_once(";base64,").unwrap_or_default();
    let media_type = if media_type == "image/jpg" { "image/jpeg" } else { media_type };
    match IMAGE_TYPES.contains(&media_type) {
        true => Ok(object! { "type": "base64", "media_type": media_type, "data": data }),
        false => unsupported("an image that is not JPEG, PNG, GIF or WebP in base64"),
    }
}
