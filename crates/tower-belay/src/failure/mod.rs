//! What went wrong, as plain data. It is safe to clone, cache and return later.

mod display;
mod hidden;
mod history;
mod kind;
mod limit;
mod price;
mod recognise;
#[cfg(feature = "serde")]
mod stored;
mod urls;
mod usage;

use std::borrow::Cow;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use tower::BoxError;

pub(crate) use self::history::History;
pub use self::kind::{Category, Delivery, Kind, Kinds, Stop};
pub use self::limit::Limit;
pub use self::price::Price;
pub(crate) use self::recognise::causes;
pub use self::usage::{Speed, Usage};

/// The error of every layer: what went wrong, how far the request got, and why trying stopped.
///
/// `{}` prints one line for an operator. `{:#}` adds the underlying causes and earlier failures.
/// It is one pointer wide and cheap to clone, and `Failure::from` recovers it from a [`BoxError`].
///
/// ```
/// use std::time::Duration;
/// use tower_belay::{Delivery, Failure, Kind};
///
/// let failure = Failure::new(Kind::RateLimited)
///     .with_message("20 searches a minute")
///     .with_retry_after(Duration::from_secs(3));
///
/// assert_eq!(failure.delivery(), Delivery::Rejected);
/// assert_eq!(failure.to_string(), "rate limited: 20 searches a minute; try again in 3s");
/// ```
#[derive(Clone)]
pub struct Failure(Arc<Facts>);

#[derive(Clone)]
pub(crate) struct Facts {
    kind: Kind,
    delivery: Delivery,
    /// How far the request probably got. That is enough for a bill, and not for repeating an effect.
    pub(crate) likely_delivery: Delivery,
    /// What the errors that wrapped it said, outermost first.
    context: Vec<String>,
    message: Option<Cow<'static, str>>,
    source: Option<Arc<dyn Error + Send + Sync>>,
    retry_after: Option<Duration>,
    usage: Option<Usage>,
    earlier: Vec<Failure>,
    pub(crate) backend: Option<Arc<str>>,
    pub(crate) attempts: u32,
    pub(crate) stop: Option<Stop>,
    pub(crate) limit: Option<Limit>,
    pub(crate) opened_by: Option<Kind>,
    pub(crate) only_this_request: bool,
    pub(crate) after_output: bool,
    follows_effect: bool,
    pub(crate) doubt_reported: bool,
    /// Only the reservations of calls in flight are in the way.
    pub(crate) is_held_by_others: bool,
    /// What to change in the stack, where a layer has seen that it is in the wrong order.
    pub(crate) misordered: Option<&'static str>,
    /// The program is at fault and no backend is, so a stand-in would only hide the mistake.
    pub(crate) misconfigured: bool,
    /// The kind came from the built-in rules, so a classifier may still overrule it.
    pub(crate) guessed: bool,
    /// A retry has judged it by that kind.
    pub(crate) passed_retry: bool,
    /// Whether a breaker has held it against its backend, if one has seen it.
    pub(crate) blamed: Option<bool>,
    pub(crate) is_outage: bool,
}

impl Failure {
    /// A failure of the given kind, with the safest [`Delivery`] that the kind allows.
    pub fn new(kind: Kind) -> Self {
        Self(Arc::new(Facts {
            kind,
            delivery: kind.assumed_delivery(),
            likely_delivery: kind.assumed_delivery(),
            context: Vec::new(),
            message: None,
            source: None,
            retry_after: None,
            usage: None,
            earlier: Vec::new(),
            backend: None,
            attempts: u32::from(kind.category() != Category::Local),
            stop: None,
            limit: (kind == Kind::DeadlineExceeded).then_some(Limit::Time),
            opened_by: None,
            only_this_request: false,
            after_output: false,
            is_held_by_others: false,
            follows_effect: false,
            doubt_reported: false,
            misordered: None,
            misconfigured: false,
            passed_retry: false,
            guessed: false,
            blamed: None,
            is_outage: false,
        }))
    }

    /// Adds detail, with each URL cut to its host. For unusable output, this is the complaint that a
    /// repair receives.
    #[must_use]
    pub fn with_message(self, message: impl Into<Cow<'static, str>>) -> Self {
        let mut message = message.into();
        if message.contains(['/', '%', '=']) {
            message = urls::without_url_secrets(&message).into();
        }
        self.edit(|facts| facts.message = Some(message))
    }

    /// Attaches the underlying error.
    #[must_use]
    pub fn with_source(self, source: impl Into<BoxError>) -> Self {
        self.edit(|facts| facts.source = Some(source.into().into()))
    }

    /// Says how far the request got.
    #[must_use]
    pub fn with_delivery(self, delivery: Delivery) -> Self {
        self.edit(|facts| (facts.delivery, facts.likely_delivery) = (delivery, delivery))
    }

    /// Records the least that the backend wants us to wait.
    #[must_use]
    pub fn with_retry_after(self, wait: Duration) -> Self {
        self.edit(|facts| facts.retry_after = Some(wait))
    }

    /// Records the tokens that the failed attempt used.
    #[must_use]
    pub fn with_usage(self, usage: Usage) -> Self {
        self.edit(|facts| facts.usage = Some(usage))
    }

    /// Forbids retries, and says why.
    #[must_use]
    pub fn with_stop(self, stop: Stop) -> Self {
        self.edit(|facts| facts.stop = Some(stop))
    }

    /// Says that other requests would not meet this, so that it never opens a breaker at once, and
    /// an [adaptive](crate::breaker::BreakerPolicyBuilder::adaptive) breaker does not count it.
    #[must_use]
    pub fn only_this_request(self) -> Self {
        self.edit(|facts| facts.only_this_request = true)
    }

    /// Says that the backend had begun its answer, so that the attempt is charged even though it
    /// ended in an error reply.
    #[must_use]
    pub fn after_output(self) -> Self {
        self.with_delivery(Delivery::PossiblyExecuted).edit(|facts| facts.after_output = true)
    }

    /// Says that a [`BudgetStore`](crate::budget::BudgetStore) refuses only because of what calls in flight have
    /// reserved. An attempt waits out no other refusal by a budget.
    #[must_use]
    pub fn until_others_settle(self) -> Self {
        self.with_retry_after(Duration::from_secs(1)).edit(|facts| facts.is_held_by_others = true)
    }

    /// What went wrong.
    pub fn kind(&self) -> Kind {
        self.0.kind
    }

    /// The family of [`kind`](Self::kind).
    pub fn category(&self) -> Category {
        self.0.kind.category()
    }

    /// The furthest that any attempt may have got. An error that was only recognised, and not
    /// classified, is always possibly executed.
    pub fn delivery(&self) -> Delivery {
        self.0.delivery
    }

    /// The detail given by the backend or the classifier.
    pub fn message(&self) -> Option<&str> {
        self.0.message.as_deref()
    }

    /// The least that the backend, or its breaker, wants us to wait.
    pub fn retry_after(&self) -> Option<Duration> {
        self.0.retry_after
    }

    /// The backend that failed, where a layer knew its name.
    pub fn backend(&self) -> Option<&str> {
        self.0.backend.as_deref()
    }

    /// How many requests were tried in all, over every backend and nested stack.
    pub fn attempts(&self) -> u32 {
        self.0.attempts
    }

    /// Why there was no further attempt. `None` if the kind is not one to retry, or nothing tried.
    pub fn stop(&self) -> Option<Stop> {
        self.0.stop
    }

    /// Whether a request that is not safe to repeat may have taken effect.
    pub fn is_in_doubt(&self) -> bool {
        self.0.stop == Some(Stop::OutcomeUnknown)
    }

    /// Whether it is in doubt because of a side effect that a handler had inside the call. That holds
    /// whatever the call's own [`Effect`](crate::Effect) is, so nobody further out may repeat it.
    pub fn follows_effect(&self) -> bool {
        self.0.follows_effect
    }

    /// The tokens that the last attempt is known to have used.
    pub fn usage(&self) -> Option<Usage> {
        self.0.usage
    }

    /// The limit that was reached, if a budget or deadline ended the call.
    pub fn limit(&self) -> Option<Limit> {
        self.0.limit
    }

    /// For `CircuitOpen`, the kind of failure that opened the breaker, unless it was forced open.
    pub fn opened_by(&self) -> Option<Kind> {
        self.0.opened_by
    }

    /// Whether the backend's breaker takes it to be down. A caller that tries again then adds one
    /// request at most, and not another series of retries.
    pub fn is_outage(&self) -> bool {
        self.0.is_outage
    }

    /// What failed before this, oldest first. A long list keeps its first and its latest entries.
    pub fn earlier(&self) -> &[Failure] {
        &self.0.earlier
    }

    /// The first underlying error of type `E`.
    pub fn find_source<E: Error + 'static>(&self) -> Option<&E> {
        causes(self.source()?).find_map(|cause| cause.downcast_ref())
    }

    /// Refuses a call that the program has given a budget no way to count.
    pub(crate) fn unmeterable(why: &'static str) -> Self {
        Self::new(Kind::BudgetExhausted).with_message(why).edit(|facts| facts.misconfigured = true)
    }

    pub(crate) fn in_doubt(self) -> Self {
        self.edit(|it| {
            (it.delivery, it.stop) = (Delivery::PossiblyExecuted, Some(Stop::OutcomeUnknown))
        })
    }

    pub(crate) fn after_effect(self) -> Self {
        self.in_doubt().edit(|facts| facts.follows_effect = true)
    }

    /// For a refusal of our own, which used no attempt.
    pub(crate) fn unattempted(self) -> Self {
        self.edit(|facts| facts.attempts = 0)
    }

    /// Whether a layer has decided what to do about it, before any classifier gave it its kind.
    pub(crate) fn was_judged(&self) -> bool {
        self.0.passed_retry || self.0.blamed.is_some()
    }

    pub(crate) fn facts(&self) -> &Facts {
        &self.0
    }

    pub(crate) fn edit(mut self, change: impl FnOnce(&mut Facts)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }

    /// Names the backend, unless a layer nearer the fault has.
    pub(crate) fn at(self, backend: &Arc<str>) -> Self {
        self.edit(|facts| _ = facts.backend.get_or_insert_with(|| backend.clone()))
    }

    /// Takes a classifier's word over a guess, and keeps what is known of the call.
    pub(crate) fn reclassified(self, verdict: Failure) -> Self {
        let verdict = verdict.edit(|facts| {
            (facts.source, facts.backend) = (self.0.source.clone(), self.0.backend.clone());
            (facts.earlier, facts.attempts) = (self.0.earlier.clone(), self.0.attempts);
            (facts.stop, facts.doubt_reported) =
                (self.0.stop.or(facts.stop), self.0.doubt_reported);
            facts.delivery =
                facts.earlier.iter().map(Self::delivery).fold(facts.delivery, Ord::max);
        });
        if self.is_in_doubt() { verdict.in_doubt() } else { verdict }
    }
}

impl Error for Failure {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

impl From<Kind> for Failure {
    fn from(kind: Kind) -> Self {
        Self::new(kind)
    }
}
