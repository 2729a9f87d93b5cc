//! Gets an attempt its reservation, waiting if calls in flight are all that is in the way.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

use crate::call::{
    Amounts, Events, Meter, Order, Outer, OwnTime, Reservation, Setting, Signs, Standing, Terms,
};
use crate::failure::{Failure, Kind, Limit, Price};
use crate::util::{after, earliest, lock};

const MAX_WAIT: Duration = Duration::from_secs(60);
/// As long as a model's answer may take.
const MAX_WAIT_FOR_AN_ANSWER: Duration = Duration::from_secs(600);
/// A stream that nobody has begun to read after this is not going to be read while its task waits here.
const UNREAD: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Waiting {
    has_asked_outer: bool,
    wait: Option<Box<Wait>>,
}

struct Wait {
    began: Instant,
    /// What the budgets had left after the latest settlement that it has seen, and when it saw that.
    progress: ([u64; 2], Instant),
    /// What the caller's open streams had reserved. It may not read them until this call returns.
    own_streams: Amounts,
    timer: Pin<Box<Sleep>>,
    own_time: OwnTime,
}

impl Wait {
    /// When one of so many `parts` of the time to the deadline will have gone.
    fn part_of_the_way(&self, parts: u32, attempt: &Terms) -> Option<Instant> {
        attempt.deadline().map(|end| self.began + (end - self.began) / parts)
    }
}

impl Waiting {
    #[inline]
    pub(super) fn poll<Req, Res>(
        &mut self,
        request: &mut Req,
        meter: &Meter<Req, Res>,
        events: &Events,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Reservation, Failure>> {
        let is_free = meter.is_free.is_some_and(|it| it(request));
        let estimate = meter.estimate.as_ref().filter(|_| !is_free).map(|it| it(request));
        let tokens = estimate.map_or(0, |it| it.total().try_into().unwrap_or(u32::MAX));
        Signs::give(|signs| (signs.tokens, signs.is_unsent) = (tokens, false));
        let outer = estimate.and_then(|_| Outer::handover());
        let mut price = if is_free { Some(Price::FREE) } else { meter.price };
        let mut outer_payers = None;
        if let Some(outer) = &outer {
            let handover = &mut *lock(outer);
            handover.is_wanted = true;
            if let Some(reservation) = &mut handover.reservation {
                reservation.hand_over();
                (price, outer_payers) =
                    (price.or(reservation.price()), Some(reservation.payers().clone()));
            } else if !std::mem::replace(&mut self.has_asked_outer, true) {
                // The outer layer hands its reservation over when this poll returns to it.
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
        }
        let payers = meter.funding.payers_of_usage(outer_payers)?;
        let experience = meter.experience.clone();
        let mut order = Order { payers, estimate, price, experience, grant: None };
        let output = meter.output.as_ref().and_then(|it| Some((it, (it.read)(request)?)));
        loop {
            if self.wait.is_some() {
                order.payers.wake_at_next_settlement(cx.waker());
            }
            let setting = output.map(|(_, limit)| {
                let setting = self.setting(&order, meter.trusts_cache);
                order.fit(limit, setting);
                setting
            });
            let refusal = match ready!(order.reserve(cx.waker())) {
                Ok(reserved) => {
                    self.wait = None;
                    let lowered = output.zip(order.grant.filter(|it| it.is_lowered));
                    lowered
                        .into_iter()
                        .for_each(|((it, _), grant)| (it.set)(request, grant.output));
                    return Poll::Ready(Ok(Reservation::new(order, reserved, events, outer)));
                }
                Err(refusal) => refusal,
            };
            if let Some(((_, limit), setting)) = output.zip(setting) {
                // Another thread may have settled since the grant was worked out.
                let asked = order.amounts();
                order.fit(limit, setting);
                if order.amounts().tokens < asked.tokens {
                    continue;
                }
                if setting.standing == Standing::BehindOwnStream {
                    return Poll::Ready(Err(refusal));
                }
            }
            ready!(self.poll_wait(refusal, &order, meter.max_wait, cx))?;
        }
    }

    fn setting(&self, order: &Order, trusts_cache: bool) -> Setting {
        let attempt = Terms::current();
        let late = self.wait.as_ref().and_then(|it| it.part_of_the_way(4, &attempt));
        let standing = match () {
            () if attempt.is_rival => Standing::Rival,
            () if order.payers.has_unread_stream(UNREAD) => Standing::BehindOwnStream,
            () if self.wait.is_some() && order.payers.is_held_by_detached() => {
                Standing::BehindOwnStream
            }
            () if late.is_some_and(|at| at <= Instant::now()) => Standing::Late,
            () => Standing::CanWait,
        };
        Setting {
            standing,
            has_backup: attempt.alternative.takes(Kind::BudgetExhausted),
            trusts_cache,
        }
    }

    /// Ready when it is time to try again, or with the refusal if waiting cannot help.
    #[cold]
    fn poll_wait(
        &mut self,
        refusal: Failure,
        order: &Order,
        chosen_wait: Option<Duration>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Failure>> {
        let (now, attempt, is_first) = (Instant::now(), Terms::current(), self.wait.is_none());
        // A rival must not take the place of a call that has no attempt yet.
        let may_wait = refusal.facts().is_held_by_others && !attempt.is_rival;
        let Some(hint) = refusal.retry_after().filter(|_| may_wait) else {
            return Poll::Ready(Err(refusal));
        };
        // Others hold what they might write, which is no reason to be refused or to go to a lesser backend.
        let (payers, is_patient) = (&order.payers, order.grant.is_some());
        let mut max_wait =
            chosen_wait.unwrap_or(if is_patient { MAX_WAIT_FOR_AN_ANSWER } else { MAX_WAIT });
        let left = [Limit::Tokens, Limit::Money].map(|it| payers.left(it).alone);
        let wait = self.wait.get_or_insert_with(|| {
            Box::new(Wait {
                began: now,
                progress: (left, now),
                own_streams: if is_patient { Amounts::NONE } else { payers.own_streams() },
                timer: Box::pin(sleep_until(now)),
                own_time: OwnTime::until(after(now, max_wait)),
            })
        });
        if is_patient && chosen_wait.is_none() && wait.progress.0 != left {
            (wait.progress, wait.own_time) = ((left, now), OwnTime::until(after(now, max_wait)));
        }
        // A fixed price is seldom given back, and a cheaper backup may be free to answer.
        if refusal.limit() == Some(Limit::Money) && order.estimate.is_none() {
            let patience = attempt.alternative.patience(refusal.kind());
            max_wait = patience.map_or(max_wait, |it| it.min(max_wait));
        }
        let halfway = wait.part_of_the_way(2, &attempt);
        let ends = earliest(halfway, Some(after(wait.progress.1, max_wait))).unwrap_or(now);
        let own = Outer::reserved().plus(wait.own_streams);
        if now >= ends || !payers.could_afford(order.amounts().plus(own)) {
            return Poll::Ready(Err(refusal));
        }
        if is_first {
            return Poll::Ready(Ok(()));
        }
        Signs::give(|signs| signs.is_unsent = true);
        // Other processes that share a store settle without waking us, and a stream may be left unread.
        let pause = if payers.has_store() { hint } else { hint.max((now - wait.began) / 4) };
        wait.timer.as_mut().reset(after(now, pause.max(Duration::from_millis(10))).min(ends));
        wait.timer.as_mut().poll(cx).map(Ok)
    }
}
