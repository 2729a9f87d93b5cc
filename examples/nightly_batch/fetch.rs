//! Gets a document's text.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use reqwest::{ClientBuilder, Method, Request};
use tower::util::BoxCloneSyncService;
use tower::{Layer, ServiceExt, service_fn};
use tower_belay::{Delivery, Effect, Failure, FallbackLayer, Kind, Outcome};
use tower_belay_http::{Client, ClientLayer, Dialect, Hold, Reqwest, Upstream};
use url::{Origin, Url};

use crate::documents::{Link, Place};
use crate::timing::Timing;

const LARGEST_PAGE: usize = 8 << 20;

pub(crate) struct Fetcher {
    web: Web,
    mirrored: BoxCloneSyncService<Link, Outcome<String>, Failure>,
}

impl Fetcher {
    pub(crate) fn new(timing: &Timing) -> anyhow::Result<Self> {
        // Each host gets its own breaker, so one dead site does not stop the others.
        let web = Upstream::new("web", Dialect::http())
            .stack(|stack| timing.apply(stack))
            .inspect(|inspect| inspect.hold(Hold::Whole).max_held(LARGEST_PAGE));
        let transport = Reqwest::from_builder(ClientBuilder::new().user_agent("nightly_batch"))?;
        let web = Web { client: ClientLayer::new(web).layer(transport), seen_up: Arc::default() };

        let from = |pick: fn(Link) -> Url| {
            let web = web.clone();
            service_fn(move |link| web.clone().get(pick(link)))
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
                self.web.clone().get(source.clone()).await?
            }
            Place::Web(link) => self.mirrored.clone().oneshot(link.clone()).await?.value,
            Place::File(file) => file.read()?,
            Place::Nowhere(why) => return Err(unusable(why)),
        };
        if text.trim().is_empty() {
            return Err(unusable("it is empty"));
        }
        Ok(text.into())
    }
}

#[derive(Clone)]
struct Web {
    client: Client,
    seen_up: Arc<Mutex<HashSet<Origin>>>,
}

impl Web {
    async fn get(self, url: Url) -> Result<String, Failure> {
        let origin = url.origin();
        let response = self.client.execute(Request::new(Method::GET, url)).await;
        let response = response.map_err(|failure| self.judge(&origin, failure))?;
        self.seen_up.lock().expect("nothing panics under this lock").insert(origin);
        let text = response.text().await.map_err(unusable)?;
        if text.contains('\0') { Err(unusable("it is not text")) } else { Ok(text) }
    }

    /// The batch waits out an outage. A host that has never taken a connection is just a dead link.
    fn judge(&self, origin: &Origin, failure: Failure) -> Failure {
        let unreachable = failure.opened_by().unwrap_or(failure.kind()) == Kind::Unreachable;
        let seen_up = self.seen_up.lock().expect("nothing panics under this lock").contains(origin);
        match unreachable && failure.delivery() == Delivery::NotSent && !seen_up {
            true => Failure::new(Kind::NotFound).with_message(format!("{failure:#}")),
            false => failure,
        }
    }
}

fn unusable(why: impl std::fmt::Display) -> Failure {
    Failure::new(Kind::InvalidRequest).with_message(format!("unreadable document: {why}"))
}
