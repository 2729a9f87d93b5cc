//! Tools and their calls, in each provider's form.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::result::Image;

/// Whose form tool definitions and results are written in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// OpenAI's chat completions, and every server that is compatible with them.
    OpenAi,
    /// Anthropic's messages.
    Anthropic,
    /// The Model Context Protocol.
    Mcp,
}

impl Format {
    pub(super) fn definition(self, name: &str, description: &str, schema: &Value) -> Value {
        let with = |key: &str| json!({ "name": name, "description": description, key: schema });
        match self {
            Self::OpenAi => json!({ "type": "function", "function": with("parameters") }),
            Self::Anthropic => with("input_schema"),
            Self::Mcp => with("inputSchema"),
        }
    }

    pub(super) fn result(self, id: &str, text: &str, images: &[Image], is_error: bool) -> Value {
        let blocks = |image: fn(&Image) -> Option<Value>| -> Vec<_> {
            [json!({ "type": "text", "text": text })]
                .into_iter()
                .chain(images.iter().filter_map(image))
                .collect()
        };
        match self {
            Self::OpenAi => json!({ "role": "tool", "tool_call_id": id, "content": text }),
            Self::Anthropic => {
                let content = if images.is_empty() {
                    text.into()
                } else {
                    Value::from(blocks(for_anthropic))
                };
                json!({ "type": "tool_result", "tool_use_id": id, "content": content, "is_error": is_error })
            }
            Self::Mcp => {
                let image = |it: &Image| {
                    Some(json!({ "type": "image", "mimeType": it.media_type, "data": it.base64 }))
                };
                json!({ "content": blocks(image), "isError": is_error })
            }
        }
    }
}

/// Anthropic refuses a whole request over an image of another type, or one of more than 5 MB.
fn for_anthropic(Image { media_type, base64 }: &Image) -> Option<Value> {
    let is_taken = matches!(&**media_type, "image/png" | "image/jpeg" | "image/gif" | "image/webp");
    let source = || json!({ "type": "base64", "media_type": media_type, "data": base64 });
    (is_taken && base64.len() <= 5 << 20).then(|| json!({ "type": "image", "source": source() }))
}

/// A model's request to use a tool.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ToolCall {
    pub(super) id: String,
    pub(super) name: String,
    pub(super) arguments: Value,
}

impl ToolCall {
    /// `arguments` is a JSON object, or a string that holds one, as the model wrote it.
    pub fn new(
        id: impl Into<String>,
        name: impl Into<String>,
        arguments: impl Into<Value>,
    ) -> Self {
        Self { id: id.into(), name: name.into(), arguments: arguments.into() }
    }

    /// The calls in an assistant's message, in OpenAI's or Anthropic's form.
    pub fn all_in(message: &Value) -> Vec<Self> {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let list = |key| message[key].as_array().into_iter().flatten();
        let openai = list("tool_calls")
            .map(|it| (it, &it["function"]["name"], &it["function"]["arguments"]));
        let anthropic = list("content")
            .filter(|it| it["type"] == "tool_use")
            .map(|it| (it, &it["name"], &it["input"]));
        let calls = openai.chain(anthropic);
        calls
            .map(|(call, name, arguments)| {
                Self::new(text(&call["id"]), text(name), arguments.clone())
            })
            .collect()
    }

    /// The tool's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The id that the model gave it.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The arguments as the model wrote them: a JSON object, or a string that should hold one.
    pub fn arguments(&self) -> &Value {
        &self.arguments
    }

    /// An entry of OpenAI's `tool_calls`, an Anthropic `tool_use` block, or the parameters of an
    /// MCP call.
    pub fn to_json(&self, format: Format) -> Value {
        let Self { id, name, arguments } = self;
        let parsed = self.parsed_arguments().unwrap_or_else(|_| json!({}));
        match format {
            Format::OpenAi => {
                let written = arguments.as_str().filter(|it| !it.trim().is_empty());
                let text = written.map_or_else(|| parsed.to_string(), Into::into);
                json!({ "id": id, "type": "function", "function": { "name": name, "arguments": text } })
            }
            Format::Anthropic => {
                json!({ "type": "tool_use", "id": id, "name": name, "input": parsed })
            }
            Format::Mcp => json!({ "name": name, "arguments": parsed }),
        }
    }

    /// Models write no arguments as nothing at all, as `null`, or as `{}`.
    pub(super) fn parsed_arguments(&self) -> serde_json::Result<Value> {
        let arguments = match &self.arguments {
            Value::String(text) if text.trim().is_empty() => Value::Null,
            Value::String(text) => serde_json::from_str(text)?,
            other => other.clone(),
        };
        Ok(if arguments.is_null() { json!({}) } else { arguments })
    }
}
