use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tokio::time::Instant;
use tower::{BoxError, Service};

use super::allowance::Allowance;
use super::layer::Config;
use super::progress::{Progress, Situation};
use crate::call::event::What;
use crate::call::{Attempts, Readiness, Run, Terms, Turn, Watch};
use crate::failure::{Failure, Limit};

pin_project! {
    /// The future of [`Retry`](super::Retry).
    pub struct ResponseFuture<S, Req, F> {
        #[pin]
        turn: Turn<S, Req, F>,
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
fn terms(outer: Terms) -> Terms {
    let Terms { alternative, is_rival, .. } = outer;
    Terms { alternative, is_rival, is_retried: true, ..outer.afresh() }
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
        let config = &**this.config;
        let allowance = this.keyed_allowance.as_ref().unwrap_or(&config.allowance);
        // A call earns its share of retries as it starts, so that slow answers do not hold it back,
        // or if there is no room for it then, as its first attempt ends.
        let mut earn = || {
            let share = config.policy.share;
            *this.has_earned = *this.has_earned || share.is_none_or(|it| allowance.earn(it));
        };
        let mut is_too_late = false;
        if !std::mem::replace(this.polled, true) {
            earn();
            let outer = Terms::inherited();
            if config.reports_calls && !outer.is_reported {
                *this.watch = Some(Watch::call(&config.events, || None));
            }
            this.turn.as_mut().plan(0, terms(outer), None);
            is_too_late = Run::current_deadline().is_some_and(|end| end <= Instant::now());
        }
        let _entered = this.watch.as_ref().and_then(Watch::entered);
        let result = loop {
            if is_too_late {
                let refusal = config.events.label(Limit::Time.reached());
                config.events.emit(What::BudgetRefused, |event| event.failure = Some(&refusal));
                break Err(refusal);
            }
            if let Some(progress) = this.progress.as_mut().filter(|it| it.is_waiting()) {
                ready!(progress.poll_wait(cx));
                this.turn.as_mut().renew(this.request.clone());
                this.turn.as_mut().plan(0, progress.describe(terms(Terms::inherited())), None);
            }
            let result = ready!(this.turn.as_mut().poll(this.attempts, cx));
            if this.progress.is_none() {
                earn();
            }
            let failed = match result {
                Ok(response) => break Ok(response),
                Err(failed) => failed,
            };
            this.turn.as_mut().rest();
            let mut situation = Situation::now(config, allowance, this.attempts);
            let progress = this.progress.get_or_insert_with(|| Progress::new(&situation));
            if let Err(failure) = progress.next(failed, &mut situation) {
                break Err(failure);
            }
        };
        match (&*this.watch, &result) {
            (Some(watch), Ok(_)) => config.events.emit(What::Answered, |event| watch.end(event)),
            (Some(watch), Err(failure)) => config.events.unanswered(failure, watch),
            (None, _) => {}
        }
        Poll::Ready(result)
    }
}
