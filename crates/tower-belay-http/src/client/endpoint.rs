//! Gives one backend its own URL, model and credentials.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_LENGTH, HOST};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Uri, Version};
use tower::BoxError;
use tower_belay::{Delivery, Failure, InvalidSetting, Kind};
use wildmatch::WildMatch;

use super::credential::{Credential, move_bearer};
use super::passed_headers::{Relayed, passes};
use super::{gemini, url};
use crate::dialect::Dialect;
use crate::inspect::AskedForUsage;
use crate::model::records::digest;
use crate::model::{ModelRequest, path};
use crate::wire::Replay;
use crate::wire::secrets::{Secrets, is_credential_header};
use crate::wire::unnamed_secrets::UnnamedSecrets;

/// They choose whose account a key is used for.
const ACCOUNT_HEADERS: &[&str] = &[
    "openai-organization",
    "openai-project",
    "anthropic-workspace-id",
    "anthropic-user-profile-id",
];

/// One backend's base URL, model and credentials.
///
/// The request's path is added to the base URL's. For a model, a leading `/v1` or the base's own path
/// is not repeated, so `/chat/completions` and `/v1/chat/completions` both work. For Anthropic's
/// messages, `/v1` is added to a base such as `https://host/anthropic`, as its SDKs do. The caller's
/// credentials are removed: a backend sees only its own.
///
/// ```
/// use tower_belay_http::Endpoint;
///
/// let openai = Endpoint::new("https://api.openai.com/v1")?.model("gpt-5.4").key("sk-...")?;
/// let azure = Endpoint::new("https://example.openai.azure.com/openai/v1")?.key("...")?;
/// # Ok::<(), tower_belay::InvalidSetting>(())
/// ```
#[derive(Clone)]
pub struct Endpoint {
    pub(super) base: Uri,
    unnamed_secrets: Arc<UnnamedSecrets>,
    /// The model's name, and the same as JSON.
    model: Option<(Arc<str>, Bytes)>,
    headers: HeaderMap,
    pub(super) credential: Option<Arc<Credential>>,
    /// Its bearer token is a [key](Self::key), which goes where the provider wants it.
    has_key: bool,
    key_header: Option<&'static str>,
    passed_headers: Vec<WildMatch>,
    asks_for_usage: bool,
    /// Turned off if the backend turns out to refuse the question.
    takes_stream_options: Arc<AtomicBool>,
    is_model: bool,
    #[cfg(feature = "translate")]
    pub(super) translate: super::TranslateLayer,
}

/// In a request's extensions, it says that a layer above needs the stream's usage.
#[derive(Clone, Copy)]
pub(super) struct NeedsUsage;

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
            unnamed_secrets: UnnamedSecrets::of(&base).into(),
            base,
            model: None,
            headers: HeaderMap::new(),
            credential: None,
            has_key: false,
            key_header: None,
            passed_headers: Vec::new(),
            asks_for_usage: false,
            takes_stream_options: Arc::new(true.into()),
            is_model: false,
            #[cfg(feature = "translate")]
            translate: super::TranslateLayer::default(),
        })
    }

    /// Sets the `model` field of JSON requests. Every other byte is kept as it is. In Gemini's
    /// own API, it sets the name in the path.
    ///
    /// A body past [`ReplayLayer::limit`](crate::ReplayLayer::limit) is never held, so it goes to the
    /// primary with the model that the caller named.
    #[must_use]
    pub fn model(self, model: impl Into<Arc<str>>) -> Self {
        let model = model.into();
        let json = serde_json::Value::from(&*model).to_string().into();
        Self { model: Some((model, json)), is_model: true, ..self }
    }

    /// Asks streamed chat completions to report their tokens, so that a budget is charged the real
    /// amount and not an estimate. A caller who did not ask does not get the extra event.
    /// An [`Upstream`](crate::Upstream) whose backend refuses the question stops asking.
    #[must_use]
    pub fn ask_for_usage(self) -> Self {
        Self { asks_for_usage: true, takes_stream_options: Arc::new(true.into()), ..self }
    }

    /// Says which APIs the backend speaks, so that an [`Upstream`](crate::Upstream) translates a
    /// request in another, or skips the backend. Default: it is sent whatever comes.
    #[cfg(feature = "translate")]
    #[must_use]
    pub fn speaks(self, apis: impl IntoIterator<Item = crate::conversation::ModelApi>) -> Self {
        self.translate(|layer| layer.speaks(apis))
    }

    /// Says that the model can continue an assistant's turn, which is the best way to
    /// [resume](crate::ClientLayer::resume) a stream.
    #[cfg(feature = "translate")]
    #[must_use]
    pub fn prefill(self) -> Self {
        self.translate(super::TranslateLayer::prefill)
    }

    /// Changes what a translated request may hold, to suit this backend's model.
    #[cfg(feature = "translate")]
    #[must_use]
    pub fn translate(
        self,
        change: impl FnOnce(super::TranslateLayer) -> super::TranslateLayer,
    ) -> Self {
        Self { translate: change(self.translate), ..self }
    }

    /// Sends `key` where its [`Upstream`](crate::Upstream)'s provider wants it: in `x-api-key` for
    /// Anthropic, `api-key` for Azure, `x-goog-api-key` for Gemini's own API, or else as a bearer token.
    pub fn key(self, key: &str) -> Result<Self, InvalidSetting> {
        Ok(Self { has_key: true, ..self.bearer(key)? })
    }

    /// Like [`bearer_from`](Self::bearer_from), for a [key](Self::key).
    #[must_use]
    pub fn key_from<F, E>(self, fetch: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<String, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        Self { has_key: true, ..self.bearer_from(fetch) }
    }

    /// Sends `key` as a bearer token.
    pub fn bearer(self, key: &str) -> Result<Self, InvalidSetting> {
        self.header(AUTHORIZATION.as_str(), &format!("Bearer {}", key.trim()))
    }

    /// Sends a bearer token that `fetch` gives, for a key that expires.
    ///
    /// An [`Upstream`](crate::Upstream) calls it for its first request. After a 401 it calls it again, once
    /// for all the requests that the old key has failed, and sends them again before it falls back.
    ///
    /// ```
    /// use tower_belay_http::Endpoint;
    ///
    /// let token = || async { std::fs::read_to_string("/run/secrets/token") };
    /// let endpoint = Endpoint::new("https://llm.example/v1")?.bearer_from(token);
    /// # Ok::<(), tower_belay::InvalidSetting>(())
    /// ```
    #[must_use]
    pub fn bearer_from<F, E>(self, fetch: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<String, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        Self { credential: Some(Credential::new((AUTHORIZATION, "Bearer "), fetch).into()), ..self }
    }

    /// Like [`bearer_from`](Self::bearer_from), for a key that goes in the header called `name`.
    pub fn header_from<F, E>(
        self,
        name: &str,
        fetch: impl Fn() -> F + Send + Sync + 'static,
    ) -> Result<Self, InvalidSetting>
    where
        F: Future<Output = Result<String, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        let name = HeaderName::try_from(name).map_err(|_| forbidden_character(name))?;
        Ok(Self { credential: Some(Credential::new((name, ""), fetch).into()), ..self })
    }

    /// Lets a [relay](crate::RelayLayer)'s callers send this header, beside those that such a backend is
    /// known to use. A `*` stands for any text. Credentials never pass.
    pub fn pass_header(mut self, name: &str) -> Result<Self, InvalidSetting> {
        let name = HeaderName::try_from(name.trim()).map_err(|_| forbidden_character(name))?;
        self.passed_headers.push(WildMatch::new(name.as_str()));
        Ok(self)
    }

    /// Sends a header, such as `x-api-key`, with every request. Its value is treated as a secret.
    pub fn header(self, name: &str, value: &str) -> Result<Self, InvalidSetting> {
        self.with_header(name, value, true)
    }

    /// Sends a header that is no secret, such as `OpenAI-Project`, with every request.
    pub fn plain_header(self, name: &str, value: &str) -> Result<Self, InvalidSetting> {
        self.with_header(name, value, false)
    }

    fn with_header(
        mut self,
        name: &str,
        value: &str,
        is_secret: bool,
    ) -> Result<Self, InvalidSetting> {
        let invalid = || forbidden_character(name);
        let mut value = HeaderValue::try_from(value.trim()).map_err(|_| invalid())?;
        let name = HeaderName::try_from(name).map_err(|_| invalid())?;
        value.set_sensitive(is_secret);
        // Its name may not show that it holds a credential, and a server may echo only a part of it.
        Arc::make_mut(&mut self.unnamed_secrets).add_to_errors(value.to_str().unwrap_or_default());
        self.headers.insert(name, value);
        Ok(self)
    }

    /// Readdresses `request` to this backend. For a stack of your own, call it from tower's
    /// `filter` above the [`InspectLayer`](crate::InspectLayer).
    pub fn address(&self, request: Request<Replay>) -> Result<Request<Replay>, Failure> {
        let asks_for_usage = self.asks_for_usage(&request);
        self.readdress(request, asks_for_usage)
    }

    /// The same, without asking for usage.
    pub(super) fn address_as_asked(
        &self,
        request: Request<Replay>,
    ) -> Result<Request<Replay>, Failure> {
        self.readdress(request, false)
    }

    fn readdress(
        &self,
        request: Request<Replay>,
        asks_for_usage: bool,
    ) -> Result<Request<Replay>, Failure> {
        let (mut head, mut body) = request.into_parts();
        let name = self.model.as_ref().map(|it| &*it.0);
        let is_relayed = head.extensions.get::<Relayed>().is_some();
        let invalid = || Failure::new(Kind::InvalidRequest).with_delivery(Delivery::NotSent);
        // The parameter may say what to change, so that without it the request would change everything.
        if is_relayed
            && !self.is_model
            && matches!(head.method, Method::DELETE | Method::PUT | Method::PATCH)
            && let Some(parameter) = url::removed_credential(&self.base, &head.uri)
        {
            let why =
                format!("a credential is never passed on, so send this without `{parameter}`");
            return Err(invalid().with_message(why));
        }
        head.uri = url::join(&self.base, &head.uri, self.is_model, name).ok_or_else(|| {
            invalid().with_message("the path does not stay within the backend's base URL")
        })?;
        head.extensions.insert(self.unnamed_secrets.clone());
        // The version that a caller used to reach us says nothing about this backend.
        head.version = Version::default();

        let theirs = |(name, value): (&HeaderName, _)| {
            let stays = is_relayed && !passes(name.as_str(), self.is_model, &self.passed_headers);
            let is_own = name == HOST || ACCOUNT_HEADERS.contains(&name.as_str());
            (stays || is_own || is_credential_header(name, value)).then(|| name.clone())
        };
        for name in head.headers.iter().filter_map(theirs).collect::<Vec<_>>() {
            head.headers.remove(name);
        }
        for (name, value) in
            self.headers.iter().map(|(name, value)| (name, value.clone())).chain(self.fetched_key())
        {
            head.headers.insert(name, value);
        }
        if let Some(name) = self.key_header {
            move_bearer(&mut head.headers, name);
        }
        let is_gemini = self.is_model && path::gemini_model(head.uri.path()).is_some();
        if is_gemini && (is_relayed || self.base.path().contains(gemini::COMPATIBLE)) {
            gemini::move_key(&mut head.headers);
        }

        if body.is_edited() {
            body = body.bytes().cloned().unwrap_or_default().into();
        }
        let model = self.model.as_ref().filter(|_| {
            !is_gemini
                && !path::manages_state(head.uri.path())
                && path::stored_id(head.uri.path()).is_none()
        });
        let asks = asks_for_usage && head.uri.path().ends_with("/chat/completions");
        let mut edits = Vec::new();
        if let Some(read) = (model.is_some() || asks).then(|| ModelRequest::of(&body)).flatten() {
            edits
                .extend(body.original().filter(|_| asks).and_then(|text| read.ask_for_usage(text)));
            if !edits.is_empty() {
                let is_hidden = head.extensions.get::<NeedsUsage>().is_none();
                head.extensions.insert(AskedForUsage { is_hidden });
            }
            model.into_iter().for_each(|(_, json)| read.set_model(json, &mut edits));
        }
        if !edits.is_empty() {
            head.headers.remove(CONTENT_LENGTH);
            body = body.edited(edits);
        }
        Ok(Request::from_parts(head, body))
    }

    pub(super) fn url_digest(&self) -> [u8; 16] {
        digest(&[self.base.to_string().as_bytes()])
    }

    /// Equal for endpoints that have the same URL and keys, and so see the same stored responses.
    pub(super) fn account(&self) -> Option<[u8; 16]> {
        let base = self.base.to_string();
        let keys = self.headers.iter().filter(|(name, value)| is_credential_header(name, value));
        let parts = Vec::from_iter(keys.map(|it| it.1.as_bytes()).chain([base.as_bytes()]));
        (parts.len() > 1).then(|| digest(&parts))
    }

    pub(super) fn speaking(self, dialect: &Dialect) -> Self {
        let key_header = dialect.key_header();
        #[cfg(feature = "translate")]
        let key_header = key_header.or_else(|| {
            let is_gemini = self.translate.target.speaks == [crate::conversation::ModelApi::Gemini];
            (is_gemini && dialect.name() != "vertex").then_some(gemini::KEY_HEADER)
        });
        Self {
            key_header: key_header.filter(|_| self.has_key),
            is_model: self.is_model || dialect.is_model(),
            takes_stream_options: Arc::new(dialect.takes_stream_options().into()),
            #[cfg(feature = "translate")]
            translate: self.translate.at(
                dialect,
                &format!("{:?} {:?}", self.base.authority(), self.model.as_ref().map(|it| &it.0)),
            ),
            ..self
        }
    }

    pub(super) fn asks_for_usage<B>(&self, request: &Request<B>) -> bool {
        (self.asks_for_usage || request.extensions().get::<NeedsUsage>().is_some())
            && self.takes_stream_options.load(Relaxed)
    }

    pub(super) fn stop_asking_for_usage(&self) {
        self.takes_stream_options.store(false, Relaxed);
    }

    pub(crate) fn secrets(&self) -> Secrets {
        let mut headers = self.headers.clone();
        self.fetched_key().map(|(name, value)| headers.append(name, value));
        Secrets::of_backend(&headers, &self.base, &self.unnamed_secrets)
    }

    #[cfg(feature = "mcp")]
    pub(crate) fn secrets_in_errors(&self) -> Secrets {
        Secrets::new(&self.headers, &self.base, &self.unnamed_secrets.in_errors)
    }

    fn fetched_key(&self) -> Option<(&HeaderName, HeaderValue)> {
        let credential = self.credential.as_ref()?;
        Some((&credential.header, credential.latest()?.value().ok()?.clone()))
    }

    pub(crate) fn renews_key(&self) -> bool {
        self.credential.is_some()
    }

    pub(crate) fn names_model(&self) -> bool {
        self.model.is_some()
    }
}

fn forbidden_character(name: &str) -> InvalidSetting {
    InvalidSetting::new("header", format!("`{name}` has a character that HTTP forbids"))
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut endpoint = f.debug_struct("Endpoint");
        endpoint
            .field("host", &self.base.host())
            .field("model", &self.model.as_ref().map(|(name, _)| name))
            .finish_non_exhaustive()
    }
}
