//! What a `Content-Type` says about a body.

use http::HeaderMap;
use http::header::CONTENT_TYPE;

/// The media type in lower case, without its parameters. Empty if there is none.
pub(crate) fn of(headers: &HeaderMap) -> String {
    let value = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
    value.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
}

pub(crate) fn is_json(headers: &HeaderMap) -> bool {
    let media = of(headers);
    media == "application/json" || media.ends_with("+json")
}

/// Whether a model's reply is wrong if it is not JSON. HTML comes from a proxy or a wrong URL.
pub(crate) fn should_be_json(headers: &HeaderMap) -> bool {
    is_json(headers) || matches!(&*of(headers), "" | "text/html")
}

pub(crate) fn is_grpc(headers: &HeaderMap) -> bool {
    let media = of(headers);
    media == "application/grpc" || media.starts_with("application/grpc+")
}
