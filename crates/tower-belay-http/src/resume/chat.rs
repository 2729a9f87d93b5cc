//! Joins chat completions.

use serde_json::{Map, Value};

use super::{Diverged, Flow, Protocol};
use crate::conversation::seal::SIGNATURES;
use crate::wire::framing::write_event;

const IDENTITY: [&str; 3] = ["id", "created", "model"];
const REASONING: [&str; 4] = ["reasoning_content", "reasoning", "reasoning_details", SIGNATURES];

#[derive(Default)]
pub(super) struct Chat {
    /// The first stream's, which every chunk has.
    identity: Map<String, Value>,
    /// Whether the role has been written, and whether it had been when holding began.
    has_role: bool,
    had_role: bool,
}

fn says_anything(value: &Value) -> bool {
    !(value.is_null() || value == "" || value.as_array().is_some_and(Vec::is_empty))
}

impl Protocol for Chat {
    fn read(&mut self, mut chunk: Value, raw: &[u8], flow: &mut Flow) -> Result<(), Diverged> {
        let choice = &chunk["choices"][0];
        if choice.is_object() && self.identity.is_empty() {
            self.identity.extend(
                IDENTITY.iter().filter_map(|key| Some(((*key).into(), chunk.get(key)?.clone()))),
            );
        }
        let (delta, finishes) = (&choice["delta"], says_anything(&choice["finish_reason"]));
        let (calls, is_known) = (says_anything(&delta["tool_calls"]), |key: &str| {
            ["role", "content", "tool_calls"].contains(&key) || REASONING.contains(&key)
        });
        let mut fields = delta.as_object().into_iter().flatten();
        let is_foreign = fields.any(|(key, value)| !is_known(key) && says_anything(value))
            || delta["content"].is_array();
        [
            &delta["content"],
            &delta["reasoning_content"],
            &delta["tool_calls"][0]["function"]["arguments"],
        ]
        .into_iter()
        .for_each(|piece| flow.count(piece));

        if calls {
            self.had_role = if flow.held.is_none() { self.has_role } else { self.had_role };
            flow.hold();
            let pieces = delta["tool_calls"].as_array().into_iter().flatten();
            pieces.for_each(|it| flow.note_arguments(&it["function"]["arguments"]));
        }
        let news = flow.news(delta["content"].as_str().unwrap_or_default(), calls || finishes)?;
        flow.owes_ending |= finishes;
        if finishes || is_foreign {
            flow.give_up();
        }
        chunk.get_mut("usage").into_iter().for_each(|usage| flow.sum(usage));
        if !flow.is_joined() {
            self.has_role |= chunk["choices"][0]["delta"]["role"].is_string();
            flow.write(raw);
            return Ok(());
        }

        let mut has_news = finishes || chunk["usage"].is_object();
        if let Some(Value::Object(delta)) = chunk.pointer_mut("/choices/0/delta") {
            // Reasoning would start again, or come after the text.
            delta
                .retain(|key, _| key != "role" && key != "content" && !REASONING.contains(&&**key));
            delta.extend((!news.is_empty()).then(|| ("content".into(), news.into())));
            has_news |= delta.values().any(says_anything);
            if has_news && !std::mem::replace(&mut self.has_role, true) {
                delta.insert("role".into(), "assistant".into());
            }
        }
        if has_news {
            self.identity.iter().for_each(|(key, value)| chunk[key] = value.clone());
            let mut event = Vec::new();
            write_event(&mut event, None, chunk);
            flow.write(&event);
        }
        Ok(())
    }

    fn forget_held(&mut self) {
        self.has_role = self.had_role;
    }
}
