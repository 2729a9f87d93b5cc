//! Gives one backend its own URL, model and credentials.

use std::fmt;
use std::sync::Arc;

use http::header::{AUTHORIZATION, CONTENT_LENGTH, HOST};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Uri, Version};
use tower_belay::{Delivery, Failure, InvalidSetting, Kind};

use crate::model_request::manages_state;
use crate::secrets::{
    Secrets, is_credential_header, is_credential_parameter, may_be_credential_parameter,
};
use crate::{Replay, splice};

/// One backend's base URL, model and credentials.
///
/// The request's path is added to the base URL's. For a model, a leading `/v1` or the base's own path
/// is not repeated, so `/chat/completions` and `/v1/chat/completions` both work. The caller's
/// credentials are removed: a backend sees only its own.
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
    asks_for_usage: bool,
    pub(crate) is_model: bool,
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
        Ok(Self {
            base,
            model: None,
            headers: HeaderMap::new(),
            asks_for_usage: false,
            is_model: false,
        })
    }

    /// Sets the `model` field of JSON requests. Every other byte is kept as it is.
    ///
    /// A body past [`ReplayLayer::limit`](crate::ReplayLayer::limit) is never held, so it goes to the
    /// primary with the model that the caller named.
    #[must_use]
    pub fn model(self, model: impl Into<Arc<str>>) -> Self {
        Self { model: Some(model.into()), is_model: true, ..self }
    }

    /// Asks streamed chat completions to report their tokens, so that a budget is charged the real
    /// amount and not its reservation. The stream then has one more event, with no choices.
    #[must_use]
    pub fn ask_for_usage(self) -> Self {
        Self { asks_for_usage: true, ..self }
    }

    /// Sends `key` as a bearer token.
    pub fn bearer(self, key: &str) -> Result<Self, InvalidSetting> {
        self.header(AUTHORIZATION.as_str(), &format!("Bearer {}", key.trim()))
    }

    /// Sends a header, such as `x-api-key`, with every request. Its value is treated as a secret.
    pub fn header(mut self, name: &str, value: &str) -> Result<Self, InvalidSetting> {
        let invalid =
            || InvalidSetting::new("header", format!("`{name}` has a character that HTTP forbids"));
        let mut value = HeaderValue::try_from(value.trim()).map_err(|_| invalid())?;
        let name = HeaderName::try_from(name).map_err(|_| invalid())?;
        value.set_sensitive(true);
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

        let with_model = |json: &[u8]| {
            let model = self.model.as_deref().filter(|_| !manages_state(head.uri.path()))?;
            splice::with_field(json, "model", &serde_json::to_vec(model).ok()?)
        };
        let asks = self.asks_for_usage && head.uri.path().ends_with("/chat/completions");
        let edits: [&dyn Fn(&[u8]) -> _; 2] =
            [&with_model, &|json| asks.then(|| with_usage(json))?];
        for edit in edits {
            if let Some(edited) = body.bytes().and_then(|json| edit(json)) {
                head.headers.remove(CONTENT_LENGTH);
                body = edited.into();
            }
        }
        Ok(Request::from_parts(head, body))
    }

    pub(crate) fn secrets(&self) -> Secrets {
        Secrets::in_parts(&self.headers, &self.base)
    }

    pub(crate) fn names_model(&self) -> bool {
        self.model.is_some()
    }

    fn join(&self, uri: &Uri) -> Option<Uri> {
        // URL parsers treat a backslash as a slash, and servers decode before they resolve.
        let climbs = |path: &str| {
            let plain = path
                .to_ascii_lowercase()
                .replace("%2e", ".")
                .replace("%2f", "/")
                .replace("%5c", "/");
            plain.split(['/', '\\']).any(|segment| segment.split(';').next() == Some(".."))
        };
        if uri.path().contains(['.', '%']) && climbs(uri.path()) {
            return None;
        }
        let base = self.base.path().trim_end_matches('/');
        let within = |prefix| uri.path().strip_prefix(prefix).filter(|rest| rest.starts_with('/'));
        let path = match within(base)
            .or_else(|| within("/v1"))
            .filter(|_| self.is_model)
            .unwrap_or(uri.path())
        {
            "/" => self.base.path().to_owned(),
            path => format!("{base}{path}"),
        };

        let asked = uri.query().into_iter().flat_map(|query| query.split('&'));
        // To a tool, `key` may be an ordinary parameter, unless it is where its own key goes.
        let name = |pair: &str| pair.split('=').next().map(str::to_ascii_lowercase);
        let is_set = |pair: &str| {
            self.base.query().is_some_and(|own| own.split('&').any(|it| name(it) == name(pair)))
        };
        let is_credential =
            if self.is_model { may_be_credential_parameter } else { is_credential_parameter };
        let is_ours = |pair: &str| is_set(pair) || is_credential(pair);
        let query: Vec<_> =
            self.base.query().into_iter().chain(asked.filter(|it| !is_ours(it))).collect();
        let separator = if query.is_empty() { "" } else { "?" };
        let mut parts = self.base.clone().into_parts();
        parts.path_and_query = Some(format!("{path}{separator}{}", query.join("&")).parse().ok()?);
        Uri::from_parts(parts).ok()
    }
}

/// A chat completion that streams reports its tokens only if it is asked to.
fn with_usage(json: &[u8]) -> Option<Vec<u8>> {
    splice::field(json, "stream")?.filter(|stream| *stream == "true")?;
    let options = splice::field(json, "stream_options")?.filter(|it| *it != "null").unwrap_or("{}");
    splice::with_field(
        json,
        "stream_options",
        &splice::with_field(options.as_bytes(), "include_usage", b"true")?,
    )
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
