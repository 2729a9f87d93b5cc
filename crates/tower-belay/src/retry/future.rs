use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower::{BoxError, Service};

use super::allowance::Allowance;
use super::layer::Config;
use super::progress::{Progress, Situation, Wait};
use crate::context::{AttemptContext, Effects};
use crate::event::What;
use crate::sending::Sending;
use crate::watch::Watch;
use crate::{Delivery, Effect, Failure};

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
        effects: Effects,
        polled: bool,
        has_earned: bool,
        has_ended: bool,
    }

    impl<S, Req, F> PinnedDrop for ResponseFuture<S, Req, F> {
        fn drop(this: Pin<&mut Self>) {
            let mut this = this.project();
            if !*this.has_ended && *this.effect == Effect::Once {
                let in_flight = matches!(*this.state, State::Trying { sending: Sending::Sent { .. } });
                let unsent = Sending::Unsent { request: None, service_is_ready: false };
                this.config.events.cancelled(in_flight, || this.state.set(State::Trying { sending: unsent }));
            }
        }
    }
}

opaque_debug!(ResponseFuture<S, Req, F>);

pin_project! {
    #[project = StateProjection]
    enum State<Req, F> {
        Trying { #[pin] sending: Sending<Req, F> },
        Unready { failure: Failure },
        // Boxed, as only a failure leads here, and its size would be every call's to move.
        Waiting { wait: Wait },
    }
}

#[inline]
fn attempt(progress: Option<&Progress>, effect: &Effect) -> AttemptContext {
    let outer = AttemptContext::current();
    let attempt = AttemptContext {
        has_backup: outer.backup_takes_refusals(),
        may_spill: outer.in_fallback && outer.may_spill,
        is_hedge: outer.in_fallback && outer.is_hedge,
        ..outer.nested()
    };
    progress.map_or(attempt, |progress| progress.describe(attempt, effect))
}

#[inline]
fn within<R>(watch: Option<&Watch>, work: impl FnOnce() -> R) -> R {
    watch.unwrap_or(&Watch::default()).enter(work)
}

impl<S: Service<Req>, Req: Clone> ResponseFuture<S, Req, S::Future> {
    #[inline]
    pub(super) fn start(
        service: S,
        request: Req,
        config: Arc<Config<Req>>,
        unready: Option<Failure>,
    ) -> Self {
        let effect = config.effect.get(&request);
        let keyed_allowance = config.keyed_allowance(&request);
        let state = match unready {
            Some(failure) => State::Unready { failure },
            None => State::Trying { sending: Sending::to_ready(request.clone()) },
        };
        Self {
            state,
            service,
            request,
            effect,
            config,
            keyed_allowance,
            progress: None,
            watch: None,
            effects: Effects::new(),
            polled: false,
            has_earned: false,
            has_ended: false,
        }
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
        // A call earns its share of retries as it starts, so that slow answers do not hold it back,
        // or if there is no room for it then, as its first attempt ends.
        let mut earn = || {
            let share = this.config.policy.share;
            *this.has_earned = *this.has_earned || share.is_none_or(|it| allowance.earn(it));
        };
        if !std::mem::replace(this.polled, true) {
            earn();
            if this.config.in_standard_stack && !AttemptContext::current().in_fallback {
                *this.watch = Some(Watch::call(&this.config.events, || None));
            }
        }
        let attempts = || loop {
            let result = match this.state.as_mut().project() {
                StateProjection::Trying { sending } => {
                    let attempt = attempt(this.progress.as_deref(), this.effect);
                    ready!(attempt.enter_with(this.effect.key(), || sending.poll(this.service, cx)))
                }
                StateProjection::Unready { failure } => Err(failure.clone()),
                StateProjection::Waiting { wait } => {
                    ready!(wait.as_mut().poll(cx));
                    this.progress.iter_mut().for_each(|progress| progress.stop_waiting());
                    let sending = Sending::when_ready(this.request.clone());
                    this.state.set(State::Trying { sending });
                    continue;
                }
            };
            if this.progress.is_none() {
                earn();
            }
            let failure = match result {
                Ok(response) => return Poll::Ready(Ok(response)),
                Err(failure) => Effects::account_for(failure, this.effect),
            };
            let situation = Situation::now(this.config, allowance, this.effect);
            let progress = this.progress.get_or_insert_with(|| Progress::new(&situation));
            let wait = progress.next(failure, &situation)?;
            // A breaker that turned the call away leaves the instance ready, holding its permits.
            *this.service = this.service.clone();
            this.state.set(State::Waiting { wait });
        };
        let poll: Poll<Self::Output> = this.effects.watch(|| within(this.watch.as_ref(), attempts));
        this.effects.report(
            *this.effect == Effect::Once
                && match &poll {
                    Poll::Pending => matches!(*this.state, State::Trying { .. }),
                    Poll::Ready(Ok(_)) => true,
                    Poll::Ready(Err(failure)) => failure.delivery() == Delivery::PossiblyExecuted,
                },
        );
        let result = ready!(poll);
        *this.has_ended = true;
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
