//! Joins a request's path and query to a backend's base URL.

use http::Uri;

use super::gemini;
use crate::model::path;
use crate::wire::secrets::{is_credential_parameter, may_be_credential_parameter};

/// `None` if `uri` would climb out of the backend's `own`.
pub(super) fn join(own: &Uri, uri: &Uri, is_model: bool, model: Option<&str>) -> Option<Uri> {
    // URL parsers treat a backslash as a slash, and servers decode before they resolve.
    let climbs = |path: &str| {
        let plain =
            path.to_ascii_lowercase().replace("%2e", ".").replace("%2f", "/").replace("%5c", "/");
        plain.split(['/', '\\']).any(|segment| segment.split(';').next() == Some(".."))
    };
    if uri.path().contains(['.', '%']) && climbs(uri.path()) {
        return None;
    }
    let base = own.path().trim_end_matches('/');
    let within = |prefix| uri.path().strip_prefix(prefix).filter(|rest| rest.starts_with('/'));
    let path =
        match within(base).or_else(|| within("/v1")).filter(|_| is_model).unwrap_or(uri.path()) {
            _ if is_model && let Some(path) = gemini::path(base, uri.path(), model) => path,
            "/" => own.path().to_owned(),
            rest if is_model && path::is_messages(rest) && lacks_version(base) => {
                format!("{base}/v1{rest}")
            }
            path => format!("{base}{path}"),
        };

    let asked = uri.query().into_iter().flat_map(|query| query.split('&'));
    // To a tool, `key` may be an ordinary parameter, unless it is where its own key goes.
    let is_credential =
        if is_model { may_be_credential_parameter } else { is_credential_parameter };
    let is_ours = |pair: &str| is_set(own, pair) || is_credential(pair);
    let query: Vec<_> = own.query().into_iter().chain(asked.filter(|it| !is_ours(it))).collect();
    let separator = if query.is_empty() { "" } else { "?" };
    let mut parts = own.clone().into_parts();
    parts.path_and_query = Some(format!("{path}{separator}{}", query.join("&")).parse().ok()?);
    Uri::from_parts(parts).ok()
}

/// The name of a parameter that `join` removes as the caller's credential, and does not replace.
pub(super) fn removed_credential<'a>(own: &Uri, uri: &'a Uri) -> Option<&'a str> {
    let mut pairs = uri.query()?.split('&');
    pairs.find(|it| is_credential_parameter(it) && !is_set(own, it)).map(name_of)
}

fn is_set(own: &Uri, pair: &str) -> bool {
    let mut pairs = own.query().into_iter().flat_map(|it| it.split('&'));
    pairs.any(|it| name_of(it).eq_ignore_ascii_case(name_of(pair)))
}

fn name_of(pair: &str) -> &str {
    pair.split('=').next().unwrap_or_default()
}

/// Whether a base has a path, and that does not end in a version such as `v1` or `v1beta`.
fn lacks_version(base: &str) -> bool {
    let last = base.rsplit('/').next().unwrap_or_default();
    !matches!(last.as_bytes(), [] | [b'v', b'0'..=b'9', ..])
}
