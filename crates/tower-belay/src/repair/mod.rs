//! Asks again after unusable output, with a request that says what was wrong.
//!
//! Output is unusable when a layer below fails with `Malformed`, `Empty` or `Truncated`; a
//! [`Classifier::response`](crate::Classifier::response) rule is the validator. Each round builds a
//! new request from the original and the latest complaint.
//!
//! ```
//! use tower::{ServiceBuilder, ServiceExt};
//! use tower_belay::{Classifier, ClassifyLayer, Failure, Kind, RepairLayer};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Failure> {
//! let wants_a_number = Classifier::new().response(|reply: &&str| {
//!     let error = reply.parse::<u32>().err()?;
//!     Some(Failure::new(Kind::Malformed).with_message(error.to_string()))
//! });
//! let ask_again = |prompt: &String, complaint: &Failure| {
//!     Some(format!("{prompt}\nDigits only. Last time: {}", complaint.message()?))
//! };
//! let model = ServiceBuilder::new()
//!     .layer(RepairLayer::new(ask_again))
//!     .layer(ClassifyLayer::new(wants_a_number))
//!     .service_fn(async |prompt: String| {
//!         Ok::<_, Failure>(if prompt.contains("Digits") { "4" } else { "four" })
//!     });
//!
//! assert_eq!(model.oneshot("2 + 2?".to_owned()).await?, "4");
//! # Ok(()) }
//! ```
//!
//! Rounds share the attempts of a [retry](crate::retry) below, so two rounds over three attempts
//! make at most five requests, not nine. A call is never repaired once a side effect in it may
//! have happened, whether the layer that declared the effect is inside this one or around it.
//!
//! - **Readiness** is the inner service's.
//! - **Cloning** is needed of the request and the service.
//! - **Cancellation** ends the round, and nothing more is sent.
//! - **Cost** on success is one clone of each.

#[cfg(feature = "schema")]
mod extract;
mod future;
#[cfg(feature = "schema")]
mod schema;

use std::sync::Arc;
use std::task::{Context, Poll};

use tower::{BoxError, Service};

#[cfg(feature = "schema")]
pub use self::extract::find_json;
pub use self::future::ResponseFuture;
#[cfg(feature = "schema")]
pub use self::schema::Schema;
use crate::call::{EffectOf, Events, Roles, take_ready};
use crate::failure::Failure;

/// Applies [`Repair`]. See the [module documentation](self).
pub struct RepairLayer<Req> {
    /// `None` in a standard stack that was given no repair.
    config: Option<Arc<Config<Req>>>,
}

struct Config<Req> {
    rewrite: Arc<dyn Fn(&Req, &Failure) -> Option<Req> + Send + Sync>,
    rounds: u32,
    effect: Option<EffectOf<Req>>,
    events: Events,
}

unbounded_impls!(RepairLayer<Req> { config });
unbounded_impls!(Config<Req> { rewrite, rounds, effect, events });

impl<Req> RepairLayer<Req> {
    /// `rewrite` gets the original request and the complaint. It returns `None` to give up.
    pub fn new(rewrite: impl Fn(&Req, &Failure) -> Option<Req> + Send + Sync + 'static) -> Self
    where
        Req: Clone,
    {
        let config =
            Config { rewrite: Arc::new(rewrite), rounds: 2, effect: None, events: Events::new() };
        Self { config: Some(Arc::new(config)) }
    }

    /// How many times to ask again. Default: 2.
    #[must_use]
    pub fn rounds(self, rounds: u32) -> Self {
        self.edit(|config| config.rounds = rounds)
    }

    /// Says what repeating a request means, for a repair that has no retry, fallback or stack beside
    /// it to say so. A request that may have had its effect is not asked again.
    #[must_use]
    pub fn effect(self, effect: impl Into<EffectOf<Req>>) -> Self {
        self.edit(|config| config.effect = Some(effect.into()))
    }

    /// Says where to report.
    #[must_use]
    pub fn events(self, events: Events) -> Self {
        self.edit(|config| config.events = events)
    }

    pub(crate) fn absent() -> Self {
        Self { config: None }
    }

    fn edit(mut self, change: impl FnOnce(&mut Config<Req>)) -> Self {
        if let Some(config) = &mut self.config {
            change(Arc::make_mut(config));
        }
        self
    }
}

/// Asks the inner service again after unusable output.
pub struct Repair<S, Req> {
    inner: S,
    layer: RepairLayer<Req>,
}

service_impls!(RepairLayer => Repair<S, Req> {} where S: Service<Req>);

impl<S, Req> Service<Req> for Repair<S, Req>
where
    S: Service<Req, Error: Into<BoxError>> + Clone,
    Req: Clone,
{
    type Response = S::Response;
    type Error = Failure;
    type Future = ResponseFuture<S, Req, S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        Roles::REPEATER.poll_ready(|| self.inner.poll_ready(cx)).0.map_err(Failure::unready)
    }

    fn call(&mut self, request: Req) -> Self::Future {
        match &self.layer.config {
            None => ResponseFuture::passing(self.inner.call(request)),
            Some(config) => {
                ResponseFuture::repairing(take_ready(&mut self.inner), request, config.clone())
            }
        }
    }
}
