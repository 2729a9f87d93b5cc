//! A request, in no API's form. A hint that has no place here is dropped and named. Anything else
//! that has none makes the request [`Unsupported`].

use std::borrow::Cow;

use super::answer::Caller;
use crate::model::Dropped;
use crate::wire::json::{Json, Text};

/// What in a request the backend cannot honour.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("it cannot be sent {0}")]
pub(crate) struct Unsupported(Cow<'static, str>);

pub(crate) fn unsupported<T>(what: impl Into<Cow<'static, str>>) -> Result<T, Unsupported> {
    Err(Unsupported(what.into()))
}

/// The reason for refusing a part or a tool of a type that only the caller's API has.
pub(super) fn unknown<T>(what: &str, kind: Json<'_>) -> Result<T, Unsupported> {
    let kind = kind.word();
    unsupported(format!("{what} of type `{}`", &kind[..kind.floor_char_boundary(64)]))
}

pub(super) fn string(value: Json<'_>, otherwise: &'static str) -> Result<String, Unsupported> {
    value.as_str().map_or_else(|| unsupported(otherwise), |it| Ok(it.into()))
}

#[derive(Default)]
pub(crate) struct Conversation<'a> {
    pub(super) model: Json<'a>,
    pub(super) stream: Json<'a>,
    pub(super) turns: Vec<Turn>,
    pub(super) tools: Vec<Tool<'a>>,
    pub(super) choice: Choice,
    /// The caller's name for its wish to get one call at a time.
    pub(super) serial: Option<&'static str>,
    pub(super) limit: Json<'a>,
    /// The limit for a backend that needs one, if the caller's API suggests more than the usual.
    pub(super) generous_limit: Option<u64>,
    pub(super) temperature: Json<'a>,
    pub(super) top_p: Json<'a>,
    pub(super) top_k: Json<'a>,
    pub(super) user: Option<Named<Json<'a>>>,
    pub(super) stops: Option<Named<Vec<Json<'a>>>>,
    pub(super) effort: Option<Named<&'a str>>,
    pub(super) format: Option<Named<Format<'a>>>,
    /// The caller's name for the marks with which it asks for caching.
    pub(super) cache_mark: Option<&'static str>,
    pub(crate) dropped: Dropped,
    pub(crate) caller: Caller,
}

/// A setting, after the caller's name for it.
pub(super) type Named<T> = (&'static str, T);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    System,
    User,
    Assistant,
}

pub(super) struct Turn {
    pub(super) role: Role,
    pub(super) parts: Vec<Part>,
}

pub(super) enum Part {
    Content(Content),
    Thought(Thought),
    Call(Call),
    Result { id: String, content: Vec<Content>, is_error: bool },
}

pub(super) enum Content {
    Text(Text),
    /// Media that come inline have a `data:` URL.
    Image {
        url: String,
        detail: Option<String>,
    },
    File {
        url: String,
        name: Option<String>,
    },
}

#[derive(Default)]
pub(crate) struct Thought {
    pub(super) text: Text,
    /// The tag of the backend that had it, if it came through a translation.
    pub(super) author: Option<String>,
    pub(super) seal: Seal,
}

/// What a backend wants back with its own thought.
#[derive(Clone, Default)]
pub(crate) struct Seal {
    pub(super) data: String,
    /// It stands for a thought that was never shown.
    pub(super) is_redacted: bool,
}

pub(crate) struct Call {
    pub(super) id: String,
    pub(crate) name: String,
    /// JSON, if the model wrote it well.
    pub(super) arguments: String,
}

pub(super) struct Tool<'a> {
    pub(super) name: String,
    pub(super) description: Option<Text>,
    pub(super) schema: Json<'a>,
    pub(super) is_strict: bool,
}

#[derive(Default)]
pub(super) enum Choice {
    #[default]
    Auto,
    None,
    Required,
    Tool(String),
}

pub(super) enum Format<'a> {
    AnyObject,
    Schema { name: Json<'a>, description: Json<'a>, schema: Json<'a>, is_strict: bool },
}

impl<'a> Conversation<'a> {
    /// Names a hint that has no counterpart, if the caller gave it.
    pub(super) fn drop_hint(&mut self, name: &str, value: Json<'_>) {
        match name {
            _ if value.is_null() => {}
            "cache_control" => self.cache_mark = Some("cache_control"),
            "prompt_cache_breakpoint" => self.cache_mark = Some("prompt_cache_breakpoint"),
            _ if value.says_anything() => self.dropped.add(name),
            _ => {}
        }
    }

    /// The values of `keys`. Any other field is a hint to drop.
    pub(super) fn pick<const N: usize>(
        &mut self,
        from: Json<'a>,
        keys: [&str; N],
    ) -> [Json<'a>; N] {
        let mut values = [Json::NULL; N];
        from.fields(|key, value| match keys.iter().position(|it| it.as_bytes() == key) {
            Some(at) => values[at] = value,
            None => self.drop_hint(&String::from_utf8_lossy(key), value),
        });
        values
    }

    pub(super) fn add(&mut self, role: Role, parts: impl IntoIterator<Item = Part>) {
        self.turns.push(Turn { role, parts: Vec::from_iter(parts) });
    }

    pub(super) fn ends_with_the_assistant(&self) -> bool {
        self.turns.last().is_some_and(|it| it.role == Role::Assistant)
    }
}

impl Content {
    pub(super) fn text(words: Json<'_>) -> Self {
        Self::Text(words.into())
    }

    /// `detail` is left out if it is the default.
    pub(super) fn image(url: Json<'_>, detail: Json<'_>) -> Result<Self, Unsupported> {
        let detail = detail.as_str().filter(|it| it != "auto").map(Into::into);
        Ok(Self::Image { url: string(url, "an image with no URL")?, detail })
    }

    /// OpenAI takes a file's `data` with or without the start of a `data:` URL.
    pub(super) fn file(data: Json<'_>, name: Json<'_>) -> Result<Self, Unsupported> {
        let data = string(data, "a file that a provider has stored")?;
        let url =
            if data.contains(':') { data } else { format!("data:application/pdf;base64,{data}") };
        Ok(Self::File { url, name: name.as_str().map(Into::into) })
    }
}

/// Reads content that is a string, or a list of parts that `part` reads.
pub(super) fn contents<'a>(
    content: Json<'a>,
    mut part: impl FnMut(Json<'a>) -> Result<Content, Unsupported>,
) -> Result<Vec<Content>, Unsupported> {
    if content.is_string() {
        return Ok(vec![Content::text(content)]);
    }
    if !content.is_array() && !content.is_null() {
        return unsupported("content that is neither text nor parts");
    }
    let mut parts = Vec::new();
    content.try_elements(|it| part(it).map(|it| parts.push(it)))?;
    Ok(parts)
}

/// The arguments of a call in a request: JSON in a string, or JSON itself.
pub(super) fn arguments(written: Json<'_>) -> Result<String, Unsupported> {
    match written {
        _ if written.is_null() => Ok("{}".into()),
        _ if written.is_string() => string(written, "a tool call whose arguments are not Unicode"),
        _ => Ok(String::from_utf8_lossy(written.text()).into()),
    }
}

impl Thought {
    pub(super) fn is_by(&self, tag: &str) -> bool {
        self.author.as_deref() == Some(tag)
    }
}

impl<'a> Tool<'a> {
    /// `callers` says who may call it, if the request does.
    pub(super) fn for_callers(
        callers: Json<'_>,
        name: Json<'_>,
        description: Json<'_>,
        schema: Json<'a>,
        is_strict: bool,
    ) -> Result<Self, Unsupported> {
        if callers.is_array()
            && callers.find("*", |it| (it.word() == "direct").then_some(())).is_none()
        {
            return unsupported("a tool whose `allowed_callers` leave out the model");
        }
        let (name, description) = (string(name, "a tool with no name")?, Text::from(description));
        Ok(Self { name, description: description.non_empty(), schema, is_strict })
    }
}

impl<'a> Format<'a> {
    /// `described` has the schema's fields, which only chat nests within the `format`.
    pub(super) fn of_openai(
        format: Json<'_>,
        described: Json<'a>,
    ) -> Result<Option<Self>, Unsupported> {
        let [name, description, schema, strict] =
            described.pick(["name", "description", "schema", "strict"]);
        match format.get("type").word() {
            "" | "text" => Ok(None),
            "json_object" => Ok(Some(Self::AnyObject)),
            "json_schema" => {
                Ok(Some(Self::Schema { name, description, schema, is_strict: strict.is_true() }))
            }
            _ => unknown("an output format", format.get("type")),
        }
    }
}
