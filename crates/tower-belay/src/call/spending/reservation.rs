use std::sync::{Arc, Mutex};

use super::nesting::Handover;
use super::order::Order;
use crate::call::event::What;
use crate::call::watch::AttemptSpan;
use crate::call::{Amounts, Ending, Events, Payers, Unsettled, note_unanswered};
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

    /// Whether it is an estimate, because the real usage never became known.
    pub fn is_estimated(self) -> bool {
        self.estimated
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
    stream: Option<(u64, Unsettled)>,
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

    /// The limit that the budget gave an answer, if it has reached that.
    pub(crate) fn cut_at(&self, used: Usage) -> Option<u64> {
        let grant = self.order.grant.filter(|it| it.is_lowered)?;
        (used.output() / grant.answers >= grant.output).then_some(grant.output)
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
    pub(crate) fn start_streaming(&mut self, stream: &Unsettled) {
        let id = rand::random();
        self.rare.get_or_insert_default().stream = Some((id, stream.clone()));
        self.order.payers.add_stream(id, self.reserved, stream);
    }

    pub(crate) fn settle(mut self, ending: Ending<'_>) {
        let stream = self.rare.as_ref().and_then(|rare| rare.stream.as_ref());
        let delivered = stream.and_then(|(_, it)| it.delivered()).map(Usage::estimated);
        let used = match ending {
            Ending::Succeeded(usage) => usage,
            Ending::Failed(failure) => match failure.usage() {
                None if stream.is_none() && !may_be_billed(failure) => {
                    return self.bill = Bill::Nothing;
                }
                usage => usage,
            },
            Ending::Abandoned => None,
        };
        let used = used.or(delivered).map(|it| it.completed_by(self.order.unheard()));
        self.bill = used.map_or(Bill::Unknown, Bill::Known);
        if used.is_some_and(|it| self.cut_at(it).is_some()) {
            note_unanswered(&Limit::Tokens.reached());
        }
        let Some((used, experience)) = used.zip(self.order.experience.as_ref()) else { return };
        self.order.price.inspect(|price| experience.report_unpriced(*price, used, &self.events));
        if let (Some(grant), Ending::Succeeded(_)) = (self.order.grant, ending) {
            experience.learn(used, grant.answers);
            if self.cut_at(used).is_some() {
                self.events.emit(What::CutByBudget, |_| {});
            }
        }
    }

    fn charge(&self) -> Option<Charge> {
        let (usage, estimated) = match (self.bill, self.rare.as_ref().and_then(|it| it.paid_inside))
        {
            // The backend may have used more than the part of it that is metered.
            (Bill::Known(usage), Some(paid)) if usage.total() > paid.total() => {
                (usage.beyond(paid), usage.is_estimate())
            }
            (Bill::Nothing, _) | (_, Some(_)) => return None,
            (Bill::Known(usage), _) if self.counts_tokens() => (usage, usage.is_estimate()),
            _ => (self.order.unheard(), self.counts_tokens()),
        };
        Some(Charge { usage, money: self.order.price.map(|price| price.cost(usage)), estimated })
    }

    fn replace_with(&mut self, used: Amounts) {
        let [tokens, money] = self.order.claims(std::mem::take(&mut self.reserved));
        let payers = &self.order.payers;
        payers.settle(tokens, used.tokens);
        payers.settle(money, used.money);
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
        if let Some((id, _)) = self.rare.as_ref().and_then(|rare| rare.stream.as_ref()) {
            self.order.payers.remove_stream(*id);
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
