use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower::{BoxError, Service};

use super::Config;
use crate::call::event::What;
use crate::call::{Attempts, Effect, Failed, Overdue, Readiness, Spent, Terms, Turn};
use crate::failure::{Category, Failure, Stop};

pin_project! {
    /// The future of [`Repair`](super::Repair).
    pub struct ResponseFuture<S, Req, F> {
        #[pin]
        state: State<S, Req, F>,
    }
}

opaque_debug!(ResponseFuture<S, Req, F>);

pin_project! {
    #[project = StateProjection]
    enum State<S, Req, F> {
        Passing { #[pin] future: F },
        Repairing { #[pin] turn: Turn<S, Req, F>, rounds: Rounds<Req> },
    }
}

struct Rounds<Req> {
    config: Arc<Config<Req>>,
    original: Req,
    attempts: Attempts,
    /// The rounds after the first, or `None` before the first poll.
    used: Option<u32>,
}

impl<Req> Rounds<Req> {
    /// Every round is the same call to the layers below, with the retries that are left.
    fn terms(&self) -> Terms {
        let outer = Terms::current();
        let counted = outer.spent.counted.saturating_add(self.attempts.tally().retries);
        Terms { spent: Spent { counted, ..outer.spent }, ..outer }
    }

    /// The next request, or the failure that ends the call.
    fn next(&mut self, mut failed: Failed) -> Result<Req, Failure> {
        use Stop::{NotReplayable, OutcomeUnknown, RepairsUsed};
        let (failure, used) = (&failed.failure, self.used.unwrap_or(0));
        let barred = matches!(failure.stop(), Some(RepairsUsed | OutcomeUnknown | NotReplayable));
        // A backend that gives way to another may be asked again, and must not get its rounds anew.
        failed.remark.spent.repairs = failed.remark.spent.repairs.max(used);
        // A rewritten request is a new one, even to a backend that knows its key.
        if barred || failure.category() != Category::Format || self.attempts.is_exposed() {
            return Err(self.attempts.give_up(failed));
        }
        if used >= self.config.rounds {
            failed.failure = failed.failure.with_stop(RepairsUsed);
            return Err(self.attempts.give_up(failed));
        }
        let Some(request) = (self.config.rewrite)(&self.original, failure) else {
            return Err(self.attempts.give_up(failed));
        };
        self.used = Some(used + 1);
        self.config.events.emit(What::Repairing, |event| {
            (event.failure, event.attempt) = (Some(failure), self.used);
        });
        self.attempts.move_on(failed.failure);
        Ok(request)
    }
}

impl<S: Service<Req>, Req: Clone> ResponseFuture<S, Req, S::Future> {
    pub(super) fn passing(future: S::Future) -> Self {
        Self { state: State::Passing { future } }
    }

    pub(super) fn repairing(service: S, original: Req, config: Arc<Config<Req>>) -> Self {
        let turn = Turn::new(service, original.clone(), Readiness::Ready);
        let effect = config.effect.as_ref().map_or(Effect::Repeatable, |it| it.get(&original));
        let attempts = Attempts::new(effect, &config.events);
        Self {
            state: State::Repairing {
                turn,
                rounds: Rounds { config, original, attempts, used: None },
            },
        }
    }
}

impl<S, Req, F> Future for ResponseFuture<S, Req, F>
where
    S: Service<Req, Future = F, Error: Into<BoxError>>,
    F: Future<Output = Result<S::Response, S::Error>>,
{
    type Output = Result<S::Response, Failure>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let (mut turn, rounds) = match self.project().state.project() {
            StateProjection::Passing { future } => {
                return future.poll(cx).map_err(Failure::from_error);
            }
            StateProjection::Repairing { turn, rounds } => (turn, rounds),
        };
        if rounds.used.is_none() {
            rounds.used = Some(Terms::current().spent.repairs);
            if rounds.config.effect.is_none() {
                rounds.attempts.inherit_effect::<Req>();
            }
            turn.as_mut().plan(0, rounds.terms(), None);
        }
        loop {
            let poll = turn.as_mut().poll(&mut rounds.attempts, cx);
            rounds.attempts.take_overdue().into_iter().for_each(Overdue::pass_up);
            match ready!(poll) {
                Ok(response) => return Poll::Ready(Ok(response)),
                Err(failed) => turn.as_mut().renew(rounds.next(failed)?),
            }
            turn.as_mut().plan(0, rounds.terms(), None);
        }
    }
}
