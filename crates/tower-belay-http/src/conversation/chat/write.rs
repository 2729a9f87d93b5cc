//! Writes a request.

use std::mem::take;

use crate::conversation::draft::Draft;
use crate::conversation::request::{
    Call, Content, Conversation, Part, Role, Thought, Unsupported, unsupported,
};
use crate::conversation::{LATER_SYSTEM, ids};
use crate::wire::json::{Array, Json, NULL, Object, Text, object};

const MOST_STOPS: usize = 4;

pub(in crate::conversation) fn write(
    asked: &Conversation,
    draft: &mut Draft,
) -> Result<(), Unsupported> {
    draft.openai_hints(asked);
    if let Some((name, stops)) = &asked.stops {
        if stops.len() > MOST_STOPS {
            return unsupported("more than four stop sequences");
        }
        draft.require(name, "stop", Array::from_iter(stops))?;
    }
    let is_new = match draft.target.quirks.takes_max_completion_tokens {
        true => !draft.refuses("max_completion_tokens"),
        false => draft.refuses("max_tokens"),
    };
    let limit = draft.limit(asked.limit, None)?;
    draft.require(
        "max_tokens",
        if is_new { "max_completion_tokens" } else { "max_tokens" },
        limit,
    )?;
    if let Some((name, level)) = draft.effort(asked) {
        draft.hint(name, "reasoning_effort", level);
    }
    if let Some((name, format)) = &asked.format {
        let format = match draft.openai_schema(format) {
            Some(schema) => object! { "type": "json_schema", "json_schema": schema },
            None => object! { "type": "json_object" },
        };
        draft.require(name, "response_format", format)?;
    }
    tools(asked, draft)?;

    let mut writer = Writer::default();
    for turn in &asked.turns {
        match turn.role {
            Role::System => writer.system(&turn.parts, draft)?,
            Role::User => writer.user(&turn.parts, draft)?,
            Role::Assistant => writer.assistant(&turn.parts, draft)?,
        }
    }
    writer.end_assistant(draft);
    writer.end_results();
    draft.require("messages", "messages", writer.done)
}

fn tools(asked: &Conversation, draft: &mut Draft) -> Result<(), Unsupported> {
    if asked.tools.is_empty() {
        return Ok(());
    }
    if draft.is_prefill && draft.target.quirks.refuses_prefill_with_tools {
        return unsupported("a prefill together with tools");
    }
    let functions = Array::from_iter(asked.tools.iter().map(|tool| {
        let (function, is_strict) = draft.openai_function(tool);
        function_of(function.with("strict", is_strict.then_some(true)))
    }));
    draft.require("tools", "tools", functions)?;
    draft.openai_choice(asked, |name| function_of(object! { "name": name }))
}

fn function_of(function: Object) -> Object {
    object! { "type": "function", "function": function }
}

#[derive(Default)]
struct Writer {
    done: Array,
    has_begun: bool,
    /// Neighbours are folded into one, so that nothing comes between calls and their results.
    assistant: Option<Assistant>,
    /// The latest result's id and text.
    result: Option<(String, Text)>,
    /// For the same reason, other turns wait until all the results are out.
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

impl Writer {
    fn system(&mut self, parts: &[Part], draft: &mut Draft) -> Result<(), Unsupported> {
        if self.has_begun && draft.refuses(LATER_SYSTEM) {
            draft.dropped.add("role");
            return self.user(parts, draft);
        }
        let mut words = Text::default();
        for part in parts {
            let Part::Content(Content::Text(text)) = part else {
                return unsupported("a system turn that is not text");
            };
            words.append(r"\n\n", text);
        }
        self.end_assistant(draft);
        self.after_results
            .push(words.non_empty().map(|it| object! { "role": "system", "content": it }));
        Ok(())
    }

    fn assistant(&mut self, parts: &[Part], draft: &mut Draft) -> Result<(), Unsupported> {
        self.end_results();
        self.has_begun = true;
        let turn = self.assistant.get_or_insert_default();
        for part in parts {
            match part {
                Part::Content(Content::Text(text)) => turn.text.append("", text),
                Part::Thought(thought) => turn.think(thought, draft),
                Part::Call(call) => turn.call(call, draft),
                Part::Content(_) | Part::Result { .. } => {
                    return unsupported("an assistant's turn with media or results");
                }
            }
        }
        Ok(())
    }

    fn end_assistant(&mut self, draft: &Draft) {
        let Some(Assistant { text, reasoning, calls, .. }) = self.assistant.take() else { return };
        let mut turn = object! { "role": "assistant" };
        match text.is_empty() && !calls.is_empty() {
            true => turn.set("content", NULL),
            false => turn.set("content", text),
        }
        match reasoning.non_empty() {
            None if draft.target.quirks.needs_reasoning && !calls.is_empty() => {
                turn.set("reasoning_content", " ")
            }
            reasoning => turn.set("reasoning_content", reasoning),
        }
        self.done.push(turn.with("tool_calls", calls.non_empty()));
    }

    fn user(&mut self, parts: &[Part], draft: &mut Draft) -> Result<(), Unsupported> {
        self.end_assistant(draft);
        self.has_begun = true;
        let mut own = Vec::new();
        for part in parts {
            match (part, &mut self.result) {
                (Part::Result { id, content, is_error }, _) => {
                    self.end_result();
                    is_error.then(|| draft.dropped.add("is_error"));
                    let mut words = Text::default();
                    for content in content {
                        match content {
                            Content::Text(text) => words.append(r"\n", text),
                            // A result holds only text, so its media follow as the user's.
                            media => {
                                draft.dropped.add("role");
                                own.push(media);
                            }
                        }
                    }
                    self.result = Some((ids::fitted(id, draft.target.quirks.ids), words));
                }
                (Part::Content(Content::Text(text)), Some((_, words)))
                    if draft.target.quirks.refuses_user_after_tool =>
                {
                    words.append(r"\n\n", text);
                    draft.dropped.add("role");
                }
                (Part::Content(content), _) => own.push(content),
                (Part::Thought(_) | Part::Call(_), _) => {
                    return unsupported("a user's turn with thinking or calls");
                }
            }
        }
        let user = object! { "role": "user" };
        match own[..] {
            [] => {}
            [Content::Text(words)] => self.after_results.push(user.with("content", words)),
            _ => {
                let parts: Result<Array, _> = own.iter().map(|it| part(it, draft)).collect();
                self.after_results.push(user.with("content", parts?));
            }
        }
        Ok(())
    }

    fn end_result(&mut self) {
        let result = self.result.take();
        self.done.push(
            result.map(
                |(id, words)| object! { "role": "tool", "tool_call_id": id, "content": words },
            ),
        );
    }

    fn end_results(&mut self) {
        self.end_result();
        self.done.append(&mut self.after_results);
    }
}

impl Assistant {
    fn think(&mut self, thought: &Thought, draft: &mut Draft) {
        if thought.is_by(&draft.target.tag) {
            self.extra.clone_from(&thought.seal.data);
        } else if !draft.target.quirks.needs_reasoning {
            return draft.dropped.add("thinking");
        }
        self.reasoning.append("", &thought.text);
    }

    fn call(&mut self, call: &Call, draft: &mut Draft) {
        let (quirks, extra) = (draft.target.quirks, take(&mut self.extra));
        draft.ids.note(&call.id);
        let function =
            object! { "name": draft.names.encode(&call.name), "arguments": &call.arguments };
        let call = function_of(function).with("id", ids::fitted(&call.id, quirks.ids));
        let stand_in = quirks.stand_in_signature().filter(|_| self.calls.is_empty());
        self.calls.push(match Json::parse(extra.as_bytes()) {
            Ok(extra) => call.with("extra_content", extra),
            Err(_) => call.with("extra_content", stand_in),
        });
    }
}

fn part(content: &Content, draft: &Draft) -> Result<Object, Unsupported> {
    draft.check(content)?;
    Ok(match content {
        Content::Text(text) => object! { "type": "text", "text": text },
        Content::Image { url, detail } => {
            object! { "type": "image_url", "image_url": object! { "url": url, "detail": detail } }
        }
        Content::File { url, name } if url.starts_with("data:application/pdf") => {
            let name = name.as_deref().unwrap_or("document.pdf");
            object! { "type": "file", "file": object! { "filename": name, "file_data": url } }
        }
        Content::File { .. } => return unsupported("a file that is not a PDF in base64"),
    })
}
