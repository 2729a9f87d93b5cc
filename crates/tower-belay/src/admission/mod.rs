//! Keeps a backend under its limits: calls in flight, and requests and tokens a minute.
//!
//! ```
//! use tower::{ServiceBuilder, ServiceExt};
//! use tower_belay::{AdmissionLayer, AdmissionPolicy, Failure};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), tower::BoxError> {
//! let limits = AdmissionPolicy::builder().max_concurrent(4).requests_per_minute(60).build()?;
//! let ocr = ServiceBuilder::new()
//!     .layer(AdmissionLayer::new("ocr", limits))
//!     .service_fn(async |page: u32| Ok::<_, Failure>(page));
//!
//! let started = tokio::time::Instant::now();
//! for page in 0..3 {
//!     ocr.clone().oneshot(page).await?;
//! }
//! assert_eq!(started.elapsed().as_secs(), 2);
//! # Ok(()) }
//! ```
//!
//! Providers judge a minute's limit over much shorter spans, so a configured rate is spread evenly.
//! An attempt is charged its [`Meter`]'s estimate, which is corrected
//! once its usage is known. Limits can also be [learnt](AdmissionLayer::learn_limits) from responses. A
//! stream keeps its place until it ends.
//!
//! | A call that has to wait | What happens |
//! |---|---|
//! | has a backup | it goes there, unless pacing holds it for under 1 s |
//! | is in a [pool](crate::balance) | it goes to another member, unless pacing holds it for under 2 s |
//! | has nowhere else to go | it joins a queue, in which [runs](crate::Run) take turns |
//! | cannot be served in time, or finds the queue full | it fails at once, unsent, with a hint |
//!
//! A refusal is `RateLimited` if pacing was in the way, and otherwise `Overloaded`. It is not
//! retried, and no breaker counts it. When the queue is full, the run with the most calls in it
//! loses its newest, so that one batch cannot keep others out.
//!
//! - **Readiness** is always granted. The inner service is polled ready once the call is admitted.
//! - **Cloning** is needed of the service.
//! - **Cancellation** frees the call's place.
//! - **Cost** is one allocation and two short locks. In a [stack](crate::stack) with no limits, nothing.

mod bucket;
mod future;
mod gate;
mod handle;
mod permit;
mod policy;
mod rate;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::task::{Context, Poll};

use tower::{BoxError, Service};

pub use self::future::ResponseFuture;
pub use self::handle::AdmissionHandle;
pub use self::policy::{AdmissionPolicy, AdmissionPolicyBuilder};
pub use self::rate::{Counted, RateLimit};
use crate::call::{Events, Meter, WarnOnce};
use crate::failure::Failure;
use crate::health::BreakerHandle;

pub(crate) type LearnFn<Res> = Arc<dyn Fn(&Res) -> Vec<RateLimit> + Send + Sync>;
pub(crate) type RunFn<Req> = Arc<dyn Fn(&Req) -> Option<u64> + Send + Sync>;

/// Applies [`Admission`]. See the [module documentation](self).
///
/// Every service made from the layer, or from a clone of it, shares one set of limits and one queue.
pub struct AdmissionLayer<Req, Res> {
    config: Option<Arc<Config<Req, Res>>>,
}

struct Config<Req, Res> {
    handle: AdmissionHandle,
    meter: Meter<Req, Res>,
    learn: Option<LearnFn<Res>>,
    run_of: Option<RunFn<Req>>,
    events: Events,
    of_order: WarnOnce,
}

unbounded_impls! { AdmissionLayer<Req, Res> { config } }
unbounded_impls!(Config<Req, Res> { handle, meter, learn, run_of, events, of_order });

impl<Req, Res> AdmissionLayer<Req, Res> {
    /// Limits for the backend called `name`.
    pub fn new(name: impl Into<Arc<str>>, policy: AdmissionPolicy) -> Self {
        let handle = AdmissionHandle::new(name.into(), policy);
        let (meter, events) = (Meter::idle(), Events::new().backend(handle.name.clone()));
        let config = Config {
            handle,
            meter,
            learn: None,
            run_of: None,
            events,
            of_order: WarnOnce::default(),
        };
        Self { config: Some(Arc::new(config)) }
    }

    /// Says how to count tokens, which a limit on them needs. Nothing is charged to a budget.
    #[must_use]
    pub fn meter(self, meter: Meter<Req, Res>) -> Self {
        self.edit(|config| config.meter = meter)
    }

    /// Also keeps under the limits that `read` finds in each successful response.
    #[must_use]
    pub fn learn_limits(
        self,
        read: impl Fn(&Res) -> Vec<RateLimit> + Send + Sync + 'static,
    ) -> Self {
        self.edit(|config| config.learn = Some(Arc::new(read)))
    }

    /// Says which calls share a turn in the queue. Where it gives `None`, the current run decides.
    #[must_use]
    pub fn fair_by(self, key: impl Fn(&Req) -> Option<u64> + Send + Sync + 'static) -> Self {
        self.edit(|config| config.run_of = Some(Arc::new(key)))
    }

    /// Names the breaker that is inside this layer. The two then share one line, and a call that
    /// the breaker would turn away does not queue first.
    #[must_use]
    pub fn breaker(self, breaker: BreakerHandle) -> Self {
        self.edit(|config| (config.handle.breaker, config.handle.has_breaker) = (breaker, true))
    }

    /// Goes on with `earlier`'s queue and rates, as after a reload, unless the limits have changed.
    #[must_use]
    pub fn continuing(self, earlier: &AdmissionHandle) -> Self {
        let policy = earlier.gate().policy;
        self.edit(|config| {
            if config.handle.gate().policy == policy {
                config.handle = config.handle.continuing(earlier);
            }
        })
    }

    /// Says where to report.
    #[must_use]
    pub fn events(self, events: Events) -> Self {
        self.edit(|config| config.events = events.backend(config.handle.name.clone()))
    }

    /// Reads the load, and sets this process's share of the rates.
    pub fn handle(&self) -> AdmissionHandle {
        self.try_handle().expect("only a stack makes an absent layer")
    }

    /// Admits everything, at no cost.
    pub(crate) fn absent() -> Self {
        Self { config: None }
    }

    pub(crate) fn try_handle(&self) -> Option<AdmissionHandle> {
        self.config.as_ref().map(|config| config.handle.clone())
    }

    /// [`learn_limits`](Self::learn_limits) and [`fair_by`](Self::fair_by), for functions that are shared.
    pub(crate) fn sharing(self, learn: Option<LearnFn<Res>>, run_of: Option<RunFn<Req>>) -> Self {
        self.edit(|config| (config.learn, config.run_of) = (learn, run_of))
    }

    fn edit(mut self, change: impl FnOnce(&mut Config<Req, Res>)) -> Self {
        self.config.as_mut().map(Arc::make_mut).map(change);
        self
    }
}

/// Holds calls back until the inner service has room for them.
pub struct Admission<S, Req, Res> {
    inner: S,
    layer: AdmissionLayer<Req, Res>,
}

service_impls!(AdmissionLayer => Admission<S, Req, Res> {});

impl<S, Req, Res> Service<Req> for Admission<S, Req, Res>
where
    S: Service<Req, Response = Res, Error: Into<BoxError>> + Clone,
{
    type Response = Res;
    type Error = Failure;
    type Future = ResponseFuture<S, Req, Res, S::Future>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        match self.layer.config {
            Some(_) => Poll::Ready(Ok(())),
            None => self.inner.poll_ready(cx).map_err(Failure::unready),
        }
    }

    #[inline]
    fn call(&mut self, request: Req) -> Self::Future {
        match &self.layer.config {
            Some(config) => ResponseFuture::limited(self.inner.clone(), request, config.clone()),
            None => ResponseFuture::passing(self.inner.call(request)),
        }
    }
}
