//! Writes a request's system prompt and turns.

use std::collections::{HashMap, VecDeque};
use std::mem::take;

use crate::conversation::LATER_SYSTEM;
use crate::conversation::draft::Draft;
use crate::conversation::request::{
    Call, Content, Part, Role, Thought, Turn, Unsupported, unsupported,
};
use crate::wire::json::{Array, Json, Object, Text, object};

const IMAGE_TYPES: &[&str] = &["image/jpeg", "image/png", "image/gif", "image/webp"];

pub(super) fn write(turns: &[Turn], draft: &mut Draft) -> Result<(), Unsupported> {
    let mut writer = Writer::default();
    for (at, turn) in turns.iter().enumerate() {
        match turn.role {
            Role::System => writer.system(&turn.parts, draft)?,
            role => {
                writer.begin(Some(role), draft)?;
                for (position, part) in turn.parts.iter().enumerate() {
                    let is_last = (at + 1, position + 1) == (turns.len(), turn.parts.len());
                    writer.add(part, is_last && draft.is_prefill, draft)?;
                }
            }
        }
    }
    let ends_blank =
        writer.leading.is_empty() && writer.blocks.is_empty() && writer.later.is_empty();
    let is_in_tool_loop = writer.role == Some(Role::User) && !writer.leading.is_empty();
    draft.rules_out_thinking |= is_in_tool_loop && !writer.has_thought;
    writer.begin(None, draft)?;
    if ends_blank || !writer.unanswered.is_empty() {
        return unsupported("a conversation that ends in a blank turn, or in a tool call");
    }
    draft.require("system", "system", writer.system.non_empty())?;
    draft.require("messages", "messages", writer.done)
}

#[derive(Default)]
struct Writer {
    system: Array,
    done: Array,
    /// The turn in progress. Its results or first thought have to come before all else.
    role: Option<Role>,
    leading: Array,
    blocks: Array,
    /// A later system turn may only come at the end of a user's.
    later: Array,
    /// The calls that still lack a result: their new ids by the caller's, which several may share.
    unanswered: HashMap<String, VecDeque<String>>,
    /// Whether the tool loop in progress has signed thinking.
    has_thought: bool,
}

impl Writer {
    fn begin(&mut self, role: Option<Role>, draft: &mut Draft) -> Result<(), Unsupported> {
        if self.role == role {
            return Ok(());
        }
        let is_users = self.role == Some(Role::User);
        if is_users && !self.unanswered.is_empty() {
            return unsupported("a tool call that has no result");
        }
        self.has_thought &= !is_users || !self.leading.is_empty();
        self.leading.append(&mut self.blocks);
        if !self.later.is_empty() && (self.leading.is_empty() || draft.refuses(LATER_SYSTEM)) {
            draft.dropped.add("role");
            self.leading.append(&mut self.later);
        }
        let name = if is_users { "user" } else { "assistant" };
        for (role, content) in [(name, take(&mut self.leading)), ("system", take(&mut self.later))]
        {
            self.done.push(content.non_empty().map(|it| object! { "role": role, "content": it }));
        }
        self.role = role;
        Ok(())
    }

    /// Moving a later one to the top would change every later turn's prefix.
    fn system(&mut self, parts: &[Part], draft: &mut Draft) -> Result<(), Unsupported> {
        if self.role.is_some() {
            self.begin(Some(Role::User), draft)?;
        }
        for part in parts {
            let Part::Content(Content::Text(text)) = part else {
                return unsupported("a system turn that is not text");
            };
            if self.role.is_some() { &mut self.later } else { &mut self.system }
                .push(text_block(text));
        }
        Ok(())
    }

    fn add(
        &mut self,
        part: &Part,
        ends_prefill: bool,
        draft: &mut Draft,
    ) -> Result<(), Unsupported> {
        match part {
            Part::Content(Content::Text(text)) if ends_prefill => {
                let words = text.decoded().unwrap_or_default();
                self.blocks.push(text_block(&words.trim_end().into()));
            }
            Part::Content(content) => self.blocks.push(block(content, draft)?),
            Part::Thought(thought) => self.think(thought, draft),
            Part::Call(call) => self.call(call, draft),
            Part::Result { id, content, is_error } => {
                let Some((callers_id, mut ids)) = self.unanswered.remove_entry(id) else {
                    return unsupported("a tool result that follows no call");
                };
                let id = ids.pop_front();
                self.unanswered.extend((!ids.is_empty()).then_some((callers_id, ids)));
                let content: Array =
                    content.iter().map(|it| block(it, draft)).collect::<Result<_, _>>()?;
                self.leading.push(object! {
                    "type": "tool_result",
                    "tool_use_id": id,
                    "content": content.non_empty(),
                    "is_error": is_error.then_some(true),
                });
            }
        }
        Ok(())
    }

    fn think(&mut self, thought: &Thought, draft: &mut Draft) {
        let Thought { text, seal, .. } = thought;
        if !thought.is_by(&draft.target.tag) || seal.data.is_empty() {
            return draft.dropped.add("reasoning_content");
        }
        self.has_thought = true;
        if self.leading.is_empty() { &mut self.leading } else { &mut self.blocks }.push(match seal
            .is_redacted
        {
            true => object! { "type": "redacted_thinking", "data": &seal.data },
            false => object! { "type": "thinking", "thinking": text, "signature": &seal.data },
        });
    }

    fn call(&mut self, call: &Call, draft: &mut Draft) {
        let written = Some(call.arguments.trim()).filter(|it| !it.is_empty()).unwrap_or("{}");
        // Agents keep a model's bad JSON in their history, with the complaint that answered it.
        let input = Json::parse(written.as_bytes()).ok().filter(|it| it.is_object());
        let input = input.map(|it| it.without(&[])).unwrap_or_else(|| {
            draft.dropped.add("arguments");
            object! { "malformed_arguments": written }
        });
        let (id, name) = (draft.ids.next(&call.id), draft.names.encode(&call.name));
        self.blocks.push(object! { "type": "tool_use", "id": &id, "name": name, "input": input });
        self.unanswered.entry(call.id.clone()).or_default().push_back(id);
    }
}

/// This API refuses a block that is blank.
fn text_block(words: &Text) -> Option<Object> {
    (!words.is_blank()).then(|| object! { "type": "text", "text": words })
}

fn block(content: &Content, draft: &mut Draft) -> Result<Option<Object>, Unsupported> {
    draft.check(content)?;
    Ok(Some(match content {
        Content::Text(text) => return Ok(text_block(text)),
        Content::Image { url, detail } => {
            detail.iter().for_each(|_| draft.dropped.add("detail"));
            let why = "an image that is not JPEG, PNG, GIF or WebP in base64";
            object! { "type": "image", "source": source(url, IMAGE_TYPES, why)? }
        }
        Content::File { url, .. } if links_to_another_type(url) => {
            return unsupported("a file that is not a PDF");
        }
        Content::File { url, name } => {
            let source = source(url, &["application/pdf"], "a file that is not a PDF in base64")?;
            object! { "type": "document", "source": source, "title": name }
        }
    }))
}

fn source(url: &str, types: &[&str], otherwise: &'static str) -> Result<Object, Unsupported> {
    let Some(inline) = url.strip_prefix("data:") else {
        return Ok(object! { "type": "url", "url": url });
    };
    let (media_type, data) = inline.split_once(";base64,").unwrap_or_default();
    let media_type = if media_type == "image/jpg" { "image/jpeg" } else { media_type };
    match types.contains(&media_type) {
        true => Ok(object! { "type": "base64", "media_type": media_type, "data": data }),
        false => unsupported(otherwise),
    }
}

fn links_to_another_type(url: &str) -> bool {
    let path =
        url.split(['?', '#']).next().filter(|_| !url.starts_with("data:")).unwrap_or_default();
    let ending =
        path.splitn(4, '/').nth(3).and_then(|it| it.rsplit_once('.')).map_or("pdf", |it| it.1);
    ending.bytes().all(|it| it.is_ascii_alphabetic()) && !ending.eq_ignore_ascii_case("pdf")
}
