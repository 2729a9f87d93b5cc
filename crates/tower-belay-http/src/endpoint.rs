//! Gives one backend its own URL, model and credentials.

use std::fmt;
use std::sync::Arc;

use http::header::{AUTHORIZATION, CONTENT_LENGTH, HOST};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Uri, Version};
use serde::Deserialize;
use serde_json::value::RawValue;
use tower_belay::{Delivery, Failure, InvalidSetting, Kind};

use crate::Replay;
use crate::secrets::{is_credential_header, is_credential_parameter};

/// One backend's base URL, model and credentials.
///
/// The request's path is added to the base URL's. If it starts with the base's own path, or with
/// `/v1`, that part is not repeated, so `/chat/completions` and `/v1/chat/completions` both work.
/// The caller's credentials are removed: a backend sees only its own.
///
/// ```
/// use tower_belay_http::Endpoint;
///
/// let openai = Endpoint::new("https://api.openai.com/v1")?.model("gpt-4o").bearer("sk-...")?;
/// let azure = Endpoint::new("https://example.openai.azure.com/openai/v1")?.header("api-key", "...")?;
/// # Ok::<(), tower_belay::InvalidSetting>(())
/// ```
#[derive(Clone)]
pub struct Endpoint {
    base: Uri,
    model: Option<Arc<str>>,
    headers: HeaderMap,
}

impl Endpoint {
    /// Checks `base`, an `http` or `https` URL. The error does not repeat it, as it may hold a key.
    pub fn new(base: &str) -> Result<Self, InvalidSetting> {
        let usable = |uri: &Uri| {
            let port =
                uri.authority().and_then(|it| it.as_str().rsplit_once(it.host())).map(|it| it.1);
            matches!(uri.scheme_str(), Some("http" | "https"))
                && uri.host().is_some_and(|host| !host.is_empty())
                && (port == Some("") || uri.port_u16().is_some())
        };
        let base = base.trim().parse().ok().filter(usable).ok_or_else(|| {
            InvalidSetting::new("url", "must look like http://host:port/path or https://host/path")
        })?;
        Ok(Self { base, model: None, headers: HeaderMap::new() })
    }

    /// Sets the `model` field of JSON requests. Every other byte is kept as it is.
    #[must_use]
    pub fn model(self, model: impl Into<Arc<str>>) -> Self {
        Self { model: Some(model.into()), ..self }
    }

    /// Sends `key` as a bearer token.
    pub fn bearer(self, key: &str) -> Result<Self, InvalidSetting> {
        self.header(AUTHORIZATION.as_str(), &format!("Bearer {}", key.trim()))
    }

    /// Sends a header, such as `x-api-key`, with every request.
    pub fn header(mut self, name: &str, value: &str) -> Result<Self, InvalidSetting> {
        let invalid =
            || InvalidSetting::new("header", format!("`{name}` has a character that HTTP forbids"));
        let mut value = HeaderValue::try_from(value.trim()).map_err(|_| invalid())?;
        let name = HeaderName::try_from(name).map_err(|_| invalid())?;
        value.set_sensitive(is_credential_header(&name, &value));
        self.headers.insert(name, value);
        Ok(self)
    }

    /// Readdresses `request` to this backend. For a stack of your own, call it from tower's
    /// `filter` above the [`InspectLayer`](crate::InspectLayer).
    pub fn address(&self, request: Request<Replay>) -> Result<Request<Replay>, Failure> {
        let (mut head, mut body) = request.into_parts();
        head.uri = self.join(&head.uri).ok_or_else(|| {
            let failure = Failure::new(Kind::InvalidRequest).with_delivery(Delivery::NotSent);
            failure.with_message("the path does not stay within the backend's base URL")
        })?;
        // The version that a caller used to reach us says nothing about this backend.
        head.version = Version::default();

        let theirs = |(name, value): (&HeaderName, _)| {
            let account = name == "openai-organization" || name == "openai-project";
            (account || name == HOST || is_credential_header(name, value)).then(|| name.clone())
        };
        for name in head.headers.iter().filter_map(theirs).collect::<Vec<_>>() {
            head.headers.remove(name);
        }
        head.headers.extend(self.headers.clone());

        if let Some(model) = &self.model
            && let Some(renamed) = body.bytes().and_then(|json| with_model(json, model))
        {
            head.headers.remove(CONTENT_LENGTH);
            body = renamed.into();
        }
        Ok(Request::from_parts(head, body))
    }

    pub(crate) fn names_model(&self) -> bool {
        self.model.is_some()
    }

    fn join(&self, uri: &Uri) -> Option<Uri> {
        // URL parsers treat a backslash as a slash, and servers decode before they resolve.
        let plain = uri.path().to_ascii_lowercase().replace("%2e", ".");
        let plain = plain.replace("%2f", "/").replace("%5c", "/");
        if plain.split(['/', '\\']).any(|segment| segment.split(';').next() == Some("..")) {
            return None;
        }
        let base = self.base.path().trim_end_matches('/');
        let within = |prefix| uri.path().strip_prefix(prefix).filter(|rest| rest.starts_with('/'));
        let path = match within(base).or_else(|| within("/v1")).unwrap_or(uri.path()) {
            "/" => self.base.path().to_owned(),
            path => format!("{base}{path}"),
        };

        let asked = uri.query().into_iter().flat_map(|query| query.split('&'));
        let query: Vec<_> = self
            .base
            .query()
            .into_iter()
            .chain(asked.filter(|it| !is_credential_parameter(it)))
            .collect();
        let separator = if query.is_empty() { "" } else { "?" };
        let mut parts = self.base.clone().into_parts();
        parts.path_and_query = Some(format!("{path}{separator}{}", query.join("&")).parse().ok()?);
        Uri::from_parts(parts).ok()
    }
}

/// Splices the name into the bytes, so that order, spacing and number formats all survive.
fn with_model(json: &[u8], model: &str) -> Option<Vec<u8>> {
    #[derive(Deserialize)]
    struct Named<'a> {
        #[serde(borrow, default, deserialize_with = "present")]
        model: Option<&'a RawValue>,
    }
    fn present<'de, D: serde::Deserializer<'de>>(it: D) -> Result<Option<&'de RawValue>, D::Error> {
        Deserialize::deserialize(it).map(Some)
    }

    let fields = json.trim_ascii_start().strip_prefix(b"{")?;
    let name = serde_json::to_vec(model).ok()?;
    Some(match serde_json::from_slice::<Named<'_>>(json).ok()?.model.map(RawValue::get) {
        Some(old) => {
            let start = old.as_ptr().addr() - json.as_ptr().addr();
            [&json[..start], &name, &json[start + old.len()..]].concat()
        }
        None if fields.trim_ascii() == b"}" => [br#"{"model":"#, &*name, fields].concat(),
        None => [br#"{"model":"#, &*name, b",", fields].concat(),
    })
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut endpoint = f.debug_struct("Endpoint");
        endpoint
            .field("host", &self.base.host())
            .field("model", &self.model)
            .finish_non_exhaustive()
    }
}
