//! What a `Content-Type` says about a body.

use http::HeaderMap;
use http::header::CONTENT_TYPE;

/// Whether the media type, without its parameters, starts and ends so. Case does not matter.
fn has(headers: &HeaderMap, start: &str, end: &str) -> bool {
    let media = of(headers);
    let matches = |part: Option<&[u8]>, text: &str| {
        part.is_some_and(|it| it.eq_ignore_ascii_case(text.as_bytes()))
    };
    matches(media.get(..start.len()), start)
        && matches(media.get(media.len().saturating_sub(end.len())..), end)
}

/// Empty if there is none.
fn of(headers: &HeaderMap) -> &[u8] {
    let value = headers.get(CONTENT_TYPE).map_or(&[][..], |value| value.as_bytes());
    value.split(|byte| *byte == b';').next().unwrap_or_default().trim_ascii()
}

pub(crate) fn is(headers: &HeaderMap, media: &str) -> bool {
    of(headers).eq_ignore_ascii_case(media.as_bytes())
}

pub(crate) fn is_json(headers: &HeaderMap) -> bool {
    is(headers, "application/json") || has(headers, "", "+json")
}

pub(crate) fn is_text(headers: &HeaderMap) -> bool {
    is_json(headers) || has(headers, "text/", "") || has(headers, "", "xml")
}

/// Whether a model's reply is wrong if it is not JSON. HTML comes from a proxy or a wrong URL.
pub(crate) fn should_be_json(headers: &HeaderMap) -> bool {
    is_json(headers) || is(headers, "") || is(headers, "text/html")
}

/// What separates the parts of a multipart body.
pub(crate) fn boundary(headers: &HeaderMap) -> Option<&str> {
    let value = headers.get(CONTENT_TYPE).filter(|_| has(headers, "multipart/", ""))?;
    let mut parameters = value.to_str().ok()?.split(';').filter_map(|it| it.split_once('='));
    let (_, boundary) = parameters.find(|it| it.0.trim().eq_ignore_ascii_case("boundary"))?;
    Some(boundary.trim().trim_matches('"')).filter(|it| !it.is_empty())
}

pub(crate) fn is_grpc(headers: &HeaderMap) -> bool {
    is(headers, "application/grpc") || has(headers, "application/grpc+", "")
}
