use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tokio::time::Instant;
use tower::{BoxError, Service};

use super::allowance::Allowance;
use super::layer::Config;
use super::progress::{Progress, Situation};
use super::rivals::Rivals;
use crate::call::event::What;
use crate::call::{Attempts, Dropping, Failed, Readiness, Run, Terms, Turn, Watch};
use crate::failure::{Failure, Kind, Limit};

/// A rival that is refused at once may itself ask for another, and that must not go on for ever.
const RIVALS_IN_A_POLL: u32 = 4;

pin_project! {
    /// The future of [`Retry`](super::Retry).
    #[project = Projection]
    pub struct ResponseFuture<S, Req, F> {
        #[pin]
        turn: Turn<S, Req, F>,
        rivals: Option<Box<Rivals<Turn<S, Req, F>>>>,
        attempts: Attempts,
        request: Req,
        config: Arc<Config<Req>>,
        keyed_allowance: Option<Arc<Allowance>>,
        progress: Option<Box<Progress>>,
        // Present where this layer, and not a fallback, reports the call.
        watch: Option<Watch>,
        polled: bool,
        has_earned: bool,
    }
}

opaque_debug!(ResponseFuture<S, Req, F>);

impl<S: Service<Req>, Req: Clone> ResponseFuture<S, Req, S::Future> {
    #[inline]
    pub(super) fn new(
        service: S,
        request: Req,
        readiness: Readiness,
        config: Arc<Config<Req>>,
    ) -> Self {
        // Whatever can panic comes first, so that the large turn is built where it stays.
        let (first, keyed_allowance) = (request.clone(), config.keyed_allowance(&request));
        Self {
            attempts: Attempts::new(config.effect.get(&request), &config.events),
            turn: Turn::new(service, first, readiness),
            keyed_allowance,
            request,
            config,
            rivals: None,
            progress: None,
            watch: None,
            polled: false,
            has_earned: false,
        }
    }
}

/// The terms of a first attempt. What was known of a backup has been used here, and goes no further
/// than the layers that can refuse the attempt.
#[inline]
fn terms(outer: Terms, attempts: &Attempts) -> Terms {
    Terms {
        alternative: outer.alternative,
        is_rival: outer.is_rival,
        was_held: outer.was_held,
        was_rejected: outer.was_rejected,
        previous: outer.previous,
        waited_millis: outer.waited_millis,
        failing_millis: outer.failing_millis,
        may_race: !attempts.effect().has_effect(),
        can_wait: true,
        is_retried: true,
        ..outer.afresh()
    }
}

impl<S, Req, F> Projection<'_, S, Req, F>
where
    S: Service<Req, Future = F, Error: Into<BoxError>> + Clone,
    F: Future<Output = Result<S::Response, S::Error>>,
    Req: Clone,
{
    /// Polls the attempt, and its rivals if it has been overdue.
    #[inline]
    fn poll_attempt(&mut self, cx: &mut Context<'_>) -> Poll<Result<S::Response, Failed>> {
        for _ in 0..RIVALS_IN_A_POLL {
            let poll = match self.rivals {
                None => self.turn.as_mut().poll(self.attempts, cx),
                Some(_) => self.poll_race(cx),
            };
            if poll.is_ready() || !self.start_rival() {
                return poll;
            }
        }
        self.poll_race(cx)
    }

    #[cold]
    fn poll_race(&mut self, cx: &mut Context<'_>) -> Poll<Result<S::Response, Failed>> {
        let rivals = self.rivals.get_or_insert_default();
        let first =
            match rivals.first_is_running().then(|| self.turn.as_mut().poll(self.attempts, cx)) {
                Some(Poll::Ready(Ok(response))) => {
                    *self.rivals = None;
                    return Poll::Ready(Ok(response));
                }
                Some(Poll::Ready(Err(failed))) => Some(failed),
                Some(Poll::Pending) | None => None,
            };
        let result = ready!(rivals.poll(first, self.attempts, cx));
        if result.is_ok() {
            Dropping::OUTRUN.during(|| self.turn.as_mut().cancel());
            *self.rivals = None;
        }
        Poll::Ready(result)
    }

    /// Acts on a breaker's word that the attempt is overdue, and says whether that started a rival here.
    #[inline]
    fn start_rival(&mut self) -> bool {
        let Some(mut overdue) = self.attempts.take_overdue() else { return false };
        if !overdue.wants_rival {
            overdue.pass_up();
            return false;
        }
        let (outer, rivals) = (Terms::inherited(), self.rivals.get_or_insert_default());
        let is_news = !rivals.was_refused;
        let is_the_backups_turn =
            overdue.member.is_none() || std::mem::take(&mut rivals.was_refused);
        let has_room = rivals.has_room(self.config.policy.attempts);
        if !has_room || (outer.alternative.takes(Kind::Timeout) && is_the_backups_turn) {
            // A retry further out would only multiply the rivals.
            if !Terms::current().is_retried {
                overdue.may_twin = has_room;
                overdue.pass_up();
            }
            return false;
        }
        let mut turn = self.turn.twin(self.request.clone());
        turn.as_mut().plan(
            0,
            Terms {
                is_rival: true,
                overdue_member: overdue.member,
                was_held: false,
                ..terms(outer, self.attempts)
            },
            None,
        );
        rivals.add(turn);
        if is_news {
            self.config.events.emit(What::Hedged, |_| {});
        }
        true
    }

    /// A call earns its share of retries as it starts, so that slow answers do not hold it back, or
    /// if there is no room for it then, as its first attempt ends.
    #[inline]
    fn earn(&mut self) {
        let allowance = self.keyed_allowance.as_ref().unwrap_or(&self.config.allowance);
        let share = self.config.policy.share;
        *self.has_earned = *self.has_earned || share.is_none_or(|it| allowance.earn(it));
    }
}

impl<S, Req, F> Future for ResponseFuture<S, Req, F>
where
    S: Service<Req, Future = F, Error: Into<BoxError>> + Clone,
    F: Future<Output = Result<S::Response, S::Error>>,
    Req: Clone,
{
    type Output = Result<S::Response, Failure>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let mut is_too_late = false;
        if !std::mem::replace(this.polled, true) {
            let outer = Terms::inherited();
            // A call that comes back from a wait has earned its share before.
            *this.has_earned = outer.was_held;
            this.earn();
            if this.config.reports_calls && !outer.is_reported {
                *this.watch = Some(Watch::call(&this.config.events, || None));
            }
            this.turn.as_mut().plan(0, terms(outer, this.attempts), None);
            is_too_late = Run::current_deadline().is_some_and(|end| end <= Instant::now());
        }
        let _entered = this.watch.as_ref().and_then(Watch::entered);
        let result = loop {
            if is_too_late {
                let refusal = this.config.events.label(Limit::Time.reached());
                this.config
                    .events
                    .emit(What::BudgetRefused, |event| event.failure = Some(&refusal));
                break Err(refusal);
            }
            if let Some(progress) = this.progress.as_mut().filter(|it| it.is_waiting()) {
                ready!(progress.poll_wait(cx));
                this.turn.as_mut().renew(this.request.clone());
                let terms = progress.describe(terms(Terms::inherited(), this.attempts));
                this.turn.as_mut().plan(0, terms, None);
            }
            let result = ready!(this.poll_attempt(cx));
            if this.progress.is_none() {
                this.earn();
            }
            let failed = match result {
                Ok(response) => break Ok(response),
                Err(failed) => failed,
            };
            this.turn.as_mut().rest();
            let allowance = this.keyed_allowance.as_ref().unwrap_or(&this.config.allowance);
            let mut situation = Situation::now(this.config, allowance, this.attempts);
            let progress = this.progress.get_or_insert_with(|| Progress::new(&situation));
            if let Err(failure) = progress.next(failed, &mut situation) {
                break Err(failure);
            }
        };
        let events = &this.config.events;
        match (&*this.watch, &result) {
            (Some(watch), Ok(_)) => events.emit(What::Answered, |event| watch.end(event)),
            (Some(watch), Err(failure)) => events.unanswered(failure, watch),
            (None, _) => {}
        }
        Poll::Ready(result)
    }
}
