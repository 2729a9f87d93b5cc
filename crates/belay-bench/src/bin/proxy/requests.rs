//! What the clients send.

use serde_json::{Value, json};

pub(crate) fn chat(texts: &[String], stream: bool) -> Value {
    let messages: Vec<_> =
        texts.iter().map(|text| json!({ "role": "user", "content": text })).collect();
    json!({ "model": "smart", "messages": messages, "max_tokens": 200, "stream": stream })
}

pub(crate) fn request(reply: &str, body: &Value) -> Vec<u8> {
    request_from("unused", reply, body)
}

pub(crate) fn request_from(token: &str, reply: &str, body: &Value) -> Vec<u8> {
    let head =
        "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json";
    let body = body.to_string();
    let length = body.len();
    format!("{head}\r\nauthorization: Bearer {token}\r\nx-reply: {reply}\r\ncontent-length: {length}\r\n\r\n{body}").into()
}

/// About 400 KiB, with as many escapes as code has.
pub(crate) fn code_prompt() -> Value {
    let code = "    let name = format!(\"{}\\n\", user.name); // shown to others\n    if name.is_empty() {\n\treturn None;\n    }\n";
    chat(&vec![code.repeat(35); 100], false)
}
