//! Gets a document's text.

use std::sync::Arc;

use reqwest::{ClientBuilder, Method, Request};
use tower::util::BoxCloneSyncService;
use tower::{Layer, ServiceExt, service_fn};
use tower_belay::{Effect, Failure, FallbackLayer, Kind, Outcome};
use tower_belay_http::{Client, ClientLayer, Dialect, Hold, Reqwest, Upstream};
use url::Url;

use crate::Pace;
use crate::documents::{LARGEST, Link, Place, read_text};

pub(crate) struct Fetcher {
    web: Client,
    mirrored: BoxCloneSyncService<Link, Outcome<String>, Failure>,
}

impl Fetcher {
    pub(crate) fn new(pace: &Pace) -> anyhow::Result<Self> {
        // Each host gets its own breaker, so one dead site does not stop the others.
        let web = Upstream::new("web", Dialect::http())
            .stack(|stack| pace.apply(stack))
            .inspect(|inspect| inspect.hold(Hold::Whole).max_held(LARGEST));
        let transport = Reqwest::from_builder(ClientBuilder::new().user_agent("nightly_batch"))?;
        let web = ClientLayer::new(web).layer(transport);

        let from = |pick: fn(Link) -> Url| {
            let web = web.clone();
            service_fn(move |link| get(web.clone(), pick(link)))
        };
        let mirrored = FallbackLayer::new(Effect::Repeatable, "source")
            .then("mirror", from(|link| link.mirror.unwrap_or(link.source)))
            .also_on(Kind::InvalidRequest)
            .layer(from(|link| link.source));
        Ok(Self { mirrored: BoxCloneSyncService::new(mirrored), web })
    }

    pub(crate) async fn text(&self, place: &Place) -> Result<Arc<str>, Failure> {
        let text = match place {
            Place::Web(Link { source, mirror: None }) => {
                get(self.web.clone(), source.clone()).await?
            }
            Place::Web(link) => self.mirrored.clone().oneshot(link.clone()).await?.value,
            Place::File(path) => read_text(path).map_err(unusable)?,
            Place::Nowhere(why) => return Err(unusable(why)),
        };
        if text.trim().is_empty() {
            return Err(unusable("it is empty"));
        }
        Ok(text.into())
    }
}

async fn get(web: Client, url: Url) -> Result<String, Failure> {
    let response = web.execute(Request::new(Method::GET, url)).await?;
    let text = response.text().await.map_err(unusable)?;
    if text.contains('\0') { Err(unusable("it is not text")) } else { Ok(text) }
}

fn unusable(why: impl std::fmt::Display) -> Failure {
    Failure::new(Kind::InvalidRequest).with_message(format!("unreadable document: {why}"))
}
