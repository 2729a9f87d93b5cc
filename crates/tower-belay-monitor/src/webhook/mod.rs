mod payload;

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use futures_util::future::BoxFuture;
use http::header::CONTENT_TYPE;
use http::{Request, Uri};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};
use tower::{Layer, ServiceExt};
use tower_belay::{Delivery, Failure, InvalidSetting, Kind};
use tower_belay_http::{Dialect, Endpoint, Hold, Inspect, InspectLayer, Reqwest, Rule};

use self::payload::Service;
use crate::{Notice, Receiver};

/// A chat bot or any other URL to post alerts to.
///
/// The URL is a secret, and appears in no error or log. Text is sent as plain text that mentions
/// nobody, cut to the service's limit, and no faster than the service allows.
#[derive(Clone)]
pub struct Webhook {
    url: Uri,
    service: Service,
    http: Inspect<Reqwest>,
    spacing: Duration,
    next_slot: Arc<Mutex<Option<Instant>>>,
}

impl Webhook {
    /// Chooses Slack, Feishu or WeCom by the URL's host, and generic JSON for any other.
    pub fn new(url: &str) -> Result<Self, InvalidSetting> {
        match url.trim().parse::<Uri>().ok().as_ref().and_then(Uri::host) {
            Some("hooks.slack.com") => Self::slack(url),
            Some("open.feishu.cn" | "open.larksuite.com") => Self::feishu(url, None),
            Some("qyapi.weixin.qq.com") => Self::wecom(url),
            _ => Self::json(url),
        }
    }

    /// Posts each [`Notice`] as JSON.
    pub fn json(url: &str) -> Result<Self, InvalidSetting> {
        Self::with(url, Service::Json, Dialect::http(), 0)
    }

    /// A Slack incoming webhook.
    pub fn slack(url: &str) -> Result<Self, InvalidSetting> {
        Self::with(url, Service::Slack, Dialect::slack(), 1_000)
    }

    /// A Feishu custom bot, with its signing secret if it has one.
    pub fn feishu(url: &str, secret: Option<&str>) -> Result<Self, InvalidSetting> {
        Self::with(
            url,
            Service::Feishu { secret: secret.map(|it| it.trim().into()) },
            Dialect::feishu(),
            600,
        )
    }

    /// A WeCom group bot.
    pub fn wecom(url: &str) -> Result<Self, InvalidSetting> {
        Self::with(url, Service::WeCom, Dialect::wecom(), 3_000)
    }

    fn with(
        url: &str,
        service: Service,
        dialect: Dialect,
        spacing_millis: u64,
    ) -> Result<Self, InvalidSetting> {
        Endpoint::new(url)?;
        let invalid = |error: tower::BoxError| InvalidSetting::new("webhook", error.to_string());
        // A chat service that is unavailable has posted nothing.
        let dialect =
            dialect.rule(Rule::new(Kind::Overloaded).status(&[503]).delivery(Delivery::Rejected));
        let inspect = InspectLayer::new(dialect).hold(Hold::Whole).max_held(64 << 10);
        Ok(Self {
            url: url.trim().parse().map_err(|error| invalid(Box::new(error)))?,
            http: inspect.layer(Reqwest::new().map_err(|error| invalid(error.into()))?),
            service,
            spacing: Duration::from_millis(spacing_millis),
            next_slot: Arc::default(),
        })
    }

    async fn post(&self, notice: &Notice) -> Result<(), Failure> {
        let mut next_slot = self.next_slot.lock().await;
        if let Some(slot) = next_slot.filter(|slot| *slot > Instant::now()) {
            sleep_until(slot).await;
        }
        *next_slot = Some(Instant::now() + self.spacing);
        drop(next_slot);

        let body = self.service.payload(notice, UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
        let request = Request::post(&self.url).header(CONTENT_TYPE, "application/json");
        let request = request.body(body.to_string().into()).expect("the URL has been checked");
        let response =
            self.http.clone().oneshot(request).await.map_err(|it| self.without_url(&it))?;
        match response.status().is_redirection() {
            true => Err(Failure::new(Kind::NotFound).with_message("the webhook redirects")),
            false => Ok(()),
        }
    }

    /// Error pages often repeat the path that was asked for.
    fn without_url(&self, failure: &Failure) -> Failure {
        let address = self.url.path_and_query().map_or("", |it| it.as_str());
        let secrets = address.split(['/', '?', '&', '=']).filter(|part| part.len() >= 6);
        let message = failure.message();
        let message = message.map(|it| {
            secrets.fold(it.to_owned(), |text, secret| text.replace(secret, "[redacted]"))
        });
        let safe = Failure::new(failure.kind()).with_delivery(failure.delivery());
        let safe = message.into_iter().fold(safe, Failure::with_message);
        failure.retry_after().into_iter().fold(safe, Failure::with_retry_after)
    }
}

impl Receiver for Webhook {
    fn deliver<'a>(&'a self, notice: &'a Notice) -> BoxFuture<'a, Result<(), Failure>> {
        Box::pin(self.post(notice))
    }
}

impl std::fmt::Debug for Webhook {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Webhook").finish_non_exhaustive()
    }
}
