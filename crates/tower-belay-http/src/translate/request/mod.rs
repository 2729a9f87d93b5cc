//! Translates requests. A hint that has no counterpart is dropped and named. Anything else that has
//! none makes the request [`Unsupported`].

mod chat_turns;
mod message_turns;
mod schema;
mod to_chat;
mod to_messages;

use super::answer::Context;
use super::{ModelApi, Target, Unsupported, unsupported};
use crate::model::Dropped;
use crate::wire::json::{Cursor, Json, Object, Write};

pub(crate) struct Translated {
    pub(crate) body: Vec<u8>,
    pub(crate) dropped: Dropped,
    /// It ends in an assistant's turn that is to be continued.
    pub(crate) is_prefill: bool,
    pub(crate) context: Context,
}

pub(crate) fn translate(
    body: &[u8],
    to: ModelApi,
    target: &Target,
) -> Result<Translated, Unsupported> {
    let mut cursor = Cursor::trusting_strings(body);
    let request = cursor.value().ok().filter(|it| it.is_object() && cursor.end().is_ok());
    let request = request.map_or_else(|| unsupported("a body that is not a JSON object"), Ok)?;
    let mut draft = Draft {
        target,
        fields: Object::default(),
        dropped: Dropped::default(),
        is_prefill: false,
        has_cache_mark: false,
        rules_out_thinking: false,
        context: Context::new(&target.tag),
    };
    match to {
        ModelApi::Chat => to_chat::write(request, &mut draft)?,
        _ => to_messages::write(request, &mut draft)?,
    }
    let Draft { mut fields, mut dropped, is_prefill, rules_out_thinking, context, .. } = draft;
    if is_prefill && !target.takes_prefill {
        return unsupported("a conversation that ends in the assistant's turn, without `prefill`");
    }
    let must_not_think = target.thinking_budget().is_some() && (rules_out_thinking || is_prefill);
    for (name, value) in &target.sets {
        match name == "thinking" && must_not_think {
            true => dropped.add(name),
            false => fields.set(name, value),
        }
    }
    Ok(Translated { body: fields.to_json(), dropped, is_prefill, context })
}

/// The request that is being written.
struct Draft<'a> {
    target: &'a Target,
    fields: Object,
    dropped: Dropped,
    is_prefill: bool,
    /// The caller has asked for caching, in the way that gateways take it.
    has_cache_mark: bool,
    /// The messages API would refuse this request if it had a budget for thinking.
    rules_out_thinking: bool,
    context: Context,
}

impl Draft<'_> {
    /// Sets a field that the answer could do without. `asked` is the caller's name for it.
    fn hint(&mut self, asked: &str, name: &str, value: impl Write) {
        if self.require(asked, name, value).is_err() {
            self.dropped.add(asked);
        }
    }

    /// Sets a field without which the request would mean something else.
    fn require(&mut self, asked: &str, name: &str, value: impl Write) -> Result<(), Unsupported> {
        let Target { refuses, sets, .. } = self.target;
        let is_overruled = sets.get(name).is_some_and(|own| own.to_json() != value.to_json());
        if !value.is_absent() && (is_overruled || refuses.contains(name)) {
            return unsupported(format!("`{asked}`, which its model refuses"));
        }
        self.fields.set(name, Some(value).filter(|_| !sets.contains_key(name)));
        Ok(())
    }

    /// Names a hint that has no counterpart, if the caller gave it.
    fn drop_hint(&mut self, name: &str, value: Json<'_>) {
        if value.says_anything() {
            self.dropped.add(name);
        }
    }

    fn max_tokens(
        &mut self,
        asked: Json<'_>,
        usual: Option<u64>,
    ) -> Result<Option<u64>, Unsupported> {
        let ceiling = self.target.max_tokens.unwrap_or(u64::MAX);
        match asked.as_f64() {
            Some(asked) if asked >= 0.0 => {
                if asked as u64 > ceiling {
                    self.dropped.add("max_tokens");
                }
                Ok(Some(ceiling.min(asked as u64)))
            }
            None if !asked.is_null() => unsupported("a `max_tokens` that is not a number"),
            _ => Ok(self.target.default_output_tokens.or(usual).map(|it| it.min(ceiling))),
        }
    }

    fn tool_name(&mut self, name: Json<'_>) -> Result<String, Unsupported> {
        Ok(self.context.names.encode(&text(name, "a tool with no name")?))
    }
}

fn text<'a>(
    value: Json<'a>,
    otherwise: &'static str,
) -> Result<std::borrow::Cow<'a, str>, Unsupported> {
    value.as_str().map_or_else(|| unsupported(otherwise), Ok)
}

/// The reason for refusing a part or a tool of a type that only the caller's API has.
fn unknown<T>(what: &str, kind: Json<'_>) -> Result<T, Unsupported> {
    let kind = kind.word();
    unsupported(format!("{what} of type `{}`", &kind[..kind.floor_char_boundary(64)]))
}
