//! A request that is being written for one backend, and the rules that all APIs share.

use super::ids::{CallIds, ToolNames};
use super::request::{Choice, Content, Conversation, Format, Tool, Unsupported, unsupported};
use super::{Target, schema};
use crate::model::Dropped;
use crate::wire::json::{Json, Object, Verbatim, Write, object};

const LONGEST_USER: usize = 64;

pub(crate) struct Draft<'a> {
    pub(super) target: &'a Target,
    pub(super) fields: Object,
    pub(crate) dropped: Dropped,
    pub(crate) names: ToolNames,
    pub(crate) ids: CallIds,
    /// It ends in an assistant's turn that is to be continued.
    pub(crate) is_prefill: bool,
    /// The messages API would refuse this request if it had a budget for thinking.
    pub(super) rules_out_thinking: bool,
}

impl<'a> Draft<'a> {
    pub(crate) fn new(asked: &Conversation, target: &'a Target) -> Self {
        Self {
            target,
            fields: object! { "model": asked.model, "stream": asked.stream },
            dropped: asked.dropped,
            names: ToolNames::default(),
            ids: CallIds::default(),
            is_prefill: asked.ends_with_the_assistant(),
            rules_out_thinking: false,
        }
    }

    /// Adds the backend's own fields, and gives the body.
    pub(crate) fn finish(&mut self) -> Result<Vec<u8>, Unsupported> {
        if self.is_prefill && !self.target.takes_prefill {
            return unsupported(
                "a conversation that ends in the assistant's turn, without `prefill`",
            );
        }
        let must_not_think =
            self.target.thinking_budget().is_some() && (self.rules_out_thinking || self.is_prefill);
        for (name, value) in &self.target.sets {
            match name == "thinking" && must_not_think {
                true => self.dropped.add(name),
                false => self.fields.set(name, value),
            }
        }
        Ok(std::mem::take(&mut self.fields).to_json())
    }

    pub(super) fn refuses(&self, name: &str) -> bool {
        self.target.refuses.contains(name)
    }

    /// Sets a field that the answer could do without. `asked` is the caller's name for it.
    pub(super) fn hint(&mut self, asked: &str, name: &str, value: impl Write) {
        if self.require(asked, name, value).is_err() {
            self.dropped.add(asked);
        }
    }

    /// Sets a field without which the request would mean something else.
    pub(super) fn require(
        &mut self,
        asked: &str,
        name: &str,
        value: impl Write,
    ) -> Result<(), Unsupported> {
        let sets = &self.target.sets;
        let is_overruled = sets.get(name).is_some_and(|own| own.to_json() != value.to_json());
        if !value.is_absent() && (is_overruled || self.refuses(name)) {
            return unsupported(format!("`{asked}`, which its model refuses"));
        }
        self.fields.set(name, Some(value).filter(|_| !sets.contains_key(name)));
        Ok(())
    }

    /// Names a hint that has no counterpart, if the caller gave it.
    pub(super) fn drop_hint(&mut self, name: &str, value: Json<'_>) {
        if value.says_anything() {
            self.dropped.add(name);
        }
    }

    pub(super) fn limit(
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

    /// The caller's name for its effort, and the nearest level that the backend takes.
    pub(super) fn effort<'b>(
        &mut self,
        asked: &Conversation<'b>,
    ) -> Option<(&'static str, &'b str)> {
        let (name, level) = asked.effort?;
        let nearest = match level {
            _ if self.refuses("effort") => None,
            "xhigh" | "max" if self.refuses(level) => Some("high"),
            _ => Some(level),
        };
        if nearest != Some(level) {
            self.dropped.add(name);
        }
        Some((name, nearest?))
    }

    /// Writes the hints that OpenAI's two APIs spell alike, and names those that neither has.
    pub(super) fn openai_hints(&mut self, asked: &Conversation) {
        self.hint("temperature", "temperature", asked.temperature);
        self.hint("top_p", "top_p", asked.top_p);
        self.drop_hint("top_k", asked.top_k);
        match asked.user {
            Some((name, user)) if user.word().len() > LONGEST_USER => self.dropped.add(name),
            Some((name, user)) => self.hint(name, "user", user),
            None => {}
        }
        asked.cache_mark.into_iter().for_each(|name| self.dropped.add(name));
    }

    /// A tool's name, description and parameters, and whether OpenAI can enforce those.
    pub(super) fn openai_function(&mut self, tool: &Tool) -> (Object, bool) {
        let parameters = self.parameters(tool.schema);
        let is_strict = tool.is_strict && self.can_be_strict(Json::trusted(&parameters));
        let (name, parameters) = (self.names.encode(&tool.name), Verbatim(&parameters));
        (
            object! { "name": name, "description": &tool.description, "parameters": parameters },
            is_strict,
        )
    }

    /// Writes which tools may be called, and how many at once. `named` chooses one by its name.
    pub(super) fn openai_choice(
        &mut self,
        asked: &Conversation,
        named: fn(String) -> Object,
    ) -> Result<(), Unsupported> {
        match &asked.choice {
            Choice::Auto => {}
            Choice::None => self.fields.set("tool_choice", "none"),
            Choice::Required => self.require("tool_choice", "tool_choice", "required")?,
            Choice::Tool(name) => {
                let choice = named(self.names.encode(name));
                self.require("tool_choice", "tool_choice", choice)?;
            }
        }
        asked.serial.map_or(Ok(()), |name| self.require(name, "parallel_tool_calls", false))
    }

    /// The fields that describe a schema for the answer, in either of OpenAI's APIs.
    pub(super) fn openai_schema(&mut self, format: &Format) -> Option<Object> {
        let Format::Schema { name, description, schema, is_strict } = *format else { return None };
        let is_strict = (is_strict && self.can_be_strict(schema)).then_some(true);
        let name = if name.is_null() { Json::trusted(br#""answer""#) } else { name };
        Some(
            object! { "name": name, "description": description, "schema": schema, "strict": is_strict },
        )
    }

    fn can_be_strict(&mut self, schema: Json<'_>) -> bool {
        let can = schema::is_strict(schema) && !self.refuses("strict");
        if !can {
            self.dropped.add("strict");
        }
        can
    }

    pub(super) fn parameters(&mut self, schema: Json<'_>) -> Vec<u8> {
        let (repaired, lost) = schema::for_a_tool(schema);
        lost.into_iter().for_each(|keyword| self.dropped.add(keyword));
        repaired
    }

    pub(super) fn check(&self, content: &Content) -> Result<(), Unsupported> {
        match content {
            Content::Image { .. } if self.refuses("image") => unsupported("an image"),
            Content::File { .. } if self.refuses("file") => unsupported("a file"),
            _ => Ok(()),
        }
    }
}
