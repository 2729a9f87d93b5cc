//! The budgets that one call answers to, acted on together.

use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, Waker};
use std::time::Duration;

use tokio::time::Instant;

use super::account::Account;
use super::budget::Ledger;
use super::in_flight::InFlight;
use super::{Amounts, Budget, Claim};
use crate::call::context::ambient;
use crate::call::{Run, Unsettled};
use crate::failure::{Failure, Limit};
use crate::util::{earliest, lock};

const CALLS_BEFORE_A_MODEL: u64 = 3;

/// Where a layer finds its budgets.
#[derive(Clone, Debug, Default)]
pub(crate) struct Funding {
    pub(crate) budget: Option<Budget>,
    pub(crate) optional: bool,
}

impl Funding {
    /// Must run where the caller polls: that is the only place where the run is sure to be seen.
    #[inline]
    pub(crate) fn payers_of_calls(&self) -> Result<Payers, Failure> {
        self.payers(self.budget.clone())
    }

    /// The same for a meter. `outer` are those of a meter that this one pays for too.
    #[inline]
    pub(crate) fn payers_of_usage(&self, outer: Option<Payers>) -> Result<Payers, Failure> {
        let Payers { run, own } = outer.unwrap_or(Payers { run: None, own: None });
        let outer = both(both(run, own), ambient::with(|it| &it.budget, |it| it.clone()));
        self.payers(both(outer, self.budget.clone()))
    }

    /// Lets the meters inside `poll` charge this budget too.
    #[inline]
    pub(crate) fn lend<R>(&self, poll: impl FnOnce() -> R) -> R {
        let Some(own) = &self.budget else { return poll() };
        let outer = ambient::with(|it| &it.budget, |it| it.clone());
        ambient::lend(|it| &it.budget, &mut both(outer, Some(own.clone())), poll)
    }

    #[inline]
    fn payers(&self, own: Option<Budget>) -> Result<Payers, Failure> {
        let payers = Payers { own, ..Payers::of_run() };
        if payers.is_empty() && !self.optional {
            return Err(Failure::unmeterable(
                "this call is metered, but no run is in scope; wrap it in `run.scope(..)`, \
                 or in `Run::carry(..)` if it was spawned",
            ));
        }
        match payers.deadline() {
            Some(deadline) if deadline <= Instant::now() => Err(Limit::Time.reached()),
            _ => Ok(payers),
        }
    }
}

/// A budget through which both are charged.
#[inline]
fn both(first: Option<Budget>, second: Option<Budget>) -> Option<Budget> {
    match (first, second) {
        (Some(first), Some(second)) if !first.is_or_is_within(&second) => {
            Some(Budget::within_all(vec![first, second]))
        }
        (first, second) => first.or(second),
    }
}

/// What is left of a limit.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Left {
    /// If no call were in flight.
    pub(crate) alone: u64,
    pub(crate) free: u64,
}

/// The run's budget, the layer's own, and every budget that they are within.
#[derive(Clone)]
pub(crate) struct Payers {
    run: Option<Budget>,
    own: Option<Budget>,
}

impl Payers {
    #[inline]
    pub(crate) fn of_run() -> Self {
        Self { run: Run::with_payer(|payer| Some(payer.clone())), own: None }
    }

    pub(super) fn only(budget: &Budget) -> Self {
        Self { run: None, own: Some(budget.clone()) }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.run.is_none() && self.own.is_none()
    }

    /// Each budget once, though the two lineages may meet.
    #[inline]
    fn budgets(&self) -> impl Iterator<Item = &Budget> {
        fn nth(root: Option<&Budget>, index: usize) -> Option<&Budget> {
            index.checked_sub(1).map_or(root, |index| root?.0.ancestors.get(index))
        }
        // This is on every call's path, and chained iterators are measurably slower.
        let (run, own, mut in_run, mut in_own) = (self.run.as_ref(), self.own.as_ref(), 0, 0);
        std::iter::from_fn(move || {
            if let Some(budget) = nth(run, in_run) {
                in_run += 1;
                return Some(budget);
            }
            loop {
                let budget = nth(own, in_own)?;
                in_own += 1;
                if !run.is_some_and(|run| run.is_or_is_within(budget)) {
                    return Some(budget);
                }
            }
        })
    }

    #[inline]
    fn ledgers(&self) -> impl Iterator<Item = &Ledger> {
        self.budgets().map(|budget| &*budget.0)
    }

    /// Whether `needed` would fit, if no other call had anything reserved.
    pub(crate) fn could_afford(&self, needed: Amounts) -> bool {
        let fits = |budget: &Budget, what, amount: u64| {
            amount == 0
                || budget
                    .limit(what)
                    .is_none_or(|limit| budget.spent(what).saturating_add(amount) <= limit)
        };
        self.budgets().all(|it| {
            fits(it, Limit::Tokens, needed.tokens) && fits(it, Limit::Money, needed.money)
        })
    }

    /// What the tightest of the budgets has left.
    pub(crate) fn left(&self, what: Limit) -> Left {
        let mut left = Left { alone: u64::MAX, free: u64::MAX };
        for ledger in self.ledgers() {
            let Some(account) = ledger.account(what) else { continue };
            let own = account.limit().map(|limit| (limit, account.spent(), 0));
            let stored = ledger.store(what).and_then(|store| {
                Some((store.limit(what)?, store.spent(what), store.held_elsewhere(what)))
            });
            for (limit, spent, held_elsewhere) in own.into_iter().chain(stored) {
                let alone = limit.saturating_sub(spent);
                let free = alone.saturating_sub(account.reserved()).saturating_sub(held_elsewhere);
                left = Left { alone: alone.min(left.alone), free: free.min(left.free) };
            }
        }
        left
    }

    pub(crate) fn has_store(&self) -> bool {
        self.ledgers().any(|it| it.store(Limit::Tokens).or(it.store(Limit::Money)).is_some())
    }

    pub(crate) fn wake_at_next_settlement(&self, waker: &Waker) {
        self.limited().for_each(|in_flight| in_flight.wait(waker));
    }

    #[inline]
    pub(crate) fn wake_waiters(&self) {
        self.ledgers().for_each(|ledger| ledger.in_flight.wake());
    }

    pub(crate) fn add_stream(&self, id: u64, reserved: Amounts, stream: &Unsettled) {
        self.limited().for_each(|in_flight| in_flight.add_stream(id, reserved, stream.clone()));
    }

    pub(crate) fn remove_stream(&self, id: u64) {
        self.limited().for_each(|in_flight| in_flight.remove_stream(id));
    }

    /// The most that the current task's streams have reserved in any one budget.
    pub(crate) fn own_streams(&self) -> Amounts {
        let each = self.limited().map(InFlight::own_streams);
        each.max_by_key(|it| (it.tokens, it.money)).unwrap_or_default()
    }

    /// Whether the current task has been handed a stream, and has left it unread for so long.
    pub(crate) fn has_unread_stream(&self, since: Duration) -> bool {
        self.limited().any(|it| it.has_unread_stream(since))
    }

    /// Whether all that is reserved in some budget is for responses that will not end by themselves.
    pub(crate) fn is_held_by_detached(&self) -> bool {
        self.budgets().any(|budget| {
            let Amounts { tokens, money } = budget.0.in_flight.detached();
            let is_all = |what, held| {
                held > 0 && budget.limit(what).is_some() && held >= budget.reserved(what)
            };
            is_all(Limit::Tokens, tokens) || is_all(Limit::Money, money)
        })
    }

    /// Of the budgets that an attempt can find full.
    fn limited(&self) -> impl Iterator<Item = &InFlight> {
        let limits = |it: &&Budget| it.limit(Limit::Tokens).or(it.limit(Limit::Money)).is_some();
        self.budgets().filter(limits).map(|budget| &budget.0.in_flight)
    }

    pub(crate) fn limits(&self, what: Limit) -> bool {
        self.budgets().any(|budget| budget.limit(what).is_some())
    }

    #[inline]
    pub(crate) fn deadline(&self) -> Option<Instant> {
        let of = |budget: &Option<Budget>| budget.as_ref().and_then(Budget::deadline);
        earliest(of(&self.run), of(&self.own))
    }

    /// Whether a limit on tokens or money has never met a meter.
    #[inline]
    pub(crate) fn awaits_meter(&self) -> bool {
        self.budgets().any(Budget::awaits_meter)
    }

    /// Calls `warn` if such a limit is still without one after a few calls, or at its end. An agent
    /// may well call a tool or two before its model.
    #[cold]
    pub(crate) fn warn_if_unmetered(&self, warn: impl Fn() + Clone + Send + Sync + 'static) {
        for ledger in self.ledgers().filter(|ledger| ledger.awaits_meter.load(Relaxed)) {
            match ledger.calls.spent() >= CALLS_BEFORE_A_MODEL {
                true => warn(),
                false => _ = ledger.if_unmetered.get_or_init(|| Box::new(warn.clone())),
            }
        }
    }

    #[inline]
    pub(crate) fn meet_meter(&self) {
        let unmet = self.ledgers().map(|ledger| &ledger.awaits_meter).filter(|it| it.load(Relaxed));
        unmet.for_each(|awaits| awaits.store(false, Relaxed));
    }

    /// Reserves `claim` in every budget, or in none.
    #[inline]
    pub(crate) fn reserve(&self, claim: Claim, waker: &Waker) -> Poll<Result<(), Failure>> {
        for (taken, ledger) in self.ledgers().enumerate() {
            let reserved = ledger.reserve(claim, waker);
            if !matches!(reserved, Poll::Ready(Ok(()))) {
                self.ledgers().take(taken).for_each(|it| it.settle(claim, 0));
                return reserved;
            }
        }
        Poll::Ready(Ok(()))
    }

    #[inline]
    pub(crate) fn settle(&self, claim: Claim, used: u64) {
        for ledger in self.ledgers() {
            ledger.settle(claim, used);
        }
    }

    pub(crate) fn mark_estimated(&self, tokens: u64) {
        self.ledgers().for_each(|ledger| ledger.estimated.settle(0, tokens));
    }

    #[inline]
    pub(super) fn spend_one(&self, what: Limit, waker: &Waker) -> Poll<Result<(), Failure>> {
        let claim = Claim::new(what, 1);
        self.reserve(claim, waker).map_ok(|()| self.settle(claim, 1))
    }

    /// Reserves one call, unless the run has to stop.
    #[inline]
    pub(crate) fn begin_call(&self, waker: &Waker) -> Poll<Result<(), Failure>> {
        for ledger in self.ledgers() {
            if ledger.failures.is_at_limit() {
                let message = format!("{} calls in a row have failed", ledger.failures.length());
                return Poll::Ready(Err(Limit::FailuresInARow.reached().with_message(message)));
            }
            if ledger.repeats.as_ref().is_some_and(|(limit, seen)| lock(seen).most >= *limit) {
                let message = "the same call keeps giving the same result";
                return Poll::Ready(Err(Limit::Repeats.reached().with_message(message)));
            }
        }
        self.reserve(Claim::new(Limit::Calls, 1), waker)
    }

    pub(super) fn observe(&self, fingerprint: u64) {
        let counting = self.ledgers().filter_map(|ledger| ledger.repeats.as_ref());
        counting.for_each(|(_, seen)| lock(seen).record(fingerprint));
    }

    #[inline]
    pub(crate) fn end_call(&self, succeeded: bool) {
        self.ledgers().for_each(|ledger| ledger.failures.record(succeeded));
    }
}

impl Ledger {
    #[inline]
    fn reserve(&self, claim: Claim, waker: &Waker) -> Poll<Result<(), Failure>> {
        let Some(account) = self.account(claim.what) else { return Poll::Ready(Ok(())) };
        let claim = Claim { money_unit: self.money_unit, ..claim };
        if !account.reserve(claim.amount) {
            return Poll::Ready(Err(refusal(account, claim)));
        }
        let stored =
            self.store(claim.what).map_or(Poll::Ready(Ok(())), |store| store.reserve(claim, waker));
        if !matches!(stored, Poll::Ready(Ok(()))) {
            account.settle(claim.amount, 0);
        }
        stored
    }

    #[inline]
    fn settle(&self, claim: Claim, used: u64) {
        self.account(claim.what).into_iter().for_each(|account| account.settle(claim.amount, used));
        self.store(claim.what).into_iter().for_each(|store| store.settle(claim, used));
    }
}

pub(super) fn refusal(full: &Account, claim: Claim) -> Failure {
    claim.refusal(full.limit().unwrap_or_default(), full.spent(), full.reserved())
}
