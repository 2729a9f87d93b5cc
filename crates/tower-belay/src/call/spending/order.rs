//! What an attempt asks of its budgets.

use std::sync::Arc;
use std::task::{Poll, Waker, ready};

use super::experience::Experience;
use super::output::{Demand, OutputLimit, Room, Standing};
use crate::call::{Amounts, Claim, Left, Payers};
use crate::failure::{Failure, Limit, Price, Usage};

/// What an attempt is expected to use, at what price, and who pays.
pub(crate) struct Order {
    pub(crate) payers: Payers,
    /// `None` for a backend that is paid by the call.
    pub(crate) estimate: Option<Usage>,
    pub(crate) price: Option<Price>,
    /// Only a meter that counts tokens has any.
    pub(crate) experience: Option<Arc<Experience>>,
    pub(crate) grant: Option<Grant>,
}

/// The output that is reserved for a request whose limit can be lowered.
#[derive(Clone, Copy)]
pub(crate) struct Grant {
    /// For each of its answers.
    pub(crate) output: u64,
    pub(super) answers: u64,
    pub(crate) is_lowered: bool,
    /// For all of them.
    likely_output: u64,
    /// The input that is counted on to be in the cache.
    cached: u64,
}

/// What decides a grant, beside the request and the budgets.
#[derive(Clone, Copy)]
pub(crate) struct Setting {
    pub(crate) standing: Standing,
    pub(crate) has_backup: bool,
    pub(crate) trusts_cache: bool,
}

impl Order {
    /// Decides how much of what `limit` allows to reserve, by what the budgets have left now.
    pub(crate) fn fit(&mut self, limit: OutputLimit, setting: Setting) {
        let Some((estimate, experience)) = self.estimate.zip(self.experience.as_ref()) else {
            return;
        };
        let (lengths, answers) = (experience.lengths(), limit.count());
        let (wanted, expects) = (limit.wanted(lengths), estimate.output() / answers);
        let (tokens, money) = (self.payers.left(Limit::Tokens), self.payers.left(Limit::Money));
        let price = self.price.unwrap_or(Price::FREE);
        let paid_by = |money, cached| price.output_for(money, estimate, cached) / answers;

        // The last of the money is enough for a prompt that is likely to be in the cache.
        let is_short = paid_by(money.alone, 0) < lengths.enough(expects).min(wanted);
        let cached = if is_short && setting.trusts_cache { experience.cached() } else { 0 };
        let room = |part: fn(Left) -> u64| {
            (part(tokens).saturating_sub(estimate.input()) / answers)
                .min(paid_by(part(money), cached))
        };
        let (alone, free) = (room(|it| it.alone), room(|it| it.free));
        let input = match alone < paid_by(money.alone, cached) {
            true => estimate.input() / answers,
            false => {
                paid_by(price.bound(estimate.with_output(0), cached).saturating_mul(2), cached)
            }
        };
        let demand = Demand { limit, lengths, expects, standing: setting.standing };
        let (mut output, likely) =
            (demand.grant(Room { alone, free, input }), lengths.likely(expects));
        // A backup's whole answer is better than the start of this one.
        if setting.has_backup && paid_by(money.alone, cached) < likely.min(wanted) {
            output = likely.min(wanted);
        }
        let likely = if limit.outlives_caller { output } else { likely.min(output) };
        let likely_output = likely.saturating_mul(answers);
        self.grant =
            Some(Grant { output, answers, is_lowered: output < wanted, likely_output, cached });
    }

    /// What is charged if nobody says what the attempt used. A rival's answer may have shown how long that was.
    pub(super) fn unheard(&self) -> Usage {
        let (likely, experience) = (self.likely(), self.experience.as_ref());
        let longest = |(it, seen): (Grant, &Arc<Experience>)| {
            seen.lengths().longest.min(it.output).saturating_mul(it.answers)
        };
        likely.with_output(likely.output().max(self.grant.zip(experience).map_or(0, longest)))
    }

    fn likely(&self) -> Usage {
        let estimate = self.estimate.unwrap_or_default();
        self.grant.map_or(estimate, |it| estimate.with_output(it.likely_output))
    }

    #[inline]
    pub(crate) fn amounts(&self) -> Amounts {
        let estimate = self.estimate.unwrap_or_default();
        let most = |it: Grant| estimate.with_output(it.output.saturating_mul(it.answers));
        self.amounts_of(self.grant.map_or(estimate, most))
    }

    #[inline]
    fn amounts_of(&self, usage: Usage) -> Amounts {
        Amounts {
            // Reserving nothing always succeeds, which would let calls through a spent budget.
            tokens: self.estimate.map_or(0, |_| usage.total().max(1)),
            money: self.price.map_or(0, |it| it.bound(usage, self.grant.map_or(0, |it| it.cached))),
        }
    }

    /// The claims on tokens and on money that hold `reserved`.
    #[inline]
    pub(super) fn claims(&self, reserved: Amounts) -> [Claim; 2] {
        let likely = self.grant.map_or(reserved, |_| self.amounts_of(self.likely()));
        [
            Claim::new(Limit::Tokens, reserved.tokens).likely(likely.tokens),
            Claim::new(Limit::Money, reserved.money).likely(likely.money),
        ]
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
        let [tokens, money] = self.claims(amounts);
        self.payers.meet_meter();
        ready!(self.payers.reserve(tokens, waker))?;
        let reserved = self.payers.reserve(money, waker);
        if !matches!(reserved, Poll::Ready(Ok(()))) {
            self.payers.settle(tokens, 0);
        }
        reserved.map_ok(|()| amounts)
    }
}
