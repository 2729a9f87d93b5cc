//! What a response repeats of its request, and how the caller knows each of its tools.

use std::collections::HashMap;

use crate::wire::json::{Array, Json, Object, OrNull, Verbatim, Write, object};

/// With the value of each in a request that does not have it.
const SETTINGS: &[(&str, &str)] = &[
    ("instructions", "null"),
    ("max_output_tokens", "null"),
    ("max_tool_calls", "null"),
    ("metadata", "{}"),
    ("parallel_tool_calls", "true"),
    ("prompt_cache_key", "null"),
    ("safety_identifier", "null"),
    ("temperature", "1"),
    ("tool_choice", r#""auto""#),
    ("top_p", "1"),
    ("truncation", r#""disabled""#),
];

#[derive(Default)]
pub(crate) struct Echo {
    /// An object.
    settings: Vec<u8>,
    /// By the name that a backend knows the tool by.
    pub(super) shapes: HashMap<String, Shape>,
}

#[derive(PartialEq)]
pub(super) struct Shape {
    pub(super) namespace: Option<String>,
    pub(super) name: String,
    pub(super) kind: ToolKind,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ToolKind {
    Function,
    /// It takes free text.
    Custom,
    /// It finds more tools.
    Search,
}

impl Echo {
    /// `fields` are the request's.
    pub(super) fn keep(&mut self, fields: &[(String, Json<'_>)]) {
        let field =
            |name: &str| fields.iter().rfind(|it| it.0 == name).map_or(Json::NULL, |it| it.1);
        let mut settings = object! {
            "store": false, "background": false, "service_tier": "default",
            "presence_penalty": 0u64, "frequency_penalty": 0u64, "top_logprobs": 0u64,
        };
        for (name, usual) in SETTINGS {
            let given = field(name);
            settings
                .set(name, Verbatim(if given.is_null() { usual.as_bytes() } else { given.text() }));
        }
        let mut tools = Array::default();
        field("tools").elements(|tool| match tool.first("type").word() {
            "function" => tools.push(with_each(tool, ["description", "parameters", "strict"])),
            _ => tools.push(tool),
        });
        let format = match field("text").get("format") {
            given if given.get("type").word() == "json_schema" => {
                with_each(given, ["description"]).to_json()
            }
            given if given.is_object() => given.to_json(),
            _ => object! { "type": "text" }.to_json(),
        };
        let settings =
            settings.with("tools", tools).with("text", object! { "format": Verbatim(&format) });
        let reasoning = with_each(field("reasoning"), ["effort", "summary"]);
        self.settings = settings.with("reasoning", reasoning).to_json();
    }

    pub(super) fn settings(&self) -> Object {
        Json::trusted(&self.settings).without(&[]).with_nulls(&["previous_response_id", "error"])
    }
}

/// A copy of `object` that has each of `keys`, if only as `null`.
fn with_each<const N: usize>(object: Json<'_>, keys: [&str; N]) -> Object {
    let values = keys.into_iter().zip(object.pick(keys));
    values.fold(object.without(&keys), |copy, (key, value)| copy.with(key, OrNull(value)))
}
