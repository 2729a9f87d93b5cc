//! Finds the one JSON value in a model's text, without changing a byte of it.

use serde_json::{Deserializer, Value};

use crate::failure::{Failure, Kind};

/// The one JSON value in a model's `text`, which may be in a code fence, in prose, or after `</think>`.
///
/// It never completes JSON that was cut. A failure's message is the complaint for a repair.
pub fn find_json(text: &str) -> Result<&str, Failure> {
    let text = text.trim_start_matches('\u{feff}').trim();
    // What a model thinks aloud is not its answer.
    let text = match (text.strip_prefix("<think>"), text.split_once("</think>")) {
        (Some(_), None) => "",
        // A chat template may have written the opening tag. But JSON can also quote the closing one.
        (_, Some((_, answer))) if !is_json(unfenced(text)) => answer.trim(),
        _ => text,
    };
    if text.is_empty() {
        return Err(Failure::new(Kind::Empty).with_message("the answer has no text"));
    }
    if is_json(unfenced(text)) {
        return Ok(unfenced(text).trim());
    }
    // A fence says where the answer is, whatever brackets the prose has.
    let blocks = text
        .split("```")
        .skip(1)
        .step_by(2)
        .map(|it| it.trim_start_matches(char::is_alphanumeric).trim());
    match Vec::from_iter(blocks.filter(|it| it.starts_with(['{', '['])))[..] {
        [block] if is_json(block) => Ok(block),
        _ => in_prose(text),
    }
}

fn is_json(text: &str) -> bool {
    serde_json::from_str::<Value>(text).is_ok()
}

fn unfenced(text: &str) -> &str {
    let fenced = text.strip_prefix("```").and_then(|text| text.strip_suffix("```"));
    fenced.and_then(|text| text.split_once('\n')).map_or(text, |(_language, code)| code)
}

fn in_prose(mut text: &str) -> Result<&str, Failure> {
    let (mut found, mut citations) = (Vec::new(), Vec::new());
    while let Some(start) = text.find(['{', '[']) {
        text = &text[start..];
        let mut values = Deserializer::from_str(text).into_iter::<Value>();
        let length = match values.next() {
            Some(Ok(value)) => {
                let is_citation =
                    matches!(value.as_array().map(|it| &it[..]), Some([it]) if it.is_u64());
                if is_citation { &mut citations } else { &mut found }
                    .push(&text[..values.byte_offset()]);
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
    // `[1]` is the answer only if nothing else could be. Beside a list, it may be either.
    let is_beside_an_object = found.first().is_some_and(|it| it.starts_with('{'));
    found.extend(citations.into_iter().filter(|_| !is_beside_an_object));
    match found[..] {
        [] => Err(malformed("there is no JSON value")),
        [value] => Ok(value),
        _ => Err(malformed("there is more than one JSON value")),
    }
}

/// The length of bracketed words, such as `[see above]`, that cannot have been meant as JSON.
fn aside(text: &str) -> Option<usize> {
    let end = 1 + text[1..].find(['{', '[', '}', ']', '"', ':', ','])?;
    text[end..].starts_with(['}', ']']).then_some(end + 1)
}

fn malformed(complaint: impl Into<String>) -> Failure {
    Failure::new(Kind::Malformed).with_message(complaint.into())
}
