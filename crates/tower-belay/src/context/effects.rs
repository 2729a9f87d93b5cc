//! Tells the layers that could repeat a call about `Once` requests made anywhere inside it.
//!
//! The call's error cannot be trusted with that: it may be a string, or come from a later step.

use std::future::poll_fn;
use std::pin::pin;

use super::{Counter, ambient};
use crate::{Delivery, Effect, Failure, Stop};

/// What a retry or a fallback knows of the effects in one call.
pub(crate) struct Effects {
    /// The `Once` requests inside that are in flight, in doubt or done.
    inside: Counter,
    /// The layer above has this call in its count.
    is_reported: bool,
}

impl Effects {
    pub(crate) const fn new() -> Self {
        Self { inside: Counter::ZERO, is_reported: false }
    }

    #[inline]
    pub(crate) fn watch<R>(&mut self, poll: impl FnOnce() -> R) -> R {
        ambient::lend(|it| &it.effects, &mut self.inside, poll)
    }

    /// Tells the layer above. `own` says that this layer's own request may have had its effect.
    #[inline]
    pub(crate) fn report(&mut self, own: bool) {
        let any = own || self.inside.get() > 0;
        if std::mem::replace(&mut self.is_reported, any) != any {
            Self::add(if any { 1 } else { -1 });
        }
    }

    #[cold]
    fn add(amount: i32) {
        ambient::with(|it| &it.effects, |outer| outer.add(amount));
    }

    /// For use within [`watch`](Self::watch).
    pub(crate) fn any_inside() -> bool {
        ambient::with(|it| &it.effects, |inside| inside.get() > 0)
    }

    /// Makes `failure` final if trying again would repeat an effect. For use within `watch`.
    #[cold]
    pub(crate) fn account_for(failure: Failure, effect: &Effect) -> Failure {
        match effect {
            _ if !Self::any_inside() => failure,
            Effect::Keyed(_) => failure.with_delivery(Delivery::PossiblyExecuted),
            _ => failure.with_delivery(Delivery::PossiblyExecuted).with_stop(Stop::OutcomeUnknown),
        }
    }
}

/// For work whose result you store, so that the layers outside may repeat the call around it.
///
/// A retry or a fallback never repeats a call inside which an [`Effect::Once`] request may have
/// taken effect. This hides such requests from them. If `work` fails after one, its failure is
/// [in doubt](Failure::is_in_doubt). A checkpoint does this for each step.
pub async fn deduplicated<T>(work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let (mut work, mut effects) = (pin!(work), Effects::new());
    let in_doubt = |failure| Effects::account_for(failure, &Effect::Once);
    poll_fn(|cx| effects.watch(|| work.as_mut().poll(cx).map_err(in_doubt))).await
}
