//! The one driver for sending a request again.
//!
//! Retry, repair, fallback and balance decide whether and where. This owns the numbering, the
//! history, the check on side effects, the race with a rival, and the rule that a loop yields.

mod frame;
mod guard;
mod race;
mod remark;
mod send;
mod turn;
mod unanswered;

pub(super) use self::frame::Frames;
pub(crate) use self::frame::note_cut;
use self::frame::{Record, SharedRecord};
pub use self::guard::deduplicated;
use self::guard::{Barred, Claim};
pub(crate) use self::race::{Ended, Overdue, Race};
pub(crate) use self::remark::{Remark, Setback, Spent, Tally};
pub(crate) use self::turn::{AnyTurn, BoxTurn, Turn, backend_id};
pub(crate) use self::unanswered::note_unanswered;
use super::context::{Alternative, Dropping, Exposure, Terms, ambient};
use super::sending::has_it_first_hand;
use crate::call::{Effect, Events};
use crate::failure::{Delivery, Failure, History, Kind};
use crate::util::to_millis;

/// The attempts at one call, for a layer of your own that sends a request more than once.
///
/// This crate's layers repeat calls through it too. It never repeats a side effect, whether that is
/// the request's own or one that a handler has had on the way.
///
/// ```
/// use tower::service_fn;
/// use tower_belay::{Attempts, Effect, Events, Failure, Kind};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() {
/// let bank = service_fn(async |_cents: u32| Err::<(), _>(Failure::new(Kind::Timeout)));
///
/// let mut attempts = Attempts::new(Effect::Once, &Events::new());
/// let mut result = attempts.send(bank, 500).await;
/// if result.is_err() && attempts.may_repeat() {
///     result = attempts.send(bank, 500).await;
/// }
/// let failure = result.unwrap_err();
/// assert!(failure.is_in_doubt() && failure.attempts() == 1);
/// # }
/// ```
pub struct Attempts {
    effect: Effect,
    events: Events,
    record: SharedRecord,
    started: u32,
    running: u32,
    /// The backend on which the request may have had its effect, or may be having it.
    exposed_at: Option<u32>,
    /// The request may have run, in an attempt that is over.
    has_run: bool,
    is_first_hand: bool,
    /// The effect is that of the attempt around this call, which also guards it.
    is_inherited: bool,
    past: Option<Box<Past>>,
}

opaque_debug!(Attempts);

/// Made at the first failure, so that a call that succeeds carries only an empty pointer.
#[derive(Default)]
struct Past {
    history: History,
    /// What [`Attempts::send`] last failed with.
    latest: Option<Failure>,
    /// The request may have had its effect, and neither the caller nor a listener has been told.
    owes_report: bool,
}

/// An attempt's failure, and what the layers inside said about it.
pub(crate) struct Failed {
    pub(crate) failure: Failure,
    pub(crate) remark: Remark,
}

impl From<Failure> for Failed {
    fn from(failure: Failure) -> Self {
        Self { failure, remark: Remark::default() }
    }
}

impl Attempts {
    /// Make one for each call, in your `Service::call`. A request that is left in doubt is reported
    /// to `events`.
    #[inline]
    pub fn new(effect: Effect, events: &Events) -> Self {
        Self {
            effect,
            events: events.clone(),
            record: SharedRecord::default(),
            started: 0,
            running: 0,
            exposed_at: None,
            has_run: false,
            is_first_hand: has_it_first_hand(),
            is_inherited: false,
            past: None,
        }
    }

    /// For a layer that has not been told what repeating means. If the attempt around it is at the
    /// same request, and not at a handler that makes its own, that attempt's effect holds here too.
    pub(crate) fn inherit_effect<Req>(&mut self) {
        let inherited = ambient::frames(|frames| {
            let (frame, request_type) = frames.last().and_then(|it| Some((it, it.effect_of?)))?;
            let is_same_request =
                self.is_first_hand || request_type == std::any::type_name::<Req>();
            is_same_request.then(|| frame.key.clone().map_or(Effect::Once, Effect::Keyed))
        });
        self.is_inherited = inherited.is_some();
        self.effect = inherited.unwrap_or(Effect::Repeatable);
    }

    #[inline]
    pub(crate) fn effect(&self) -> &Effect {
        &self.effect
    }

    /// Whether the request, or one made inside it, may have had an effect or be having one.
    #[inline]
    pub(crate) fn is_exposed(&self) -> bool {
        self.exposed_at.is_some() || self.record.read(Record::actor).is_some()
    }

    /// The rule on side effects.
    pub(crate) fn may_send_to(&self, backend: u32) -> bool {
        let has_once = self.effect == Effect::Once || self.record.read(|record| record.once > 0);
        let is_same_backend = self.exposed_at == Some(backend);
        !self.is_exposed() || (is_same_backend && !has_once)
    }

    /// What is wrong with the latest attempt, if a budget has cut any answer in it short. Give this to
    /// [`Provenance::with_flaw`](crate::Provenance::with_flaw).
    #[inline]
    pub fn flaw(&self) -> Option<Failure> {
        self.record.read(|record| record.rare.as_ref()?.cut.clone())
    }

    pub(crate) fn tally(&self) -> Tally {
        self.record.read(|record| record.rare.as_ref().map(|it| it.tally).unwrap_or_default())
    }

    pub(crate) fn history(&mut self) -> &mut History {
        &mut self.past.get_or_insert_default().history
    }

    /// Takes note of a failure that does not end the call.
    pub(crate) fn move_on(&mut self, failure: Failure) {
        self.history().push(failure);
    }

    /// The failures that an answer has passed over.
    #[inline]
    pub(crate) fn take_history(&mut self) -> Vec<Failure> {
        self.past.take().map_or_else(Vec::new, |past| past.history.into_failures())
    }

    /// Ends the call with `last` and all that came before it, in doubt if anything may have run.
    pub(crate) fn give_up(&mut self, last: Failed) -> Failure {
        let failure = self.mark_doubt(last.failure);
        self.hand_back(Failed { failure, ..last })
    }

    fn mark_doubt(&self, failure: Failure) -> Failure {
        match self.record.read(Record::actor) {
            Some(_) => failure.after_effect(),
            None if self.has_run && !self.is_inherited => failure.in_doubt(),
            None => failure,
        }
    }

    /// The same, where the layer above has the same key, and may still send the request again.
    pub(crate) fn hand_back(&mut self, Failed { failure, remark }: Failed) -> Failure {
        let failure = self.past.take().unwrap_or_default().history.end_with(failure);
        remark.leave(&failure);
        self.pass_on([&failure]);
        self.events.report_doubt(failure)
    }

    /// Checks an attempt against the rule on side effects, completes its terms, and numbers it.
    #[inline]
    fn begin(&mut self, backend: u32, terms: &mut Terms) -> Result<u32, Barred> {
        if self.started > 0 || self.effect.has_effect() {
            self.check(backend, terms)?;
        }
        (self.started, self.running) = (self.started.saturating_add(1), self.running + 1);
        Ok(self.started)
    }

    fn check(&mut self, backend: u32, terms: &mut Terms) -> Result<(), Barred> {
        if self.started > 0 && !self.may_send_to(backend) {
            return Err(Barred::ByAnother);
        }
        let mut must_stay = self.started > 0 && self.is_exposed();
        if self.effect.has_effect() {
            self.has_run |= !self.is_inherited && self.claim(backend).take()?;
            (self.exposed_at, must_stay) = (Some(backend), must_stay || self.has_run);
        }
        if must_stay {
            let next = self.started + 1;
            self.record.edit(|record| record.hand_keys_to(next));
            terms.alternative = Alternative::NONE;
        }
        if self.started > 0 {
            self.record.forget_cut();
            terms.follows_failure = true;
            terms.waited_millis =
                terms.waited_millis.saturating_add(to_millis(self.tally().waited));
        }
        Ok(())
    }

    #[inline]
    fn end<Res>(
        &mut self,
        attempt: u32,
        backend: u32,
        result: Result<Res, Failure>,
    ) -> Result<Res, Failed> {
        self.running -= 1;
        match result {
            Err(failure) => Err(self.failed(attempt, backend, failure)),
            // An answer must not cancel a rival in the middle of its effects.
            Ok(_) if self.running > 0 && self.acts_elsewhere(attempt) => {
                Err(self.failed(attempt, backend, Barred::ByAnother.failure()))
            }
            Ok(response) => {
                if self.effect.has_effect() {
                    self.has_run = true;
                    self.confirm(backend);
                }
                self.past.iter_mut().for_each(|past| past.owes_report = false);
                self.record.pass_on_unanswered(Some(attempt));
                Ok(response)
            }
        }
    }

    fn claim(&self, backend: u32) -> Claim<'_> {
        Claim { effect: &self.effect, name: self.events.backend_name(), backend }
    }

    fn confirm(&self, backend: u32) {
        if !self.is_inherited {
            self.claim(backend).confirm();
        }
    }

    fn acts_elsewhere(&self, attempt: u32) -> bool {
        self.record.read(Record::actor).is_some_and(|actor| actor != attempt)
    }

    #[cold]
    fn failed(&mut self, attempt: u32, backend: u32, mut failure: Failure) -> Failed {
        let take =
            |record: &mut Record| Some(record.rare.as_mut()?.remarks.take(attempt, &failure));
        let mut remark = self.record.edit(take).unwrap_or_default();
        self.record.forget_cut();
        let has_acted = self.record.read(Record::actor) == Some(attempt);
        if self.effect.has_effect() {
            self.has_run |= has_acted || failure.delivery() == Delivery::PossiblyExecuted;
            if self.has_run {
                self.confirm(backend);
            } else if !self.is_inherited {
                self.claim(backend).release();
            }
            self.exposed_at = self.has_run.then_some(backend);
            self.past.get_or_insert_default().owes_report = self.has_run && !self.is_inherited;
        }
        if has_acted {
            (self.exposed_at, self.past.get_or_insert_default().owes_report) =
                (Some(backend), true);
        } else if self.running > 0 && self.acts_elsewhere(attempt) {
            remark.gave_way = true;
        }
        if has_acted || (self.has_run && failure.delivery() != Delivery::PossiblyExecuted) {
            failure = failure.with_delivery(Delivery::PossiblyExecuted);
        }
        Failed { failure, remark }
    }

    /// For a call that is dropped between its attempts. One in flight speaks for itself.
    #[cold]
    fn abandoned(&mut self, past: Past) {
        let exposure = match past.latest {
            Some(latest) if self.is_exposed() => {
                if self.may_send_to(0) {
                    self.events.report_doubt(latest.in_doubt());
                }
                return;
            }
            _ if past.owes_report => report_cancelled(&self.events),
            _ if self.is_first_hand && self.effect.has_effect() && !self.is_exposed() => {
                Exposure::Unsent
            }
            _ => return,
        };
        Dropping::note(|it| it.exposure = it.exposure.max(exposure));
    }
}

impl Drop for Attempts {
    #[inline]
    fn drop(&mut self) {
        if let Some(past) = self.past.take() {
            self.abandoned(*past);
        }
        if self.running > 0
            && self.record.read(|record| record.once > 0)
            && !self.effect.has_effect()
        {
            Dropping::note(|it| it.had_effect = true);
        }
    }
}

fn report_cancelled(events: &Events) -> Exposure {
    let failure = Failure::new(Kind::Unknown).with_message("it was cancelled in flight");
    events.report_doubt(events.label(failure.in_doubt()));
    if events.has_listeners() { Exposure::Reported } else { Exposure::Unreported }
}
