//! Addresses a request in Gemini's own API, to a backend that may be set up for its OpenAI-style one.

use http::HeaderMap;
use http::header::AUTHORIZATION;

use super::credential::move_bearer;
use crate::model::path::gemini_model;

/// What the base URL of the OpenAI-style API adds to that of Gemini's own.
pub(super) const COMPATIBLE: &str = "/openai";
pub(super) const KEY_HEADER: &str = "x-goog-api-key";

/// `None` if `asked` is not in this API.
pub(super) fn path(base: &str, asked: &str, model: Option<&str>) -> Option<String> {
    let (name, base) = (gemini_model(asked)?, base.trim_end_matches(COMPATIBLE));
    let is_version = |segment: &str| matches!(segment.as_bytes(), [b'v', b'0'..=b'9', ..]);
    let before = &asked[..name.start];
    let before = match before.strip_prefix(base).filter(|it| it.starts_with('/')) {
        Some(rest) => rest,
        None => {
            let first = before
                .split('/')
                .nth(1)
                .filter(|it| is_version(it) && base.split('/').any(is_version));
            &before[first.map_or(0, |it| it.len() + 1)..]
        }
    };
    let model = model.map_or(&asked[name.clone()], |it| it.trim_start_matches("models/"));
    Some(format!("{base}{before}{model}{}", &asked[name.end..]))
}

/// This API takes a key only in its own header, and as a bearer only an OAuth token.
pub(super) fn move_key(headers: &mut HeaderMap) {
    if !headers.get(AUTHORIZATION).is_some_and(|it| it.as_bytes().starts_with(b"Bearer ya29.")) {
        move_bearer(headers, KEY_HEADER);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_version_comes_once_and_the_model_is_the_backends() {
        for (base, before, joined) in [
            ("", "/v1beta", "/v1beta"),
            ("/v1beta/openai", "/v1beta", "/v1beta"),
            ("/v1beta", "/v1", "/v1beta"),
            ("/v1beta", "", "/v1beta"),
            ("/gateway", "/v1", "/gateway/v1"),
            ("/v1/projects/p", "/v1beta", "/v1/projects/p"),
            ("/v1", "/v1/projects/p", "/v1/projects/p"),
        ] {
            let path =
                super::path(base, &format!("{before}/models/smart:generateContent"), Some("pro"));
            assert_eq!(path, Some(format!("{joined}/models/pro:generateContent")));
        }
    }
}
