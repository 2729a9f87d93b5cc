//! Gets an attempt its reservation, waiting if calls in flight are all that is in the way.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

use crate::call::{
    Amounts, Events, Meter, Order, Outer, OwnTime, Payers, Reservation, Signs, Terms,
};
use crate::failure::{Failure, Limit};
use crate::util::{after, earliest, lock};

#[derive(Default)]
pub(super) struct Waiting {
    has_asked_outer: bool,
    wait: Option<Box<Wait>>,
}

struct Wait {
    began: Instant,
    /// What the caller's open streams had reserved. It may not read them until this call returns.
    own_streams: Amounts,
    timer: Pin<Box<Sleep>>,
    _own_time: OwnTime,
}

impl Waiting {
    #[inline]
    pub(super) fn poll<Req, Res>(
        &mut self,
        request: &Req,
        meter: &Meter<Req, Res>,
        events: &Events,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Reservation, Failure>> {
        let estimate = meter.estimate.as_ref().map(|estimate| estimate(request));
        let tokens = estimate.map_or(0, |it| it.total().try_into().unwrap_or(u32::MAX));
        Signs::give(|signs| signs.tokens = tokens);
        let outer = estimate.and_then(|_| Outer::handover());
        let (mut price, mut outer_payers) = (meter.price, None);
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
        let order = Order { payers: meter.funding.payers_of_usage(outer_payers)?, estimate, price };
        loop {
            if self.wait.is_some() {
                order.payers.wake_at_next_settlement(cx.waker());
            }
            let refusal = match ready!(order.reserve(cx.waker())) {
                Ok(reserved) => {
                    self.wait = None;
                    return Poll::Ready(Ok(Reservation::new(order, reserved, events, outer)));
                }
                Err(refusal) => refusal,
            };
            ready!(self.poll_wait(refusal, &order.payers, order.amounts(), meter.max_wait, cx))?;
        }
    }

    /// Ready when it is time to try again, or with the refusal if waiting cannot help.
    #[cold]
    fn poll_wait(
        &mut self,
        refusal: Failure,
        payers: &Payers,
        needed: Amounts,
        mut max_wait: Duration,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Failure>> {
        let (now, attempt, is_first) = (Instant::now(), Terms::current(), self.wait.is_none());
        // A rival must not take the place of a call that has no attempt yet.
        let may_wait = refusal.facts().is_held_by_others && !attempt.is_rival;
        let Some(hint) = refusal.retry_after().filter(|_| may_wait) else {
            return Poll::Ready(Err(refusal));
        };
        let wait = self.wait.get_or_insert_with(|| {
            Box::new(Wait {
                began: now,
                own_streams: payers.own_streams(),
                timer: Box::pin(sleep_until(now)),
                _own_time: OwnTime::until(after(now, max_wait)),
            })
        });
        // A cheaper backup may be free to answer.
        if refusal.limit() == Some(Limit::Money) {
            max_wait = attempt
                .alternative
                .patience(refusal.kind())
                .map_or(max_wait, |it| it.min(max_wait));
        }
        let halfway = attempt.deadline().map(|end| wait.began + (end - wait.began) / 2);
        let ends = earliest(halfway, Some(after(wait.began, max_wait))).unwrap_or(now);
        let own = Outer::reserved().plus(wait.own_streams);
        if now >= ends || !payers.could_afford(needed.plus(own)) {
            return Poll::Ready(Err(refusal));
        }
        if is_first {
            return Poll::Ready(Ok(()));
        }
        // Other processes that share the budget settle without waking us.
        wait.timer.as_mut().reset(after(now, hint.max(Duration::from_millis(10))).min(ends));
        wait.timer.as_mut().poll(cx).map(Ok)
    }
}
