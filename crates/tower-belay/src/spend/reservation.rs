use std::sync::Arc;
use std::task::{Poll, Waker, ready};

use crate::budget::Payers;
use crate::context::Ending;
use crate::event::What;
use crate::watch::AttemptSpan;
use crate::{Delivery, Events, Failure, Limit, Price, Usage};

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

/// Budget held for one attempt. It is settled exactly once: when it is dropped.
pub(super) struct Reservation {
    payers: Payers,
    price: Option<Price>,
    events: Arc<Events>,
    /// `None` for a backend that is paid by the call.
    estimate: Option<Usage>,
    tokens: u64,
    money: u64,
    bill: Bill,
    span: AttemptSpan,
}

#[derive(Clone, Copy)]
enum Bill {
    /// The attempt may have been billed, and nobody has said for how much.
    Unknown,
    Known(Usage),
    Nothing,
}

impl Reservation {
    pub(super) fn take(
        payers: Payers,
        estimate: Option<Usage>,
        price: Option<Price>,
        events: &Arc<Events>,
        waker: &Waker,
    ) -> Poll<Result<Self, Failure>> {
        if price.is_none() && payers.limits(Limit::Money) {
            return Poll::Ready(Err(Failure::unmeterable(
                "money is limited, but this backend has no price; give its meter one, \
                 or `Price::FREE`",
            )));
        }
        // Reserving nothing always succeeds, which would let calls through a spent budget.
        let tokens = estimate.map_or(0, |estimate| estimate.total().max(1));
        let money = price.map_or(0, |price| price.bound(estimate.unwrap_or_default()));
        ready!(payers.reserve(Limit::Tokens, tokens, waker))?;
        let reserved = payers.reserve(Limit::Money, money, waker);
        if !matches!(reserved, Poll::Ready(Ok(()))) {
            payers.settle(Limit::Tokens, tokens, 0);
        }
        let (events, span) = (events.clone(), AttemptSpan::current());
        reserved.map_ok(|()| Self {
            payers,
            price,
            events,
            estimate,
            tokens,
            money,
            bill: Bill::Unknown,
            span,
        })
    }

    pub(super) fn settle(mut self, ending: Ending<'_>) {
        self.bill = match ending {
            Ending::Succeeded(usage) => usage.map_or(Bill::Unknown, Bill::Known),
            Ending::Failed(failure) => match (failure.usage(), failure.delivery()) {
                (Some(usage), _) => Bill::Known(usage),
                (None, Delivery::PossiblyExecuted) => Bill::Unknown,
                (None, _) => Bill::Nothing,
            },
            Ending::Abandoned => Bill::Unknown,
        };
    }

    fn charge(&self) -> Option<Charge> {
        let counts_tokens = self.estimate.is_some();
        let (usage, estimated) = match self.bill {
            Bill::Nothing => return None,
            Bill::Known(usage) if counts_tokens => (usage, false),
            _ => (self.estimate.unwrap_or_default(), counts_tokens),
        };
        Some(Charge { usage, money: self.price.map(|price| price.cost(usage)), estimated })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let charge = self.charge();
        let tokens = charge.map_or(0, |charge| charge.usage.total());
        self.payers.settle(Limit::Tokens, self.tokens, tokens);
        self.payers.settle(Limit::Money, self.money, charge.and_then(Charge::money).unwrap_or(0));
        if let Some(charge) = charge {
            if charge.estimated {
                self.payers.mark_estimated(tokens);
            } else if self.estimate.is_some() {
                self.span.used(charge.usage);
            }
            self.events.emit(What::Charged, |event| event.charge = Some(charge));
        }
    }
}
