//! How other authors' layers drive [`Attempts`]: one attempt after another, on one backend.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use tower::{BoxError, Service};

use super::{Attempts, Failed, Turn};
use crate::call::context::Dropping;
use crate::call::{Readiness, Terms};
use crate::failure::{Failure, Stop};

impl Attempts {
    /// Waits until `service` is ready, and makes one attempt. Give it the same backend each time.
    ///
    /// A failure covers all the attempts so far, and can go to your caller as it is. If another
    /// attempt could repeat an effect, nothing is sent, and the last failure comes back.
    pub async fn send<S, Req>(&mut self, service: S, request: Req) -> Result<S::Response, Failure>
    where
        S: Service<Req, Error: Into<BoxError>>,
    {
        // Its caller may have dropped the last attempt, as a timeout does.
        if std::mem::take(&mut self.running) > 0 && self.is_exposed() {
            (self.has_run, self.exposed_at) = (self.effect.has_effect(), Some(0));
        }
        if let Some(failure) = self.past.as_mut().and_then(|past| past.latest.take()) {
            if !self.may_send_to(0) {
                return Err(self.conclude(failure));
            }
            self.move_on(failure);
        }
        let outer = Terms::inherited();
        let terms = Terms {
            alternative: outer.alternative,
            previous: self.started,
            follows_failure: outer.follows_failure || self.started > 0,
            is_retried: true,
            ..outer.afresh()
        };
        let mut turn = pin!(Turn::new(service, request, Readiness::Unknown));
        turn.as_mut().plan(0, terms, None);
        let mut sent = Sent { attempts: self, turn };
        let result = poll_fn(move |cx| sent.poll(cx)).await;
        result.map_err(|failed| self.conclude(failed.failure))
    }

    /// Like [`send`](Self::send), for an attempt that is a future and has no service. `attempt` must
    /// do nothing until it is polled, as an `async` block does.
    pub async fn run<T>(
        &mut self,
        attempt: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        self.send(Awaiting, attempt).await
    }

    /// Whether another attempt is safe, and no layer nearer the fault has given up on the call.
    pub fn may_repeat(&self) -> bool {
        let latest = self.past.as_ref().and_then(|past| past.latest.as_ref());
        self.is_safe_to_repeat() && latest.is_none_or(|failure| failure.stop().is_none())
    }

    /// Whether another attempt would repeat no side effect, even if it is not worth making.
    pub fn is_safe_to_repeat(&self) -> bool {
        self.may_send_to(0)
    }

    /// The failure that the call ends with, if `latest` is its last.
    fn conclude(&mut self, latest: Failure) -> Failure {
        let failure = self.history().clone().end_with(latest.clone());
        let (failure, latest) = match failure.stop() {
            // A keyed request may still be answered, so its doubt is reported when this is dropped.
            _ if self.is_exposed() && self.may_send_to(0) => (self.mark_doubt(failure), latest),
            _ if self.is_exposed() => {
                let failure = self.events.report_doubt(self.mark_doubt(failure));
                let is_reported = failure.facts().doubt_reported;
                (failure, latest.edit(|facts| facts.doubt_reported = is_reported))
            }
            None if self.started > 1 => (failure.with_stop(Stop::AttemptsUsed), latest),
            _ => (failure, latest),
        };
        self.past.get_or_insert_default().latest = Some(latest);
        self.pass_on([&failure]);
        failure
    }
}

/// An attempt that its caller may drop, and then ask whether it may be repeated.
struct Sent<'a, S, Req, F> {
    attempts: &'a mut Attempts,
    turn: Pin<&'a mut Turn<S, Req, F>>,
}

impl<S: Service<Req, Error: Into<BoxError>>, Req> Sent<'_, S, Req, S::Future> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<S::Response, Failed>> {
        self.turn.as_mut().poll(self.attempts, cx)
    }
}

impl<S, Req, F> Drop for Sent<'_, S, Req, F> {
    /// A request inside that was only waiting, as for a retry, cannot take back its own claim now.
    fn drop(&mut self) {
        let beside = Dropping::note(|it| std::mem::take(&mut it.unsent_claims));
        self.turn.as_mut().cancel();
        let unsent = Dropping::note(|it| it.unsent_claims);
        Dropping::note(|it| it.unsent_claims = unsent.saturating_add(beside));
        if !self.attempts.effect.has_effect() {
            self.attempts.record.edit(|it| it.once = it.once.saturating_sub(unsent.into()));
        }
    }
}

/// A service whose requests are futures.
struct Awaiting;

impl<F: Future<Output = Result<T, Failure>>, T> Service<F> for Awaiting {
    type Response = T;
    type Error = Failure;
    type Future = F;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, future: F) -> F {
        future
    }
}
