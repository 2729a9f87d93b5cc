use std::sync::Arc;

use super::RetryPolicy;
use super::allowance::Allowance;
use super::backoff::Dice;
use crate::call::{EffectOf, Events};
use crate::keyed::{KeyFn, Keyed, Worth};

/// Applies [`Retry`](super::Retry). See the [module documentation](super).
///
/// Every service made from this layer, or from a clone of it, shares one retry allowance.
pub struct RetryLayer<Req> {
    pub(super) config: Arc<Config<Req>>,
}

pub(super) struct Config<Req> {
    pub(super) effect: EffectOf<Req>,
    pub(super) policy: RetryPolicy,
    pub(super) dice: Dice,
    pub(super) events: Events,
    pub(super) leaves_timeouts: bool,
    pub(super) reports_calls: bool,
    pub(super) allowance: Arc<Allowance>,
    keyed: Option<(KeyFn<Req>, Arc<Keyed<Allowance>>)>,
}

unbounded_impls!(RetryLayer<Req> { config });
unbounded_impls!(Config<Req> { effect, policy, dice, events, leaves_timeouts, reports_calls, allowance, keyed });

impl<Req> RetryLayer<Req> {
    /// Retries with the default policy, as far as `effect` makes it safe.
    ///
    /// `effect` is an [`Effect`](crate::Effect), or a function from `&Req` to one.
    pub fn new(effect: impl Into<EffectOf<Req>>) -> Self
    where
        Req: Clone,
    {
        let config = Config {
            effect: effect.into(),
            policy: RetryPolicy::default(),
            dice: Dice::default(),
            events: Events::new(),
            leaves_timeouts: false,
            reports_calls: false,
            allowance: Arc::default(),
            keyed: None,
        };
        Self { config: Arc::new(config) }
    }

    /// Replaces the default policy.
    #[must_use]
    pub fn policy(mut self, policy: RetryPolicy) -> Self {
        let config = Arc::make_mut(&mut self.config);
        (config.dice, config.policy) = (Dice::new(policy.seed), policy);
        self
    }

    /// Says where to report.
    #[must_use]
    pub fn events(mut self, events: Events) -> Self {
        Arc::make_mut(&mut self.config).events = events;
        self
    }

    /// Keeps an allowance for each key, so that one dead host cannot use up the others' retries.
    /// Keys beyond `capacity` share one.
    ///
    /// With a `capacity` of 0, all requests share one.
    #[must_use]
    pub fn keyed(
        self,
        capacity: usize,
        key: impl Fn(&Req) -> String + Send + Sync + 'static,
    ) -> Self {
        self.keyed_by(capacity, Arc::new(key))
    }

    /// It goes on sharing its allowance.
    pub(crate) fn effect(mut self, effect: impl Into<EffectOf<Req>>) -> Self {
        Arc::make_mut(&mut self.config).effect = effect.into();
        self
    }

    pub(crate) fn keyed_by(mut self, capacity: usize, key: KeyFn<Req>) -> Self {
        Arc::make_mut(&mut self.config).keyed = Some((key, Arc::new(Keyed::new(capacity))));
        self
    }

    /// Does not try a backend that timed out again while a fallback has another to try. A
    /// [`Stack`](crate::Stack) sets this.
    #[must_use]
    pub fn leave_timeouts_to_backup(mut self) -> Self {
        Arc::make_mut(&mut self.config).leaves_timeouts = true;
        self
    }

    /// Gives each call a span, and reports it as answered or unanswered, unless a fallback around it
    /// does. A [`Stack`](crate::Stack) sets this.
    #[must_use]
    pub fn report_calls(mut self) -> Self {
        Arc::make_mut(&mut self.config).reports_calls = true;
        self
    }
}

impl<Req> Config<Req> {
    #[inline]
    pub(super) fn keyed_allowance(&self, request: &Req) -> Option<Arc<Allowance>> {
        let (key, allowances) = self.keyed.as_ref()?;
        let worth = |it: &Allowance| if it.is_full() { Worth::Nothing } else { Worth::Little };
        allowances.get(&key(request), worth, Arc::default)
    }
}
