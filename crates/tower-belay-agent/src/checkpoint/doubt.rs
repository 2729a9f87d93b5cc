//! Decides whether work that has ended with no answer may have had an effect.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tower_belay::{Attempts, Delivery, Effect, Events, Failure, Outcome, Stop};

use super::Ending;
use crate::Status;
use crate::status::causes;

/// Work that ends with no answer would be done again, so it is in doubt if it has had an effect on the way.
/// It comes boxed, because each `async fn` around a future holds further copies of it.
pub(crate) async fn in_doubt_after_effects<T>(
    work: Pin<Box<impl Future<Output = Ending<T>>>>,
) -> Ending<T> {
    watch_effects(work, &false.into()).await
}

pub(super) async fn watch_effects<T>(
    work: Pin<Box<impl Future<Output = Ending<T>>>>,
    has_effect: &AtomicBool,
) -> Ending<T> {
    let mut attempts = Attempts::new(Effect::Repeatable, &Events::new());
    let mut ending = attempts.run(work).await;
    if let Some(flaw) = attempts.flaw().filter(|_| Status::of(&ending).is_answered()) {
        ending = ending.map(|it| Outcome::new(it.value, it.provenance.with_flaw(flaw)));
    }
    has_effect.store(!attempts.is_safe_to_repeat(), Relaxed);
    let is_told = ending.as_ref().is_err_and(Failure::is_in_doubt)
        || (ending.is_err() && !attempts.may_repeat());
    let hides_effect = !is_told && !Status::of(&ending).is_answered() && has_effect.load(Relaxed);
    match causes(&ending).pop().filter(|_| hides_effect) {
        Some(failure) => Err(in_doubt(failure)),
        None => ending,
    }
}

pub(super) fn in_doubt(failure: &Failure) -> Failure {
    failure.clone().with_delivery(Delivery::PossiblyExecuted).with_stop(Stop::OutcomeUnknown)
}

/// A default must not hide that a *once* step may have run, either.
pub(crate) fn in_doubt_if_once<T>(effect: &Effect, ending: Ending<T>) -> Ending<T> {
    let unanswered = *effect == Effect::Once && !Status::of(&ending).is_answered();
    // Work that was given a read's default may have gone on to its effect.
    let went_on = ending.as_ref().is_ok_and(|it| !it.provenance.replaces_effect());
    let may_have_run = |failure: &&Failure| {
        unanswered && (went_on || failure.delivery() == Delivery::PossiblyExecuted)
    };
    // A failure covers those before it, unless the work has said how far it really got.
    let covering = ending.as_ref().map_or_else(|it| vec![it], |_| causes(&ending));
    match covering.into_iter().rfind(may_have_run) {
        Some(failure) => Err(in_doubt(failure)),
        None => ending,
    }
}
