//! The turns of a messages request, as chat messages.

use std::mem::take;

use super::to_chat::function_of;
use super::{Draft, Unsupported, text, unknown, unsupported};
use crate::translate::{ids, reasoning};
use crate::wire::json::{Array, Json, NULL, Object, Text, Verbatim, object};

pub(super) fn write(
    system: Json<'_>,
    turns: Json<'_>,
    draft: &mut Draft<'_>,
) -> Result<(), Unsupported> {
    let mut writer =
        Writer { draft, done: Array::default(), assistant: None, after_results: Array::default() };
    writer.system(system)?;
    turns.try_elements(|turn| {
        let [role, content] = turn.pick(["role", "content"]);
        match role.word() {
            "assistant" => writer.assistant(content),
            "user" => writer.user(content),
            "system" => writer.system(content),
            _ => unknown("a turn", role),
        }
    })?;
    writer.draft.is_prefill = writer.assistant.is_some();
    writer.end_assistant();
    writer.done.append(&mut writer.after_results);
    writer.draft.require("messages", "messages", writer.done)
}

struct Writer<'a, 'b> {
    draft: &'a mut Draft<'b>,
    done: Array,
    /// Neighbours are folded into one, so that nothing comes between calls and their results.
    assistant: Option<Assistant>,
    /// For the same reason, the user's words wait until all the results are out.
    after_results: Array,
}

#[derive(Default)]
struct Assistant {
    text: Text,
    reasoning: Text,
    calls: Array,
    /// What the backend wants back with the next call.
    extra: String,
}

/// Visits a content's blocks, with their types and texts. A string is one block of text.
fn blocks<'a>(
    content: Json<'a>,
    draft: &mut Draft<'_>,
    mut visit: impl FnMut(&str, Json<'a>, &mut Draft<'_>) -> Result<(), Unsupported>,
) -> Result<(), Unsupported> {
    match content {
        _ if content.is_string() => visit("text", content, draft),
        _ if !content.is_array() && !content.is_null() => {
            unsupported("content that is neither text nor blocks")
        }
        _ => content.try_elements(|block| {
            let [kind, words, cache] = block.pick(["type", "text", "cache_control"]);
            draft.drop_hint("cache_control", cache);
            visit(kind.word(), if kind.word() == "text" { words } else { block }, draft)
        }),
    }
}

impl Writer<'_, '_> {
    fn system(&mut self, content: Json<'_>) -> Result<(), Unsupported> {
        let mut words = Text::default();
        blocks(content, self.draft, |kind, block, _| match kind {
            "text" => {
                words.push(r"\n\n", block);
                Ok(())
            }
            _ => unknown("a system block", block.get("type")),
        })?;
        self.end_assistant();
        self.after_results
            .push(words.non_empty().map(|it| object! { "role": "system", "content": it }));
        Ok(())
    }

    fn assistant(&mut self, content: Json<'_>) -> Result<(), Unsupported> {
        self.done.append(&mut self.after_results);
        let turn = self.assistant.get_or_insert_default();
        blocks(content, self.draft, |kind, block, draft| {
            match kind {
                "text" => turn.text.push("", block),
                "tool_use" => turn.call(block, draft)?,
                "thinking" | "redacted_thinking" => {
                    let [thinking, signature] = block.pick(["thinking", "signature"]);
                    match reasoning::unmark(
                        &signature.as_str().unwrap_or_default(),
                        &draft.target.tag,
                    ) {
                        Some(extra) => turn.extra = extra.into(),
                        None if draft.target.quirks.needs_reasoning => {}
                        None => {
                            draft.dropped.add("thinking");
                            return Ok(());
                        }
                    }
                    turn.reasoning.push("", thinking);
                }
                _ => return unknown("a block", block.get("type")),
            }
            Ok(())
        })
    }

    fn end_assistant(&mut self) {
        let Some(Assistant { text, reasoning, calls, .. }) = self.assistant.take() else { return };
        let mut turn = object! { "role": "assistant" };
        match text.non_empty() {
            Some(text) => turn.set("content", text),
            None if calls.is_empty() => turn.set("content", ""),
            None => turn.set("content", NULL),
        }
        match reasoning.non_empty() {
            None if self.draft.target.quirks.needs_reasoning && !calls.is_empty() => {
                turn.set("reasoning_content", " ")
            }
            reasoning => turn.set("reasoning_content", reasoning),
        }
        self.done.push(turn.with("tool_calls", calls.non_empty()));
    }

    fn user(&mut self, content: Json<'_>) -> Result<(), Unsupported> {
        self.end_assistant();
        let mut turn = User::default();
        blocks(content, self.draft, |kind, block, draft| match kind {
            "tool_result" => turn.result(block, &mut self.done, draft),
            "text" if turn.result.is_some() && draft.target.quirks.refuses_user_after_tool => {
                turn.result.iter_mut().for_each(|(_, words)| words.push(r"\n\n", block));
                draft.dropped.add("role");
                Ok(())
            }
            _ => turn.part(kind, block),
        })?;
        self.done.push(turn.end_result());
        let user = object! { "role": "user" };
        match (turn.count, turn.first_text) {
            (0, _) => {}
            (1, Some(words)) => self.after_results.push(user.with("content", words)),
            _ => self.after_results.push(user.with("content", turn.parts)),
        }
        Ok(())
    }
}

impl Assistant {
    fn call(&mut self, block: Json<'_>, draft: &mut Draft<'_>) -> Result<(), Unsupported> {
        let ([id, name, input], quirks) =
            (block.pick(["id", "name", "input"]), draft.target.quirks);
        let (id, extra) = (text(id, "a tool call with no id")?, take(&mut self.extra));
        draft.context.ids.note(&id);
        let arguments = String::from_utf8_lossy(if input.is_null() { b"{}" } else { input.text() });
        let function = object! { "name": draft.tool_name(name)?, "arguments": arguments };
        let call = function_of(function).with("id", ids::for_chat(&id, quirks.ids));
        self.calls.push(match Json::parse(extra.as_bytes()) {
            Ok(extra) => call.with("extra_content", Verbatim(extra.text())),
            Err(_) => call.with(
                "extra_content",
                quirks.stand_in_signature().filter(|_| self.calls.is_empty()),
            ),
        });
        Ok(())
    }
}

#[derive(Default)]
struct User<'a> {
    /// The latest result's id and text.
    result: Option<(String, Text)>,
    parts: Array,
    count: usize,
    first_text: Option<Json<'a>>,
}

impl<'a> User<'a> {
    /// A chat result holds only text, so its images follow as the user's.
    fn result(
        &mut self,
        block: Json<'a>,
        done: &mut Array,
        draft: &mut Draft<'_>,
    ) -> Result<(), Unsupported> {
        done.push(self.end_result());
        let ([id, content, is_error], mut words) =
            (block.pick(["tool_use_id", "content", "is_error"]), Text::default());
        draft.drop_hint("is_error", is_error);
        blocks(content, draft, |kind, block, draft| match kind {
            "text" => {
                words.push(r"\n", block);
                Ok(())
            }
            _ => {
                draft.dropped.add("role");
                self.part(kind, block)
            }
        })?;
        let id = ids::for_chat(&text(id, "a tool result with no id")?, draft.target.quirks.ids);
        self.result = Some((id, words));
        Ok(())
    }

    fn end_result(&mut self) -> Option<Object> {
        let (id, words) = self.result.take()?;
        Some(object! { "role": "tool", "tool_call_id": id, "content": words })
    }

    fn part(&mut self, kind: &str, block: Json<'a>) -> Result<(), Unsupported> {
        self.parts.push(match kind {
            "text" => object! { "type": "text", "text": block },
            "image" => object! { "type": "image_url", "image_url": object! { "url": image_url(block.get("source"))? } },
            _ => return unknown("a block", block.get("type")),
        });
        self.first_text = (self.count == 0 && kind == "text").then_some(block);
        self.count += 1;
        Ok(())
    }
}

fn image_url(source: Json<'_>) -> Result<String, Unsupported> {
    let [kind, url, media_type, data] = source.pick(["type", "url", "media_type", "data"]);
    let text = |value| text(value, "an image with no source");
    match kind.word() {
        "url" => Ok(text(url)?.into()),
        "base64" => Ok(format!("data:{};base64,{}", text(media_type)?, text(data)?)),
        _ => unknown("an image", kind),
    }
}
