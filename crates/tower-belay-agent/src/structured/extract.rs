//! Finds the one JSON value in a model's text, without changing a byte of it.

use serde_json::{Deserializer, Value};
use tower_belay::{Failure, Kind};

pub(super) fn extract(text: &str) -> Result<Value, Failure> {
    let text = text.trim_start_matches('\u{feff}').trim();
    // What a model thinks aloud is not its answer.
    let text = match (text.strip_prefix("<think>"), text.split_once("</think>")) {
        (Some(_), None) => "",
        // A chat template may have written the opening tag. But JSON can also quote the closing one.
        (_, Some((_, answer))) if serde_json::from_str::<Value>(unfenced(text)).is_err() => {
            answer.trim()
        }
        _ => text,
    };
    if text.is_empty() {
        return Err(Failure::new(Kind::Empty).with_message("the answer has no text"));
    }
    match serde_json::from_str(unfenced(text)) {
        Ok(value) => Ok(value),
        Err(_) => in_prose(text),
    }
}

fn unfenced(text: &str) -> &str {
    let fenced = text.strip_prefix("```").and_then(|text| text.strip_suffix("```"));
    fenced.and_then(|text| text.split_once('\n')).map_or(text, |(_language, code)| code)
}

fn in_prose(mut text: &str) -> Result<Value, Failure> {
    let mut found = None;
    while let Some(start) = text.find(['{', '[']) {
        text = &text[start..];
        let mut values = Deserializer::from_str(text).into_iter::<Value>();
        let length = match values.next() {
            Some(Ok(_)) if found.is_some() => {
                return Err(malformed("there is more than one JSON value"));
            }
            Some(Ok(value)) => {
                found = Some(value);
                values.byte_offset()
            }
            Some(Err(error)) if error.is_eof() => {
                return Err(
                    Failure::new(Kind::Truncated).with_message("the JSON stops before its end")
                );
            }
            // A whole value inside a broken one is only a part of the answer.
            Some(Err(error)) => {
                aside(text).ok_or_else(|| malformed(format!("invalid JSON: {error}")))?
            }
            None => break,
        };
        text = &text[length..];
    }
    found.ok_or_else(|| malformed("there is no JSON value"))
}

/// The length of bracketed words, such as `[see above]`, that cannot have been meant as JSON.
fn aside(text: &str) -> Option<usize> {
    let end = 1 + text[1..].find(['{', '[', '}', ']', '"', ':', ','])?;
    text[end..].starts_with(['}', ']']).then_some(end + 1)
}

pub(super) fn malformed(complaint: impl Into<String>) -> Failure {
    Failure::new(Kind::Malformed).with_message(complaint.into())
}
