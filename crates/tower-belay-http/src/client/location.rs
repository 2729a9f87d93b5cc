//! Makes a backend's `Location` lead somewhere for a relay's caller.

use std::sync::Arc;

use http::header::LOCATION;
use http::{HeaderValue, Response, Uri};

/// In a request's extensions, the path under which its caller reaches the backend's base URL.
#[derive(Clone)]
pub(crate) struct Prefix(pub(crate) Arc<str>);

impl Prefix {
    /// A caller that was redirected to a page that the relay lacks would take its success for a 404.
    pub(super) fn relocate<B>(&self, mut response: Response<B>, base: &Uri) -> Response<B> {
        let is_redirect = response.status().is_redirection();
        if let Some(location) = response.headers_mut().get_mut(LOCATION)
            && let Some(moved) =
                location.to_str().ok().and_then(|it| self.of(it, base, is_redirect))
            && let Ok(moved) = HeaderValue::try_from(moved)
        {
            *location = moved;
        }
        response
    }

    fn of(&self, location: &str, base: &Uri, is_redirect: bool) -> Option<String> {
        let host = base.authority()?.as_str().rsplit('@').next()?;
        let origin = format!("{}://{host}", base.scheme()?);
        // Code that reads the whole URL of what it has created may not expect a bare path.
        let target = location.strip_prefix(&origin).filter(|_| is_redirect).unwrap_or(location);
        if !target.starts_with('/') || target.starts_with("//") {
            return None;
        }
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let below = path.strip_prefix(base.path().trim_end_matches('/'));
        let below = below.filter(|it| it.starts_with('/') && *it != "/");
        let Some(rest) = below.or((path == base.path()).then_some("/")) else {
            return Some(format!("{origin}{target}"));
        };
        // The base's parameters may be secret, and are added to the next request anyway.
        let is_own = |pair| base.query().is_some_and(|own| own.split('&').any(|it| it == pair));
        let query = Vec::from_iter(query.split('&').filter(|it| !is_own(*it))).join("&");
        let separator = if query.is_empty() { "" } else { "?" };
        Some(format!("{}{rest}{separator}{query}", self.0))
    }
}

#[test]
fn a_location_leads_through_the_relay_if_it_can_and_otherwise_to_the_backend() {
    let (prefix, base) = (Prefix("/t".into()), Uri::from_static("http://u:p@h:1/api?code=1"));
    for (location, is_redirect, moved) in [
        ("/api/orders/1?a=2&code=1", false, Some("/t/orders/1?a=2")),
        ("http://h:1/api/orders/1", true, Some("/t/orders/1")),
        ("/api?code=1", true, Some("/t/")),
        ("/api/", true, Some("http://h:1/api/")),
        ("/apiary?a=2", true, Some("http://h:1/apiary?a=2")),
        ("http://h:1/api/orders/1", false, None),
        ("http://h:12/api/orders/1", true, None),
        ("//other/api/orders/1", true, None),
        ("orders/1", true, None),
    ] {
        assert_eq!(prefix.of(location, &base, is_redirect).as_deref(), moved, "{location}");
    }
}
