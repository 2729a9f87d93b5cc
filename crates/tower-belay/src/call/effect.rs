use std::sync::Arc;

/// What it means to send a request twice.
///
/// | The failed request was | `Repeatable` | `Keyed` | `Once` |
/// |---|---|---|---|
/// | not sent, or rejected | retry, fall back | retry, fall back | retry, fall back |
/// | possibly executed | retry, fall back | retry on the same backend | stop: outcome unknown |
///
/// "Not sent" and "rejected" need first-hand evidence: a [`Failure`](crate::Failure) that the backend
/// or one of these layers made, or a [`Classifier`](crate::Classifier)'s rule. An error that is only
/// recognised, such as an I/O or reqwest error, counts as possibly executed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Effect {
    /// Repeating does no harm: a search, a read, a model call.
    Repeatable,
    /// The backend acts once for each key. It reads the key from
    /// [`Attempt::idempotency_key`](crate::Attempt::idempotency_key), or from the request.
    ///
    /// Each request needs its own key, so give layers a function that returns this.
    Keyed(Arc<str>),
    /// Repeating would do it twice: a payment, an email.
    ///
    /// The backend's failure is read as saying whether the effect happened. If the backend does more
    /// after its effect, send the effect through a stack of its own: once a `Once` request may have
    /// run, no layer outside it repeats the call. Or mark later failures as
    /// [`PossiblyExecuted`](crate::Delivery::PossiblyExecuted).
    Once,
}

impl Effect {
    /// [`Effect::Keyed`], from any string.
    pub fn keyed(key: impl Into<Arc<str>>) -> Self {
        Self::Keyed(key.into())
    }

    #[inline]
    pub(crate) fn has_effect(&self) -> bool {
        !matches!(self, Self::Repeatable)
    }

    #[inline]
    pub(crate) fn key(&self) -> Option<Arc<str>> {
        match self {
            Self::Keyed(key) => Some(key.clone()),
            Self::Repeatable | Self::Once => None,
        }
    }
}

/// The [`Effect`] of each request. Made from one effect for all, or from a function.
///
/// ```
/// use tower_belay::{Effect, RetryLayer};
///
/// #[derive(Clone)]
/// struct Order { id: String }
///
/// let retry = RetryLayer::new(|order: &Order| Effect::keyed(&*order.id));
/// ```
pub struct EffectOf<Req> {
    fixed: Effect,
    per_request: Option<Arc<dyn Fn(&Req) -> Effect + Send + Sync>>,
}

unbounded_impls!(EffectOf<Req> { fixed, per_request });

impl<Req> EffectOf<Req> {
    /// The effect of `request`.
    #[inline]
    pub fn get(&self, request: &Req) -> Effect {
        self.per_request.as_ref().map_or_else(|| self.fixed.clone(), |effect| effect(request))
    }
}

impl<Req> From<Effect> for EffectOf<Req> {
    fn from(fixed: Effect) -> Self {
        Self { fixed, per_request: None }
    }
}

impl<Req, F: Fn(&Req) -> Effect + Send + Sync + 'static> From<F> for EffectOf<Req> {
    fn from(effect: F) -> Self {
        Self { fixed: Effect::Once, per_request: Some(Arc::new(effect)) }
    }
}
