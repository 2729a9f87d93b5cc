//! One attempt, from its start to its result.

use std::any::type_name;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use pin_project_lite::pin_project;
use tokio::time::{Instant, Sleep, sleep_until};
use tower::{BoxError, Service};

use super::frame::Frame;
use super::guard::Barred;
use super::{Attempts, Failed, Remark, Setback};
use crate::call::Events;
use crate::call::context::{Dropping, Exposure, OwnTime, Terms};
use crate::call::order::Roles;
use crate::call::sending::{Readiness, Sending};
use crate::failure::{Delivery, Failure, Kind};
use crate::util::{after, earliest, poll_timer};

/// A call lets other tasks run before every such attempt, in case all of them fail at once.
const ATTEMPTS_IN_A_POLL: u32 = 8;
const WAIT_FOR_OLD_KEYS: Duration = Duration::from_secs(5);

pin_project! {
    /// A request and the service that it goes to. Only [`Attempts`] can drive it.
    pub(crate) struct Turn<S, Req, F> {
        #[pin]
        sending: Sending<Req, F>,
        service: S,
        plan: Plan,
        // Present while a request with an effect is out.
        watched: Option<Watched>,
    }

    impl<S, Req, F> PinnedDrop for Turn<S, Req, F> {
        fn drop(this: Pin<&mut Self>) {
            if this.watched.is_some() {
                this.cancel();
            }
        }
    }
}

#[derive(Default)]
struct Plan {
    terms: Terms,
    backend: u32,
    /// 0 until it has begun.
    number: u32,
    limit: Option<Box<TimeLimit>>,
    /// For a new key: when it stops waiting for the old ones, and when it looks again.
    held: Option<Box<(Instant, Pin<Box<Sleep>>)>>,
}

impl Plan {
    fn limit_to(&mut self, allowed: Duration) {
        let end = after(Instant::now(), allowed);
        let (timer, _own_time) = (Box::pin(sleep_until(end)), OwnTime::until(end));
        self.terms.time_limit = earliest(self.terms.time_limit, Some(end));
        self.limit = Some(Box::new(TimeLimit { allowed, timer, _own_time }));
    }

    /// Ready when it is time to ask again. A repeated handler may send its keys in another order.
    #[cold]
    fn wait_out(&mut self, barred: Barred, cx: &mut Context<'_>) -> Poll<Result<(), Failed>> {
        let now = Instant::now();
        let (until, timer) = &mut **self
            .held
            .get_or_insert_with(|| Box::new((now + WAIT_FOR_OLD_KEYS, Box::pin(sleep_until(now)))));
        if barred != Barred::ForNow || now >= *until {
            (self.held, self.limit) = (None, None);
            let setback = (barred == Barred::Elsewhere).then_some(Setback::KeyIsElsewhere);
            return Poll::Ready(Err(Failed {
                failure: barred.failure(),
                remark: Remark::of(setback),
            }));
        }
        timer.as_mut().reset(now + WAIT_FOR_OLD_KEYS / 100);
        timer.as_mut().poll(cx).map(Ok)
    }
}

struct TimeLimit {
    allowed: Duration,
    timer: Pin<Box<Sleep>>,
    _own_time: OwnTime,
}

struct Watched {
    events: Events,
    is_once: bool,
    is_first_hand: bool,
    follows_effect: bool,
}

impl Watched {
    /// `drop_inside` drops the layers that may know more about the request.
    #[cold]
    fn cancelled(self, is_sent: bool, drop_inside: impl FnOnce()) {
        let beside = Dropping::note(|it| std::mem::take(&mut it.exposure));
        drop_inside();
        let exposure = match Dropping::note(|it| it.exposure) {
            Exposure::Reported => Exposure::Reported,
            inside if (inside == Exposure::Unsent || !is_sent) && !self.follows_effect => {
                Exposure::Unsent
            }
            _ => super::report_cancelled(&self.events),
        };
        Dropping::note(|it| {
            it.had_effect |= self.is_once && exposure != Exposure::Unsent;
            let is_unsent = self.is_once && exposure == Exposure::Unsent;
            it.unsent_claims = it.unsent_claims.saturating_add(is_unsent.into());
            let says_nothing = exposure == Exposure::Unsent && !self.is_first_hand;
            it.exposure = if says_nothing { beside } else { beside.max(exposure) };
        });
    }
}

impl<S, Req, F> Turn<S, Req, F> {
    #[inline]
    pub(crate) fn new(service: S, request: Req, readiness: Readiness) -> Self {
        Self {
            sending: Sending::new(request, readiness),
            service,
            plan: Plan::default(),
            watched: None,
        }
    }

    /// Says where it goes, by [`backend_id`], and on what terms. That has to wait for a poll, which sees the context.
    #[inline]
    pub(crate) fn plan(self: Pin<&mut Self>, backend: u32, terms: Terms, limit: Option<Duration>) {
        let plan = self.project().plan;
        (plan.terms, plan.backend, plan.number) = (terms, backend, 0);
        if let Some(allowed) = limit {
            plan.limit_to(allowed);
        }
    }

    /// Another turn on the same service, to run beside this one.
    pub(crate) fn twin(&self, request: Req) -> Pin<Box<Self>>
    where
        S: Clone,
    {
        Box::pin(Self::new(self.service.clone(), request, Readiness::Unknown))
    }

    /// Gives up whatever the service is holding for a call that is over.
    pub(crate) fn rest(self: Pin<&mut Self>)
    where
        S: Clone,
    {
        let mut this = self.project();
        this.sending.set(Sending::OVER);
        *this.service = this.service.clone();
    }

    /// Makes it a new attempt on the same service, which has yet to be planned.
    pub(crate) fn renew(self: Pin<&mut Self>, request: Req) {
        self.project().sending.set(Sending::new(request, Readiness::Unknown));
    }

    /// Cancels it, as if it were dropped.
    pub(crate) fn cancel(self: Pin<&mut Self>) {
        let mut this = self.project();
        let is_sent = this.sending.is_sent();
        let mut drop_inside = || this.sending.set(Sending::OVER);
        match this.watched.take() {
            Some(watched) => watched.cancelled(is_sent, drop_inside),
            None => drop_inside(),
        }
    }
}

impl<S, Req, F> Turn<S, Req, F>
where
    S: Service<Req, Future = F, Error: Into<BoxError>>,
    F: Future<Output = Result<S::Response, S::Error>>,
{
    #[inline]
    pub(crate) fn poll(
        self: Pin<&mut Self>,
        attempts: &mut Attempts,
        cx: &mut Context<'_>,
    ) -> Poll<Result<S::Response, Failed>> {
        let mut this = self.project();
        let plan = this.plan;
        if plan.number == 0 {
            plan.number = loop {
                match attempts.begin(plan.backend, &mut plan.terms) {
                    Ok(number) => break number,
                    Err(barred) => ready!(plan.wait_out(barred, cx))?,
                }
            };
            *this.watched =
                (attempts.effect.has_effect() && !attempts.is_inherited).then(|| Watched {
                    events: attempts.events.clone(),
                    is_once: attempts.effect.key().is_none(),
                    is_first_hand: attempts.is_first_hand,
                    follows_effect: false,
                });
            if plan.number.is_multiple_of(ATTEMPTS_IN_A_POLL) {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
        }
        let (attempt, backend, effect) = (plan.number, plan.backend, &attempts.effect);
        let frame = |frame: &mut Frame| {
            (frame.terms, frame.attempt, frame.backend) = (plan.terms, attempt, backend);
            if effect.has_effect() {
                (frame.key, frame.effect_of) = (effect.key(), Some(type_name::<Req>()));
            }
        };
        let outside = if plan.terms.is_retried { Roles::ALL } else { Roles::REPEATER };
        let is_own = effect.has_effect() && (attempts.is_first_hand || !attempts.is_inherited);
        let send = || this.sending.as_mut().poll(this.service, outside, is_own, cx);
        // The backend goes first, so that its own timeout reports the expiry to its breaker.
        let poll = attempts.record.enter(frame, send);
        if poll.is_pending()
            && attempts.record.read(|record| record.has_acted && record.owner == attempt)
        {
            // A handler that is dropped after its effect leaves its caller in doubt.
            let watched = || Watched {
                events: attempts.events.clone(),
                is_once: false,
                is_first_hand: false,
                follows_effect: true,
            };
            this.watched.get_or_insert_with(watched).follows_effect = true;
        }
        let result = match (poll, &mut plan.limit) {
            (Poll::Ready(result), _) => result,
            (Poll::Pending, None) => return Poll::Pending,
            (Poll::Pending, Some(limit)) => {
                ready!(poll_timer(&mut limit.timer, cx));
                Err(limit.expire(this.sending.as_mut()))
            }
        };
        if this.watched.is_some() || plan.limit.is_some() {
            (*this.watched, plan.limit, plan.held) = (None, None, None);
        }
        Poll::Ready(attempts.end(attempt, backend, result))
    }
}

impl TimeLimit {
    #[cold]
    fn expire<Req, F>(&self, mut sending: Pin<&mut Sending<Req, F>>) -> Failure {
        let delivery =
            if sending.is_sent() { Delivery::PossiblyExecuted } else { Delivery::NotSent };
        let failure =
            Failure::new(Kind::Timeout).with_message(format!("no answer in {:?}", self.allowed));
        Dropping::default()
            .during(|| sending.set(Sending::OVER))
            .explain(failure.with_delivery(delivery))
    }
}

/// Tells one of a call's backends from the others, and from those of other chains and pools.
pub(crate) fn backend_id(position: usize, name: &str) -> u32 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one((position, name)) as u32
}

/// A turn with its service's type erased.
pub(crate) type BoxTurn<Res> = Pin<Box<dyn AnyTurn<Res> + Send>>;

pub(crate) trait AnyTurn<Res> {
    fn plan(self: Pin<&mut Self>, backend: u32, terms: Terms, limit: Option<Duration>);

    fn poll(
        self: Pin<&mut Self>,
        attempts: &mut Attempts,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Res, Failed>>;
}

impl<S, Req, F> AnyTurn<S::Response> for Turn<S, Req, F>
where
    S: Service<Req, Future = F, Error: Into<BoxError>>,
    F: Future<Output = Result<S::Response, S::Error>>,
{
    fn plan(self: Pin<&mut Self>, backend: u32, terms: Terms, limit: Option<Duration>) {
        Turn::plan(self, backend, terms, limit);
    }

    fn poll(
        self: Pin<&mut Self>,
        attempts: &mut Attempts,
        cx: &mut Context<'_>,
    ) -> Poll<Result<S::Response, Failed>> {
        Turn::poll(self, attempts, cx)
    }
}
