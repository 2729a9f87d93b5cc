//! A request's credentials, so that they can be kept from other backends and out of reports.

use std::cmp::Reverse;
use std::sync::Arc;

use bytes::Bytes;
use http::header::COOKIE;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Uri};
use memchr::memmem;

use super::idempotency::carries_key;
use super::spellings::spellings;
use super::unnamed_secrets::{UnnamedSecrets, tokens};

const REDACTED: &str = "[redacted]";

/// Anything shorter is a placeholder, and would match ordinary words.
const SHORTEST: usize = 6;

pub(crate) fn is_credential_header(name: &HeaderName, value: &HeaderValue) -> bool {
    const ENDINGS: &[&str] =
        &["authorization", "cookie", "api-key", "apikey", "subscription-key", "token", "secret"];
    let is_named = ENDINGS.iter().any(|ending| name.as_str().ends_with(ending));
    value.is_sensitive() || (is_named && !carries_key(name))
}

/// Also takes names that a caller may have to send on, as to a gateway.
fn may_be_credential_header(name: &HeaderName, value: &HeaderValue) -> bool {
    const ENDINGS: &[&str] = &["-auth", "password", "access-key", "secret-key", "auth-key"];
    let has_token = || value.to_str().is_ok_and(|it| tokens(it).next().is_some());
    is_credential_header(name, value)
        || ENDINGS.iter().any(|it| name.as_str().ends_with(it))
        || (name.as_str().ends_with("key") && !carries_key(name) && has_token())
}

/// `pair` is one `name=value` of a query string.
pub(crate) fn is_credential_parameter(pair: &str) -> bool {
    is_named(pair, &["apikey", "api_key", "api-key", "access_token", "client_secret"])
}

/// Also takes names that a tool may use for ordinary parameters.
pub(crate) fn may_be_credential_parameter(pair: &str) -> bool {
    is_credential_parameter(pair)
        || is_named(pair, &["key", "token", "secret", "password", "sig", "signature"])
}

fn is_named(pair: &str, names: &[&str]) -> bool {
    let name = pair.split('=').next().unwrap_or_default();
    names.iter().any(|known| known.eq_ignore_ascii_case(name))
}

/// What a server must not be able to echo back into an error.
#[derive(Clone, Default)]
pub(crate) struct Secrets(Arc<[String]>);

impl Secrets {
    pub(crate) fn of<B>(request: &Request<B>) -> Self {
        let (headers, uri) = (request.headers(), request.uri());
        match request.extensions().get::<Arc<UnnamedSecrets>>() {
            Some(base) => Self::new(headers, uri, &base.in_errors),
            // With no endpoint, nothing tells the backend's part of the URL from the caller's.
            None => Self::new(headers, uri, &UnnamedSecrets::of(uri).echoes),
        }
    }

    /// Beside a key, a token in the URL is taken for an account's id, which answers link to.
    pub(crate) fn of_backend(headers: &HeaderMap, uri: &Uri, unnamed: &UnnamedSecrets) -> Self {
        let is_keyless = named(headers, uri).all(|it| it.len() < SHORTEST);
        // Azure Functions calls its key `code`, and OpenWeather `appid`.
        let is_secret = |it: &&String| is_keyless || is_named(it, &["code", "appid", "auth"]);
        Self::new(headers, uri, unnamed.echoes.iter().filter(is_secret))
    }

    pub(crate) fn new<'a>(
        headers: &'a HeaderMap,
        uri: &'a Uri,
        unnamed: impl IntoIterator<Item = &'a String>,
    ) -> Self {
        let secrets = named(headers, uri).chain(unnamed.into_iter().map(|it| &**it));
        let mut all = Vec::from_iter(secrets.filter(|it| it.len() >= SHORTEST).flat_map(spellings));
        // A shorter one can be part of a longer, and would leave the rest of it or half an escape.
        all.sort_by_key(|it| Reverse(it.len()));
        Self(all.into())
    }

    /// Leaves out placeholders such as `ollama`, which a good answer may well contain.
    pub(crate) fn unmistakable(&self) -> impl Iterator<Item = &str> {
        let is_word =
            |secret: &str| secret.len() < 12 && !secret.contains(|it: char| it.is_ascii_digit());
        self.0.iter().map(String::as_str).filter(move |secret| !is_word(secret))
    }

    pub(crate) fn scrub_text(&self, text: &str) -> String {
        self.0.iter().fold(text.to_owned(), |text, secret| text.replace(secret, REDACTED))
    }

    pub(crate) fn scrub_body(&self, body: Bytes) -> Bytes {
        match self.appear_in(&body) {
            true => self.scrub_text(&String::from_utf8_lossy(&body)).into(),
            false => body,
        }
    }

    pub(crate) fn scrub_headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut().filter(|value| self.appear_in(value.as_bytes())) {
            *value = HeaderValue::from_static(REDACTED);
        }
    }

    fn appear_in(&self, bytes: &[u8]) -> bool {
        self.0.iter().any(|secret| memmem::find(bytes, secret.as_bytes()).is_some())
    }
}

/// The secrets that are known by their names or their places.
fn named<'a>(headers: &'a HeaderMap, uri: &'a Uri) -> impl Iterator<Item = &'a str> {
    let in_headers = (headers.iter())
        .filter(|(name, value)| may_be_credential_header(name, value))
        // The last word, because of schemes such as `Bearer`.
        .filter_map(|(_, value)| value.to_str().ok()?.rsplit(' ').next());
    let cookies = headers.get_all(COOKIE).iter().filter_map(|it| it.to_str().ok());
    let in_cookies = (cookies.flat_map(|it| it.split(';')))
        .filter_map(|cookie| Some(cookie.split_once('=')?.1))
        .filter(|value| tokens(value).next().is_some());
    let in_query = (uri.query().unwrap_or_default().split('&'))
        .filter(|pair| may_be_credential_parameter(pair))
        .filter_map(|pair| Some(pair.split_once('=')?.1));
    let user = uri.authority().and_then(|it| it.as_str().rsplit_once('@'));
    let password = user.and_then(|(user, _)| user.rsplit(':').next());

    in_headers.chain(in_cookies).chain(in_query).chain(password)
}

#[test]
fn a_token_in_the_path_is_known_with_no_endpoint_although_the_request_has_a_key() {
    let request = Request::get("/hooks/Zq81xT0pLm42aB/send").header("x-api-key", "key-123456");
    let secrets = Secrets::of(&request.body(()).unwrap());
    let scrubbed = secrets.scrub_text("key-123456 cannot GET /hooks/Zq81xT0pLm42aB/send");
    assert_eq!(scrubbed, "[redacted] cannot GET [redacted]/send");
}

#[test]
fn an_error_that_escapes_its_slashes_is_still_json_once_it_is_scrubbed() {
    let secrets = Secrets::of(&Request::get("/bot1:Zq81xT0pLm42aB/send").body(()).unwrap());
    assert_eq!(secrets.scrub_text(r#""h\/bot1:Zq81xT0pLm42aB\/send""#), r#""h[redacted]\/send""#);
}
