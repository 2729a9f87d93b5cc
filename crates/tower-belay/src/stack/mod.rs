//! The standard stack: one backend's layers, in the right order.
//!
//! ```text
//! Repair              asks again after unusable output
//!   Retry
//!     Balance         only in a pool, so that a retry can go to another member
//!       Admission     a wait here is nobody's fault
//!         Breaker     sees every attempt; a probe is one request
//!           Spend     so that retries and repairs pay
//!             Timeout inside the breaker, so that a hang can trip it
//!               Classify
//! ```
//!
//! A [`Stack`] holds settings. [`Stack::named`] makes a layer with its own breaker and retry
//! allowance for one backend. Put a fallback, and then a budget, around the result.
//!
//! ```
//! use tower::{Layer, ServiceBuilder, ServiceExt, service_fn};
//! use tower_belay::{BudgetLayer, Effect, Failure, FallbackLayer, Kind, Run, Stack};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), tower::BoxError> {
//! # let web = service_fn(async |_: String| Err::<Vec<String>, _>(Failure::new(Kind::Timeout)));
//! # let archive = service_fn(async |query: String| Ok::<_, Failure>(vec![query]));
//! let standard = Stack::search(Effect::Repeatable);
//! let search = ServiceBuilder::new()
//!     .layer(BudgetLayer::new())
//!     .layer(
//!         FallbackLayer::new(Effect::Repeatable, "web")
//!             .then("archive", standard.named("archive").layer(archive)),
//!     )
//!     .layer(standard.named("web"))
//!     .service(web);
//!
//! let run = Run::builder().max_calls(50).build()?;
//! let outcome = run.scope(search.oneshot("belay".to_owned())).await?;
//! assert_eq!(outcome.provenance.source(), "archive");
//! # Ok(()) }
//! ```
//!
//! Unlike a retry layer alone, it does not try a backend that timed out again while a backup waits.

mod closure;
mod layer;

use std::sync::Arc;
use std::time::Duration;

pub use self::layer::{PoolLayer, Pooled, Protected, StackLayer};
use crate::admission::{
    AdmissionHandle, AdmissionLayer, AdmissionPolicy, LearnFn, RateLimit, RunFn,
};
use crate::balance::BalanceLayer;
use crate::breaker::{BreakerHandle, BreakerLayer, Verdict};
use crate::call::{EffectOf, Events, Meter};
use crate::classify::{Classifier, ClassifyLayer};
use crate::failure::Category;
use crate::health::BreakerPolicy;
use crate::keyed::KeyFn;
use crate::repair::RepairLayer;
use crate::retry::{RetryLayer, RetryPolicy};
use crate::spend::SpendLayer;
use crate::timeout::TimeoutLayer;

/// Settings for the standard stack. See the [module documentation](self).
pub struct Stack<Req, Res> {
    effect: EffectOf<Req>,
    repair: RepairLayer<Req>,
    retry: RetryPolicy,
    admission: Option<AdmissionPolicy>,
    learn_limits: Option<LearnFn<Res>>,
    fair_by: Option<RunFn<Req>>,
    breaker: BreakerPolicy,
    dedicated: bool,
    keyed: Option<(usize, KeyFn<Req>)>,
    meter: Option<Meter<Req, Res>>,
    is_model: bool,
    rivals: Option<bool>,
    timeout: Duration,
    /// A timeout that the user has not chosen pauses for the stacks inside it.
    has_default_timeout: bool,
    classifier: Classifier<Res>,
    events: Events,
    earlier: Option<(BreakerHandle, Option<AdmissionHandle>)>,
}

unbounded_impls!(Stack<Req, Res> {
    effect, repair, retry, admission, learn_limits, fair_by, breaker, dedicated, keyed, meter, is_model, rivals, timeout, has_default_timeout, classifier, events, earlier
});

impl<Req, Res> Stack<Req, Res> {
    /// 30 s for an attempt, an [adaptive](crate::breaker#the-adaptive-breaker) breaker, and every
    /// other layer's defaults.
    ///
    /// `effect` is an [`Effect`](crate::Effect), or a function from `&Req` to one.
    pub fn new(effect: impl Into<EffectOf<Req>>) -> Self {
        Self {
            effect: effect.into(),
            repair: RepairLayer::absent(),
            retry: RetryPolicy::default(),
            admission: None,
            learn_limits: None,
            fair_by: None,
            breaker: BreakerPolicy::adaptive(),
            dedicated: false,
            keyed: None,
            meter: None,
            is_model: false,
            rivals: None,
            timeout: Duration::from_secs(30),
            has_default_timeout: true,
            classifier: Classifier::new(),
            events: Events::new(),
            earlier: None,
        }
    }

    /// For a quick tool: 10 s for an attempt, and 3 failed calls in a row open the breaker.
    pub fn search(effect: impl Into<EffectOf<Req>>) -> Self {
        let mut stack = Self { timeout: Duration::from_secs(10), ..Self::new(effect) };
        stack.breaker.failures_in_a_row = 3;
        stack
    }

    /// For a model: 10 minutes for an attempt, a [rival](Self::rivals) for one that is overdue, and
    /// a minute's wait for a backend that is down.
    pub fn llm(effect: impl Into<EffectOf<Req>>) -> Self {
        Self { timeout: Duration::from_secs(10 * 60), is_model: true, ..Self::new(effect) }
    }

    /// Whether an overdue, repeatable attempt gets a rival: a second request, beside which it keeps
    /// running. Both are charged. Default: only for a model. A classic breaker starts none.
    #[must_use]
    pub fn rivals(self, rivals: bool) -> Self {
        Self { rivals: Some(rivals), ..self }
    }

    /// Replaces what repeating a request means.
    #[must_use]
    pub fn effect(self, effect: impl Into<EffectOf<Req>>) -> Self {
        Self { effect: effect.into(), ..self }
    }

    /// Adds classification rules, after any that were added before.
    #[must_use]
    pub fn classify(self, classifier: impl Into<Classifier<Res>>) -> Self {
        Self { classifier: self.classifier.or(classifier), ..self }
    }

    /// Sets the time for one attempt. Unlike a preset's, it also runs while a stack inside the
    /// backend is at work.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, has_default_timeout: false, ..self }
    }

    /// The time for one attempt.
    pub fn attempt_timeout(&self) -> Duration {
        self.timeout
    }

    /// Replaces the retry policy.
    #[must_use]
    pub fn retry(self, retry: RetryPolicy) -> Self {
        Self { retry, ..self }
    }

    /// Keeps each backend under these [limits](crate::admission). Tokens are counted by the stack's
    /// [meter](Self::meter). A [keyed](Self::keyed) stack has one set of limits for all its keys.
    #[must_use]
    pub fn admission(self, policy: AdmissionPolicy) -> Self {
        Self { admission: Some(policy), ..self }
    }

    /// Also keeps each backend under the limits that `read` finds in its successful responses.
    #[must_use]
    pub fn learn_limits(
        self,
        read: impl Fn(&Res) -> Vec<RateLimit> + Send + Sync + 'static,
    ) -> Self {
        Self { learn_limits: Some(Arc::new(read)), ..self }
    }

    /// Says which calls share a turn in a backend's queue. Where it gives `None`, the current run decides.
    #[must_use]
    pub fn fair_by(self, key: impl Fn(&Req) -> Option<u64> + Send + Sync + 'static) -> Self {
        Self { fair_by: Some(Arc::new(key)), ..self }
    }

    /// Replaces the breaker's policy. Yours is a classic one unless you make it
    /// [adaptive](crate::breaker::BreakerPolicyBuilder::adaptive).
    #[must_use]
    pub fn breaker(self, breaker: BreakerPolicy) -> Self {
        Self { breaker, ..self }
    }

    /// Declares that the backend brings its own key and model, so that a bad key, no credit or a
    /// missing model will fail every call. Such a failure then opens the breaker at once, unless
    /// there was another in the last ten minutes: then it counts like any failure.
    ///
    /// Without this they are neutral: one caller's mistyped model must not shut a host.
    #[must_use]
    pub fn dedicated(self) -> Self {
        Self { dedicated: true, ..self }
    }

    /// Keeps a breaker and a retry allowance for each of up to `capacity` keys, such as hosts.
    ///
    /// With a `capacity` of 0, all requests share one.
    #[must_use]
    pub fn keyed(
        self,
        capacity: usize,
        key: impl Fn(&Req) -> String + Send + Sync + 'static,
    ) -> Self {
        Self { keyed: Some((capacity, Arc::new(key))), ..self }
    }

    /// Whether [`keyed`](Self::keyed) has been set.
    pub fn is_keyed(&self) -> bool {
        self.keyed.is_some()
    }

    /// Charges each attempt to the current run. Without this, the stack needs no run.
    #[must_use]
    pub fn meter(self, meter: Meter<Req, Res>) -> Self {
        Self { meter: Some(meter), ..self }
    }

    /// Asks again after unusable output.
    #[must_use]
    pub fn repair(self, repair: RepairLayer<Req>) -> Self {
        Self { repair, ..self }
    }

    /// Says where every layer reports.
    #[must_use]
    pub fn events(self, events: Events) -> Self {
        Self { events: if self.is_model { events.for_model() } else { events }, ..self }
    }

    /// Goes on with `earlier`'s breaker and pause, under these settings, as after a reload. Its
    /// queue and rates go on too, unless the limits have changed.
    #[must_use]
    pub fn continuing(self, earlier: &StackLayer<Req, Res>) -> Self {
        Self { earlier: Some((earlier.breaker(), earlier.admission())), ..self }
    }

    /// The layer for one backend. Each call makes a new breaker and retry allowance.
    pub fn named(&self, name: impl Into<Arc<str>>) -> StackLayer<Req, Res>
    where
        Req: Clone,
    {
        let name = name.into();
        let (events, breaker) =
            (self.events.clone().backend(name.clone()), self.breaker_for(name.clone()));
        let retry = RetryLayer::new(self.effect.clone())
            .policy(self.retry.clone())
            .events(events.clone())
            .leave_timeouts_to_backup()
            .report_calls();
        let spend = match (&self.meter, self.is_model) {
            (Some(meter), _) => SpendLayer::new(meter.clone()),
            (None, true) => SpendLayer::missing(),
            (None, false) => SpendLayer::absent(),
        };
        let timeout = TimeoutLayer::new(self.timeout);
        StackLayer {
            repair: self.repair.clone().effect(self.effect.clone()).events(events.clone()),
            retry: self.keyed.iter().fold(retry, |it, (most, key)| it.keyed_by(*most, key.clone())),
            admission: self.admission_for(name, breaker.handle()),
            breaker,
            spend: spend.events(events),
            timeout: if self.has_default_timeout { timeout.pause_for_inner() } else { timeout },
            classify: self
                .meter
                .iter()
                .fold(ClassifyLayer::new(self.classifier.clone()), ClassifyLayer::meter),
        }
    }

    fn breaker_for(&self, name: Arc<str>) -> BreakerLayer<Req> {
        let mut policy = self.breaker.clone();
        (policy.is_model, policy.rivals) =
            (policy.is_model || self.is_model, self.rivals.or(policy.rivals));
        if !policy.adaptive {
            // A slow probe is not a lost one while its timeout runs. No timeout at all is no guide.
            let slowest_probe = self.timeout.min(Duration::from_secs(10 * 60));
            policy.probe_timeout =
                policy.probe_timeout.or(Some(policy.first_cooldown().max(slowest_probe)));
        }
        if self.dedicated {
            policy = policy.by_default(Category::Fatal, Verdict::OpenNow);
        }
        let layer = BreakerLayer::new(name).policy(policy).events(self.events.clone());
        let layer =
            self.keyed.iter().fold(layer, |it, (most, key)| it.keyed_by(*most, key.clone()));
        self.earlier.iter().fold(layer, |it, (earlier, _)| it.continuing(earlier))
    }

    fn admission_for(&self, name: Arc<str>, breaker: BreakerHandle) -> AdmissionLayer<Req, Res> {
        let learnt = self.learn_limits.as_ref().map(|_| AdmissionPolicy::default());
        let Some(limits) = self.admission.or(learnt) else { return AdmissionLayer::absent() };
        let layer = AdmissionLayer::new(name, limits).breaker(breaker).events(self.events.clone());
        let layer = self.meter.iter().cloned().fold(layer, AdmissionLayer::meter);
        let layer = self
            .earlier
            .iter()
            .filter_map(|(_, it)| it.as_ref())
            .fold(layer, AdmissionLayer::continuing);
        layer.sharing(self.learn_limits.clone(), self.fair_by.clone())
    }

    /// The layer for a [pool](crate::balance) of equal backends. The pool retries and repairs as
    /// this stack says. Each member keeps the rest of its own stack.
    pub fn pool(&self, name: impl Into<Arc<str>>, balance: BalanceLayer<Req>) -> PoolLayer<Req>
    where
        Req: Clone,
    {
        let StackLayer { repair, retry, .. } = self.named(name);
        PoolLayer { repair, retry, balance: balance.events(self.events.clone()) }
    }
}
