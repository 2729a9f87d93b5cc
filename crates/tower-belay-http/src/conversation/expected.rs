//! What a request expects of its answer. Only the parts that an answer calls for are read.

use std::ops::Range;

use super::Codec;
use super::request::Format;
use crate::model::ModelRequest;
use crate::model::items::LARGEST_ITEM;
use crate::wire::json::Json;

#[derive(Clone, Copy)]
pub(crate) struct Expected<'a> {
    pub(crate) api: Codec,
    pub(crate) request: &'a ModelRequest,
    pub(crate) body: &'a [u8],
}

pub(crate) enum Forced<'a> {
    No,
    Any,
    Tool(Json<'a>),
}

impl<'a> Expected<'a> {
    pub(super) fn at(self, place: Option<&Range<usize>>) -> Json<'a> {
        place.map_or(Json::NULL, |it| Json::trusted(&self.body[it.clone()]))
    }

    /// The schemas of the tools called `name`. A tool that has none gives `null`. `None` if the request
    /// certainly lists no such tool.
    pub(crate) fn schemas_of(self, name: &str) -> Option<Vec<Json<'a>>> {
        // Searching the tools for the name costs far less than parsing them.
        let finder = memchr::memmem::Finder::new(name);
        let likely = self
            .request
            .each_tool
            .iter()
            .filter(|it| finder.find(&self.body[(*it).clone()]).is_some());
        let found = likely.map(|it| self.at(Some(it))).find(|it| self.name_of(*it).word() == name);
        if let Some(tool) = found.filter(|_| !self.may_have_namespaces()) {
            return Some(vec![self.schema_of(tool)]);
        }
        let (mut schemas, mut may_have_others) = (Vec::new(), self.request.is_continued);
        let mut look_in = |list: Json<'a>| {
            let _is_found: Result<(), ()> = list.try_elements(|tool| {
                match self.name_of(tool).as_str() {
                    _ if self.api == Codec::Responses
                        && tool.first("type").word() == "namespace" =>
                    {
                        let is_it =
                            |it: &Json<'_>| it.first("name").as_str().as_deref() == Some(name);
                        tool.get("tools")
                            .elements(|it| schemas.extend(is_it(&it).then(|| self.schema_of(it))));
                    }
                    Some(own) if own == name => schemas.push(self.schema_of(tool)),
                    Some(_) => {}
                    None => may_have_others |= self.api == Codec::Messages,
                }
                // Only namespaces can have a name twice.
                if schemas.is_empty() || self.api == Codec::Responses { Ok(()) } else { Err(()) }
            });
            !schemas.is_empty()
        };
        if !look_in(self.at(self.request.tools.as_ref())) && self.api == Codec::Responses {
            // A search adds tools in the course of the conversation.
            self.at(self.request.turns.as_ref()).each("*/tools", &mut |list| _ = look_in(list));
        }
        (!schemas.is_empty() || may_have_others).then_some(schemas)
    }

    fn may_have_namespaces(self) -> bool {
        let tools = self.at(self.request.tools.as_ref()).text();
        self.api == Codec::Responses && memchr::memmem::find(tools, b"namespace").is_some()
    }

    fn name_of(self, tool: Json<'a>) -> Json<'a> {
        match self.api {
            Codec::Chat => tool.first("function").first("name"),
            Codec::Messages | Codec::Responses => tool.first("name"),
        }
    }

    fn schema_of(self, tool: Json<'a>) -> Json<'a> {
        match self.api {
            Codec::Chat => tool.get("function").get("parameters"),
            Codec::Messages => tool.get("input_schema"),
            Codec::Responses => tool.get("parameters"),
        }
    }

    /// Whether its caller could go on from an answer that no backend has stored, which is then kept here.
    pub(crate) fn can_do_without_storing(self) -> bool {
        let is_small = self.body.len() < LARGEST_ITEM - LARGEST_ITEM / 4;
        self.api != Codec::Responses
            || self.request.is_unkept
            || (is_small && !self.request.is_appended)
    }

    pub(crate) fn forced(self) -> Forced<'a> {
        let choice = self.at(self.request.choice.as_ref());
        let [kind, mode, allowed] = choice.pick(["type", "mode", "allowed_tools"]);
        match (choice.word(), kind.word(), mode.word(), allowed.get("mode").word()) {
            _ if self.request.tools.is_none() => Forced::No,
            ("required" | "any", ..) | (_, "any", ..) | (.., "required", _) | (.., "required") => {
                Forced::Any
            }
            (_, "function" | "tool", ..) => Forced::Tool(self.name_of(choice)),
            _ => Forced::No,
        }
    }

    /// The schema of the answer's text, which is `null` if any JSON will do.
    pub(crate) fn format(self) -> Option<Json<'a>> {
        let format = self.at(self.request.format.as_ref());
        let described = if self.api == Codec::Chat { format.get("json_schema") } else { format };
        match Format::of_openai(format, described).ok()?? {
            Format::AnyObject => Some(Json::NULL),
            Format::Schema { schema, .. } => Some(schema),
        }
    }
}
