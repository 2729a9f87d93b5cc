use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tokio::time::{Sleep, sleep};
use tower::{BoxError, Service};

use super::allowance::Allowance;
use super::layer::Config;
use super::progress::{Progress, Situation};
use crate::context::Frame;
use crate::event::What;
use crate::sending::Sending;
use crate::watch::Watch;
use crate::{Effect, Failure};

pin_project! {
    /// The future of [`Retry`](super::Retry).
    pub struct ResponseFuture<S, Req, F> {
        #[pin]
        state: State<Req, F>,
        service: S,
        request: Req,
        effect: Effect,
        config: Arc<Config<Req>>,
        keyed_allowance: Option<Arc<Allowance>>,
        progress: Option<Box<Progress>>,
        // Present where this layer, and not a fallback, reports the call.
        watch: Option<Watch>,
    }
}

opaque_debug!(ResponseFuture<S, Req, F>);

pin_project! {
    #[project = StateProjection]
    enum State<Req, F> {
        Trying { #[pin] sending: Sending<Req, F> },
        Unready { failure: Failure },
        // Boxed, as only a failure leads here, and its size would be every call's to move.
        Waiting { sleep: Pin<Box<Sleep>> },
    }
}

#[inline]
fn attempt(progress: Option<&Progress>) -> Frame {
    let mut attempt = Frame::fresh();
    if let Some(progress) = progress {
        (attempt.previous, attempt.follows_failure) = (progress.used, true);
    }
    attempt
}

#[inline]
fn within<R>(watch: Option<&Watch>, work: impl FnOnce() -> R) -> R {
    watch.unwrap_or(&Watch::default()).enter(work)
}

impl<S: Service<Req>, Req: Clone> ResponseFuture<S, Req, S::Future> {
    #[inline]
    pub(super) fn start(
        mut service: S,
        request: Req,
        config: Arc<Config<Req>>,
        unready: Option<Failure>,
    ) -> Self {
        let effect = config.effect.get(&request);
        let keyed_allowance = config.keyed_allowance(&request);
        let reports = config.in_standard_stack && !Frame::current().in_fallback;
        let watch = reports.then(|| Watch::call(&config.events, || None));
        let state = match unready {
            Some(failure) => State::Unready { failure },
            None => {
                let future = within(watch.as_ref(), || {
                    attempt(None).enter_with(effect.key(), || service.call(request.clone()))
                });
                State::Trying { sending: Sending::Sent { future } }
            }
        };
        Self { state, service, request, effect, config, keyed_allowance, progress: None, watch }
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
        let allowance = this.keyed_allowance.as_ref().unwrap_or(&this.config.allowance);
        let result = ready!(within(this.watch.as_ref(), || loop {
            let result = match this.state.as_mut().project() {
                StateProjection::Trying { sending } => {
                    let attempt = attempt(this.progress.as_deref());
                    ready!(attempt.enter_with(this.effect.key(), || sending.poll(this.service, cx)))
                }
                StateProjection::Unready { failure } => Err(failure.clone()),
                StateProjection::Waiting { sleep } => {
                    ready!(sleep.as_mut().poll(cx));
                    let sending = Sending::when_ready(this.request.clone());
                    this.state.set(State::Trying { sending });
                    continue;
                }
            };
            if let (None, Some(share)) = (&this.progress, this.config.policy.share) {
                allowance.earn(share);
            }
            let failure = match result {
                Ok(response) => return Poll::Ready(Ok(response)),
                Err(failure) => failure,
            };
            let situation = Situation::now(this.config, allowance, this.effect);
            let wait = this.progress.get_or_insert_default().next(failure, &situation)?;
            // A breaker that turned the call away leaves the instance ready, holding its permits.
            *this.service = this.service.clone();
            this.state.set(State::Waiting { sleep: Box::pin(sleep(wait)) });
        }));
        match (&*this.watch, &result) {
            (Some(watch), Ok(_)) => {
                this.config.events.emit(What::Answered, |event| watch.end(event));
            }
            (Some(watch), Err(failure)) => this.config.events.unanswered(failure, watch),
            (None, _) => {}
        }
        Poll::Ready(result)
    }
}
