//! The headers that stop at a proxy.

use http::header::{CONNECTION, CONTENT_LENGTH, CONTENT_SECURITY_POLICY};
use http::{HeaderMap, HeaderName, HeaderValue};

const HOP_BY_HOP: &[&str] =
    &["connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"];

/// Without `Accept-Encoding` a reply is plain, and so can be checked for keys.
pub(super) fn going_up(headers: &mut HeaderMap) {
    strip(headers, |name| matches!(name, "accept-encoding" | "expect"));
}

/// A backend's cookies, CORS grants and scripts must not act in the proxy's name.
pub(super) fn coming_down(headers: &mut HeaderMap) {
    strip(headers, |name| {
        matches!(name, "set-cookie" | "alt-svc") || name.starts_with("access-control-")
    });
    headers.insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
}

fn strip(headers: &mut HeaderMap, also: impl Fn(&str) -> bool) {
    let listed = headers.get_all(CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let listed: Vec<_> = listed.flat_map(|list| list.split(',')).map(str::trim).collect();
    // A length beside a transfer coding describes nothing.
    let is_chunked = headers.contains_key("transfer-encoding");
    let stops = |name: &&HeaderName| {
        let ours = ["proxy-", "x-belay-"].iter().any(|prefix| name.as_str().starts_with(prefix));
        ours || HOP_BY_HOP.contains(&name.as_str())
            || also(name.as_str())
            || (is_chunked && *name == CONTENT_LENGTH)
            || listed.iter().any(|it| it.eq_ignore_ascii_case(name.as_str()))
    };
    for name in headers.keys().filter(stops).cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
}
