//! Makes a backend's `Location` and `Link` lead somewhere for a relay's caller.

use std::borrow::Cow;
use std::sync::Arc;

use http::header::{HOST, LINK, LOCATION};
use http::{HeaderValue, Request, Response, Uri};
use percent_encoding::percent_decode_str;
use url::{Position, Url};

use super::Endpoint;
use crate::model::records::digest;

/// In a request's extensions, it says where its caller reaches the backend's base URL.
#[derive(Clone)]
pub(crate) struct Prefix {
    path: Arc<str>,
    /// The request's own, below the prefix.
    asked: Uri,
    host: Option<HeaderValue>,
    is_secure: bool,
}

/// In a reply's extensions, it stands for the request that a caller makes to follow its `Location`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct LeadsTo(pub(super) [u8; 16]);

impl LeadsTo {
    /// Clients differ in what they percent-encode.
    pub(super) fn of(uri: &Uri) -> Self {
        let plain = |text| Cow::from(percent_decode_str(text));
        Self(digest(&[&plain(uri.path()), b"?", &plain(uri.query().unwrap_or_default())]))
    }
}

impl Prefix {
    pub(crate) fn new<B>(path: Arc<str>, request: &Request<B>) -> Self {
        let (asked, headers) = (request.uri().clone(), request.headers());
        let is_secure = headers.get("x-forwarded-proto").is_some_and(|it| it == "https");
        Self { path, asked, host: headers.get(HOST).cloned(), is_secure }
    }

    /// A caller that was redirected to a page that the relay lacks would take its success for a 404.
    pub(super) fn relocate<B>(
        &self,
        mut reply: Response<B>,
        sent_to: &Uri,
        endpoint: &Endpoint,
    ) -> Response<B> {
        let is_redirect = reply.status().is_redirection();
        let headers = reply.headers_mut().iter_mut();
        for (name, value) in headers.filter(|(name, _)| *name == LOCATION || *name == LINK) {
            let Ok(text) = value.to_str() else { continue };
            let moved = |url: &str| {
                let rooted = rooted(url, sent_to);
                self.moved(rooted.as_deref().unwrap_or(url), endpoint, is_redirect)
                    .unwrap_or(url.into())
            };
            let link = |piece: &str| match piece.split_once('>') {
                Some((url, rest)) => format!("{}>{rest}", moved(url)),
                None => piece.into(),
            };
            let text = match name == LINK {
                true => Vec::from_iter(text.split('<').map(link)).join("<"),
                false => moved(text),
            };
            _ = HeaderValue::try_from(text).map(|it| *value = it);
        }
        let next = reply.headers().get(LOCATION).and_then(|it| self.resolved(it.to_str().ok()?));
        next.map(|it| reply.extensions_mut().insert(LeadsTo::of(&it)));
        reply
    }

    /// What a caller that follows `url` will ask for, if that is below the prefix.
    fn resolved(&self, url: &str) -> Option<Uri> {
        let origin = self.origin().unwrap_or("http://relay.invalid".into());
        let own = Url::parse(&format!("{origin}{}{}", self.path, self.asked.path())).ok()?;
        let next = own.join(url).ok().filter(|it| it.authority() == own.authority())?;
        let below = next[Position::BeforePath..Position::AfterQuery].strip_prefix(&*self.path);
        below.filter(|it| it.starts_with('/'))?.parse().ok()
    }

    /// The relay's own, as its caller knows it.
    fn origin(&self) -> Option<String> {
        let scheme = if self.is_secure { "https" } else { "http" };
        Some(format!("{scheme}://{}", self.host.as_ref()?.to_str().ok()?))
    }

    fn moved(&self, url: &str, endpoint: &Endpoint, is_redirect: bool) -> Option<String> {
        let base = &endpoint.base;
        let origin =
            format!("{}://{}", base.scheme()?, base.authority()?.as_str().rsplit('@').next()?);
        match url.strip_prefix(&origin) {
            Some(target) if is_redirect => self.path_to(target, base),
            // It works as it is, unless the relay has to blank it. Its reader expects a whole URL.
            Some(target) if endpoint.secrets().unmistakable().any(|it| url.contains(it)) => {
                Some(self.origin()? + &self.path_to(target, base)?)
            }
            None if url.starts_with('/') && !url.starts_with("//") => {
                self.path_to(url, base).or_else(|| Some(origin + url))
            }
            _ => None,
        }
    }

    /// `None` if the relay does not serve `target`, a path at the backend.
    fn path_to(&self, target: &str, base: &Uri) -> Option<String> {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let below = path.strip_prefix(base.path().trim_end_matches('/'));
        let below = below.filter(|it| it.starts_with('/') && *it != "/");
        let rest = below.or((path == base.path()).then_some("/"))?;
        // The base's parameters may be secret, and are added to the next request anyway.
        let is_own = |pair| base.query().is_some_and(|own| own.split('&').any(|it| it == pair));
        let query = Vec::from_iter(query.split('&').filter(|it| !is_own(*it))).join("&");
        let separator = if query.is_empty() { "" } else { "?" };
        Some(format!("{}{rest}{separator}{query}", self.path))
    }
}

/// The path that a relative `url` has at the backend. The caller's URL has another shape, and would give another.
fn rooted(url: &str, sent_to: &Uri) -> Option<String> {
    let is_path = url.starts_with('/') && !url.starts_with("//");
    let keeps_path = url.is_empty() || url.starts_with(['?', '#']);
    (!is_path && !keeps_path && Url::parse(url).is_err()).then_some(())?;
    let sent_to = Url::parse(&sent_to.to_string()).ok()?;
    let whole = sent_to.join(url).ok().filter(|it| it.origin() == sent_to.origin())?;
    Some(whole[Position::BeforePath..].into())
}

#[test]
fn a_url_leads_through_the_relay_if_it_must_and_otherwise_to_the_backend() {
    let asked = Request::get("/").header(HOST, "relay").body(()).unwrap();
    let prefix = Prefix::new("/t".into(), &asked);
    let endpoint = Endpoint::new("http://u:p@h:1/api?key=secret1").unwrap();
    for (status, name, sent, passed) in [
        (201, LOCATION, "/api/orders/1?a=2&key=secret1", "/t/orders/1?a=2"),
        (201, LOCATION, "http://h:1/api/orders/1", "http://h:1/api/orders/1"),
        (201, LOCATION, "http://h:1/api/1?key=secret1", "http://relay/t/1"),
        (303, LOCATION, "http://h:1/api/orders/1", "/t/orders/1"),
        (303, LOCATION, "/api?key=secret1", "/t/"),
        (301, LOCATION, "/api/", "http://h:1/api/"),
        (303, LOCATION, "/apiary?a=2", "http://h:1/apiary?a=2"),
        (303, LOCATION, "http://h:12/api/orders/1", "http://h:12/api/orders/1"),
        (303, LOCATION, "//other/api/orders/1", "//other/api/orders/1"),
        (303, LOCATION, "//h:1/api/orders/1", "/t/orders/1"),
        (303, LOCATION, "api/orders/1", "/t/orders/1"),
        (303, LOCATION, "orders/1", "http://h:1/orders/1"),
        (303, LOCATION, "?done", "?done"),
        (
            200,
            LINK,
            "<http://h:1/api/2?key=secret1>; rel=next, </api/9>",
            "<http://relay/t/2>; rel=next, </t/9>",
        ),
    ] {
        let reply = Response::builder().status(status).header(&name, sent).body(()).unwrap();
        assert_eq!(prefix.relocate(reply, &endpoint.base, &endpoint).headers()[name], passed);
    }
}

#[test]
fn a_location_is_resolved_as_its_caller_would() {
    let asked = Request::get("/a/b?q").header(HOST, "relay").body(()).unwrap();
    let prefix = Prefix::new("/t".into(), &asked);
    for (url, next) in [
        ("/t/c?u=http://h#top", Some("/c?u=http://h")),
        ("http://relay/t/c", Some("/c")),
        ("?done", Some("/a/b?done")),
        ("./c/d", Some("/a/c/d")),
        ("../c", Some("/c")),
        ("c/../d", Some("/a/d")),
        ("//relay/t/c", Some("/c")),
        ("/t/../two/c", None),
        ("../../c", None),
        ("/two/c", None),
        ("http://other/t/c", None),
    ] {
        assert_eq!(prefix.resolved(url).map(|it| it.to_string()).as_deref(), next, "{url}");
    }
}

#[test]
fn a_request_follows_a_location_however_its_client_encodes_it() {
    let of = |url: &'static str| LeadsTo::of(&Uri::from_static(url));
    assert_eq!(of("/%7Eb?ids[]=O'B&n=caf%c3%a9"), of("/~b?ids%5B%5D=O%27B&n=caf%C3%A9"));
    assert_eq!(of("/b?"), of("/b"));
    assert_ne!(of("/b?1"), of("/b?2"));
}
