//! Writes a request.

use super::LEAST_LIMIT;
use crate::conversation::draft::Draft;
use crate::conversation::request::{
    Content, Conversation, Part, Role, Thought, Turn, Unsupported, unsupported,
};
use crate::conversation::{Ids, LATER_SYSTEM, ids};
use crate::wire::json::{Array, Object, Text, object};

pub(in crate::conversation) fn write(
    asked: &Conversation,
    draft: &mut Draft,
) -> Result<(), Unsupported> {
    if let Some((name, _)) = asked.stops {
        return unsupported(format!("`{name}`"));
    }
    draft.openai_hints(asked);
    // The caller could never ask for what was stored.
    if !draft.refuses("store") && !draft.target.sets.contains_key("store") {
        draft.fields.set("store", false);
    }
    let limit = draft.limit(asked.limit, None)?;
    if limit.is_some_and(|it| it < LEAST_LIMIT) {
        draft.dropped.add("max_tokens");
    }
    draft.require("max_tokens", "max_output_tokens", limit.map(|it| it.max(LEAST_LIMIT)))?;
    if let Some((name, level)) = draft.effort(asked) {
        draft.hint(name, "reasoning", object! { "effort": level });
    }
    if let Some((name, format)) = &asked.format {
        let format = match draft.openai_schema(format) {
            Some(schema) => schema.with("type", "json_schema"),
            None => object! { "type": "json_object" },
        };
        draft.require(name, "text", object! { "format": format })?;
    }
    tools(asked, draft)?;

    let (mut items, mut has_begun) = (Array::default(), false);
    for turn in &asked.turns {
        let role = match turn.role {
            Role::System if has_begun && draft.refuses(LATER_SYSTEM) => {
                draft.dropped.add("role");
                "user"
            }
            Role::System => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
        };
        has_begun |= turn.role != Role::System;
        write_turn(role, turn, &mut items, draft)?;
    }
    draft.require("messages", "input", items)
}

fn tools(asked: &Conversation, draft: &mut Draft) -> Result<(), Unsupported> {
    if asked.tools.is_empty() {
        return Ok(());
    }
    let functions = Array::from_iter(asked.tools.iter().map(|tool| {
        // Here a function is strict unless it says otherwise.
        let (function, is_strict) = draft.openai_function(tool);
        function.with("type", "function").with("strict", is_strict)
    }));
    draft.require("tools", "tools", functions)?;
    draft.openai_choice(asked, |name| object! { "type": "function", "name": name })
}

fn write_turn(
    role: &str,
    turn: &Turn,
    items: &mut Array,
    draft: &mut Draft,
) -> Result<(), Unsupported> {
    let mut words = Vec::new();
    for part in &turn.parts {
        let item = match part {
            Part::Content(content) => {
                words.push(content);
                continue;
            }
            Part::Thought(thought) => reasoning(thought, draft),
            Part::Call(call) => {
                draft.ids.note(&call.id);
                Some(object! {
                    "type": "function_call",
                    "call_id": ids::fitted(&call.id, Ids::AtMost40Bytes),
                    "name": draft.names.encode(&call.name),
                    "arguments": &call.arguments,
                })
            }
            Part::Result { id, content, is_error } => {
                is_error.then(|| draft.dropped.add("is_error"));
                let item = object! { "type": "function_call_output", "call_id": ids::fitted(id, Ids::AtMost40Bytes) };
                Some(with_content(item, "output", r"\n", &Vec::from_iter(content), draft)?)
            }
        };
        items.push(message(role, &std::mem::take(&mut words), draft)?);
        items.push(item);
    }
    items.push(message(role, &words, draft)?);
    Ok(())
}

fn message(role: &str, content: &[&Content], draft: &Draft) -> Result<Option<Object>, Unsupported> {
    if content.iter().all(|it| matches!(it, Content::Text(text) if text.is_empty())) {
        return Ok(None);
    }
    let separator = if role == "assistant" { "" } else { r"\n\n" };
    with_content(object! { "type": "message", "role": role }, "content", separator, content, draft)
        .map(Some)
}

/// Text alone is one string, which every role and every server takes.
fn with_content(
    item: Object,
    key: &str,
    separator: &str,
    content: &[&Content],
    draft: &Draft,
) -> Result<Object, Unsupported> {
    let mut words = Text::default();
    for it in content {
        let Content::Text(text) = it else {
            let parts: Result<Array, _> = content.iter().map(|it| part(it, draft)).collect();
            return Ok(item.with(key, parts?));
        };
        words.append(separator, text);
    }
    Ok(item.with(key, words))
}

fn part(content: &Content, draft: &Draft) -> Result<Object, Unsupported> {
    draft.check(content)?;
    Ok(match content {
        Content::Text(text) => object! { "type": "input_text", "text": text },
        Content::Image { url, detail } => {
            object! { "type": "input_image", "image_url": url, "detail": detail.as_deref().unwrap_or("auto") }
        }
        Content::File { url, name } if url.starts_with("data:") => {
            object! { "type": "input_file", "filename": name.as_deref().unwrap_or("document.pdf"), "file_data": url }
        }
        Content::File { url, .. } => object! { "type": "input_file", "file_url": url },
    })
}

/// It has no id, since nothing was stored under one.
fn reasoning(thought: &Thought, draft: &mut Draft) -> Option<Object> {
    if !thought.is_by(&draft.target.tag) || thought.seal.data.is_empty() {
        draft.dropped.add("reasoning");
        return None;
    }
    let summary = (!thought.text.is_empty())
        .then(|| object! { "type": "summary_text", "text": &thought.text });
    Some(
        object! { "type": "reasoning", "summary": Array::from_iter(summary), "encrypted_content": &thought.seal.data },
    )
}
