use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower::{BoxError, Service};

use super::Config;
use crate::context::{AttemptContext, Counter};
use crate::event::What;
use crate::failure::History;
use crate::sending::Sending;
use crate::{Category, Failure, Stop};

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
        Repairing { #[pin] sending: Sending<Req, F>, service: S, rounds: Rounds<Req> },
    }
}

struct Rounds<Req> {
    config: Arc<Config<Req>>,
    original: Req,
    history: History,
    used: u32,
    /// The retries of the rounds that are over, and of all of them.
    retries_spent: u32,
    retries: Counter,
    waited_millis: u32,
}

impl<Req> Rounds<Req> {
    /// The next request, or the failure that ends the call.
    fn next(&mut self, failure: Failure) -> Result<Req, Failure> {
        use Stop::{NotReplayable, OutcomeUnknown, RepairsUsed};
        let barred = matches!(failure.stop(), Some(RepairsUsed | OutcomeUnknown | NotReplayable));
        if barred || failure.category() != Category::Format {
            return Err(self.history.end_with(failure));
        }
        if self.used >= self.config.rounds {
            return Err(self.history.end_with(failure).with_stop(RepairsUsed));
        }
        let Some(request) = (self.config.rewrite)(&self.original, &failure) else {
            return Err(self.history.end_with(failure));
        };
        self.used += 1;
        self.waited_millis = failure.facts().waited_millis;
        self.retries_spent = self.retries.get().unsigned_abs();
        self.config.events.emit(What::Repairing, |event| {
            event.failure = Some(&failure);
            event.attempt = Some(self.used);
        });
        self.history.push(failure);
        Ok(request)
    }
}

impl<S: Service<Req>, Req: Clone> ResponseFuture<S, Req, S::Future> {
    pub(super) fn passing(future: S::Future) -> Self {
        Self { state: State::Passing { future } }
    }

    pub(super) fn repairing(service: S, original: Req, config: Arc<Config<Req>>) -> Self {
        let sending = Sending::to_ready(original.clone());
        let history = History::default();
        let rounds = Rounds {
            config,
            original,
            history,
            used: 0,
            retries_spent: 0,
            retries: Counter::ZERO,
            waited_millis: 0,
        };
        Self { state: State::Repairing { sending, service, rounds } }
    }
}

impl<S, Req, F> Future for ResponseFuture<S, Req, F>
where
    S: Service<Req, Future = F, Error: Into<BoxError>>,
    F: Future<Output = Result<S::Response, S::Error>>,
{
    type Output = Result<S::Response, Failure>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project().state.project() {
            StateProjection::Passing { future } => future.poll(cx).map_err(Failure::from_error),
            StateProjection::Repairing { mut sending, service, rounds } => loop {
                let mut round =
                    AttemptContext { driven: true, in_repair: true, ..AttemptContext::current() };
                round.retries_spent = round.retries_spent.saturating_add(rounds.retries_spent);
                round.waited_millis = round.waited_millis.max(rounds.waited_millis);
                round.follows_failure |= rounds.used > 0;
                let poll = || round.enter(|| sending.as_mut().poll(service, cx));
                match ready!(rounds.retries.count_retries(poll)) {
                    Ok(response) => return Poll::Ready(Ok(response)),
                    Err(failure) => sending.set(Sending::when_ready(rounds.next(failure)?)),
                }
            },
        }
    }
}
