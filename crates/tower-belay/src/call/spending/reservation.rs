use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker, ready};

use super::nesting::Handover;
use crate::call::event::What;
use crate::call::watch::AttemptSpan;
use crate::call::{Amounts, Ending, Events, Payers};
use crate::failure::{Category, Delivery, Failure, Kind, Limit, Price, Usage};
use crate::util::lock;

/// What one attempt cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Charge {
    usage: Usage,
    money: Option<u64>,
    estimated: bool,
}

impl Charge {
    pub(crate) fn total(tokens: u64, money: u64, estimated: bool) -> Self {
        Self { usage: Usage::new(tokens, 0), money: Some(money), estimated }
    }

    /// The tokens, by direction.
    pub fn usage(self) -> Usage {
        self.usage
    }

    /// The money, if the backend has a price.
    pub fn money(self) -> Option<u64> {
        self.money
    }

    /// Whether this is the reservation, charged because the real usage never became known.
    pub fn is_estimated(self) -> bool {
        self.estimated
    }
}

/// What an attempt is expected to use, at what price, and who pays.
pub(crate) struct Order {
    pub(crate) payers: Payers,
    /// `None` for a backend that is paid by the call.
    pub(crate) estimate: Option<Usage>,
    pub(crate) price: Option<Price>,
}

impl Order {
    #[inline]
    pub(crate) fn amounts(&self) -> Amounts {
        Amounts {
            // Reserving nothing always succeeds, which would let calls through a spent budget.
            tokens: self.estimate.map_or(0, |estimate| estimate.total().max(1)),
            money: self.price.map_or(0, |price| price.bound(self.estimate.unwrap_or_default())),
        }
    }

    #[inline]
    pub(crate) fn reserve(&self, waker: &Waker) -> Poll<Result<Amounts, Failure>> {
        if self.price.is_none() && self.payers.limits(Limit::Money) {
            return Poll::Ready(Err(Failure::unmeterable(
                "money is limited, but this backend has no price; give its meter one, \
                 or `Price::FREE`",
            )));
        }
        let amounts = self.amounts();
        self.payers.meet_meter();
        ready!(self.payers.reserve(Limit::Tokens, amounts.tokens, waker))?;
        let reserved = self.payers.reserve(Limit::Money, amounts.money, waker);
        if !matches!(reserved, Poll::Ready(Ok(()))) {
            self.payers.settle(Limit::Tokens, amounts.tokens, 0);
        }
        reserved.map_ok(|()| amounts)
    }
}

/// Budget held for one attempt. It is settled exactly once: when it is dropped.
pub(crate) struct Reservation {
    order: Order,
    reserved: Amounts,
    events: Events,
    bill: Bill,
    span: AttemptSpan,
    rare: Option<Box<Rare>>,
}

/// Only for streams and nested meters.
#[derive(Default)]
struct Rare {
    stream: Option<u64>,
    /// Once a meter inside has taken over, what that has paid for.
    paid_inside: Option<Usage>,
    /// The meter outside that this one has taken over from.
    outer: Option<Arc<Mutex<Handover>>>,
}

#[derive(Clone, Copy)]
enum Bill {
    /// The attempt may have been billed, and nobody has said for how much.
    Unknown,
    Known(Usage),
    Nothing,
}

impl Reservation {
    #[inline]
    pub(crate) fn new(
        order: Order,
        reserved: Amounts,
        events: &Events,
        outer: Option<Arc<Mutex<Handover>>>,
    ) -> Self {
        let rare = outer.map(|outer| Box::new(Rare { outer: Some(outer), ..Rare::default() }));
        Self {
            order,
            reserved,
            events: events.clone(),
            bill: Bill::Unknown,
            span: AttemptSpan::current(),
            rare,
        }
    }

    pub(crate) fn counts_tokens(&self) -> bool {
        self.order.estimate.is_some()
    }

    pub(crate) fn reserved(&self) -> Amounts {
        self.reserved
    }

    pub(crate) fn price(&self) -> Option<Price> {
        self.order.price
    }

    pub(crate) fn payers(&self) -> &Payers {
        &self.order.payers
    }

    /// Gives the budget back, because a meter inside reserves and pays from now on.
    pub(crate) fn hand_over(&mut self) {
        if self.rare.get_or_insert_default().paid_inside.is_none() {
            self.rare.get_or_insert_default().paid_inside = Some(Usage::default());
            self.replace_with(Amounts::NONE);
        }
    }

    /// The response is a stream, which its caller may hold on to.
    pub(crate) fn start_streaming(&mut self) {
        let id = rand::random();
        self.rare.get_or_insert_default().stream = Some(id);
        self.order.payers.add_stream(id, self.reserved);
    }

    pub(crate) fn settle(mut self, ending: Ending<'_>) {
        let is_stream = self.rare.as_ref().is_some_and(|rare| rare.stream.is_some());
        self.bill = match ending {
            Ending::Succeeded(usage) => usage.map_or(Bill::Unknown, Bill::Known),
            Ending::Failed(failure) => match failure.usage() {
                Some(usage) => Bill::Known(usage),
                None if is_stream || may_be_billed(failure) => Bill::Unknown,
                None => Bill::Nothing,
            },
            Ending::Abandoned => Bill::Unknown,
        };
    }

    fn charge(&self) -> Option<Charge> {
        let (usage, estimated) = match (self.bill, self.rare.as_ref().and_then(|it| it.paid_inside))
        {
            // The backend may have used more than the part of it that is metered.
            (Bill::Known(usage), Some(paid)) if usage.total() > paid.total() => {
                (usage.beyond(paid), false)
            }
            (Bill::Nothing, _) | (_, Some(_)) => return None,
            (Bill::Known(usage), _) if self.counts_tokens() => (usage, false),
            _ => (self.order.estimate.unwrap_or_default(), self.counts_tokens()),
        };
        Some(Charge { usage, money: self.order.price.map(|price| price.cost(usage)), estimated })
    }

    fn replace_with(&mut self, used: Amounts) {
        let (payers, reserved) = (&self.order.payers, std::mem::take(&mut self.reserved));
        payers.settle(Limit::Tokens, reserved.tokens, used.tokens);
        payers.settle(Limit::Money, reserved.money, used.money);
        payers.wake_waiters();
    }

    /// Tells the meters outside what has been paid, so that they do not pay it again.
    fn pass_out(&mut self, paid: Usage) {
        let Some(outer) = self.rare.as_ref().and_then(|rare| rare.outer.as_ref()) else { return };
        if let Some(outer) = &mut lock(outer).reservation {
            let so_far = &mut outer.rare.get_or_insert_default().paid_inside;
            *so_far = Some(so_far.unwrap_or_default().plus(paid));
            outer.pass_out(paid);
        }
    }
}

/// A backend's error reply is not billed. Silence, a cut and unusable output may have been.
fn may_be_billed(failure: &Failure) -> bool {
    let is_error_reply =
        matches!(failure.kind(), Kind::ServerError | Kind::Overloaded | Kind::RateLimited)
            || matches!(failure.category(), Category::Request | Category::Fatal);
    failure.facts().likely_delivery == Delivery::PossiblyExecuted
        && (!is_error_reply
            || failure.facts().after_output
            || failure.earlier().iter().any(may_be_billed))
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let charge = self.charge();
        let tokens = charge.map_or(0, |charge| charge.usage.total());
        if let Some(id) = self.rare.as_ref().and_then(|rare| rare.stream) {
            self.order.payers.remove_stream(id);
        }
        self.replace_with(Amounts { tokens, money: charge.and_then(Charge::money).unwrap_or(0) });
        if let Some(charge) = charge {
            if charge.estimated {
                self.order.payers.mark_estimated(tokens);
            } else if self.counts_tokens() {
                self.span.used(charge.usage);
            }
            self.pass_out(charge.usage);
            self.events.emit(What::Charged, |event| event.charge = Some(charge));
        }
    }
}
