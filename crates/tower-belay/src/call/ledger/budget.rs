use std::any::Any;
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Poll, Waker};
use std::time::Duration;

use tokio::time::Instant;

use super::account::{Account, Streak};
use super::in_flight::InFlight;
use super::limits::{Limits, Values};
use super::payers::Payers;
use super::repeats::Repeats;
use super::store::{BudgetStore, Claim};
use crate::call::event::What;
use crate::call::watch::RunSpan;
use crate::call::{Charge, Events, Run};
use crate::failure::{Failure, Limit};
use crate::util::{after, lock};

/// Limits, and what has been spent against them. Clones share one ledger.
///
/// A budget is usually a [`Run`](crate::Run)'s. Build one of its own for a tenant or a service, then
/// put runs [`within`](Limits::within) it or give it to a layer directly.
#[derive(Clone)]
pub struct Budget(pub(super) Arc<Ledger>);

pub(super) struct Ledger {
    pub(super) calls: Account,
    pub(super) tokens: Account,
    pub(super) money: Account,
    pub(super) money_unit: u64,
    pub(super) reflections: Account,
    pub(super) failures: Streak,
    pub(super) repeats: Option<(u64, Mutex<Repeats>)>,
    /// The tokens that were charged as estimates.
    pub(super) estimated: Account,
    pub(super) started: Instant,
    store: Option<Arc<dyn BudgetStore>>,
    /// Every budget that it is within, each once, and the nearest first.
    pub(super) ancestors: Vec<Budget>,
    pub(super) in_flight: InFlight,
    /// Its limits start again each period, and its store is what keeps them.
    is_periodic: bool,
    is_run: AtomicBool,
    span: OnceLock<Option<Box<RunSpan>>>,
    /// It limits tokens or money, and no meter has reserved either yet.
    pub(super) awaits_meter: AtomicBool,
    /// What to do if none ever does.
    pub(super) if_unmetered: OnceLock<Box<dyn Fn() + Send + Sync>>,
    states: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
    time: Option<Duration>,
    /// What earlier processes took, in milliseconds.
    time_restored: AtomicU64,
    /// The budgets around it whose limits on time it obeys.
    timed_by: Vec<Budget>,
    events: Option<Events>,
}

impl Drop for Ledger {
    fn drop(&mut self) {
        self.if_unmetered.get().filter(|_| self.awaits_meter.load(Relaxed)).inspect(|warn| warn());
        let total =
            Charge::total(self.tokens.spent(), self.money.spent(), self.estimated.spent() > 0);
        self.events
            .iter()
            .for_each(|it| it.emit(What::RunEnded, |event| event.charge = Some(total)));
    }
}

impl Budget {
    /// Starts with no limits.
    pub fn builder() -> Limits<Budget> {
        Limits::none()
    }

    pub(super) fn start(limits: &Values) -> Self {
        let started = Instant::now();
        let mut ancestors: Vec<Self> = Vec::new();
        for budget in limits.parents.iter().rev().flat_map(Self::lineage) {
            if !ancestors.iter().any(|known| known.is(budget)) {
                ancestors.push(budget.clone());
            }
        }
        let timed_by =
            limits.parents.iter().filter(|_| !limits.ignores_deadlines).flat_map(Self::timed);
        let is_stored =
            |what| limits.store.as_ref().is_some_and(|store| store.limit(what).is_some());
        let account = |what, limit: Option<u64>| match limit {
            None if is_stored(what) => Account::counting(),
            limit => Account::new(limit),
        };
        let is_limited = limits.tokens.or(limits.money).is_some()
            || is_stored(Limit::Tokens)
            || is_stored(Limit::Money);
        Self(Arc::new(Ledger {
            calls: account(Limit::Calls, limits.calls),
            tokens: account(Limit::Tokens, limits.tokens),
            money: account(Limit::Money, limits.money),
            money_unit: limits.money_unit.unwrap_or(1),
            awaits_meter: AtomicBool::new(is_limited),
            if_unmetered: OnceLock::new(),
            reflections: Account::new(limits.reflections),
            failures: Streak::new(limits.failures_in_a_row),
            repeats: limits.repeats.map(|limit| (limit, Mutex::default())),
            estimated: Account::new(None),
            started,
            store: limits.store.clone(),
            events: limits.events.clone(),
            time: limits.time,
            time_restored: AtomicU64::new(0),
            timed_by: timed_by.cloned().collect(),
            ancestors,
            in_flight: InFlight::default(),
            states: Mutex::default(),
            is_run: AtomicBool::new(false),
            span: OnceLock::new(),
            is_periodic: limits.period.is_some(),
        }))
    }

    /// This budget, and then every one that it is within, each once.
    #[inline]
    pub(crate) fn lineage(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(&self.0.ancestors)
    }

    /// Those of its lineage whose limits on time it obeys.
    #[inline]
    fn timed(&self) -> impl Iterator<Item = &Self> {
        self.0.time.map(|_| self).into_iter().chain(&self.0.timed_by)
    }

    #[inline]
    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// A budget with no limits of its own.
    pub(in crate::call) fn within_all(parents: Vec<Self>) -> Self {
        Self::start(&Values { parents, ..Values::default() })
    }

    #[inline]
    pub(in crate::call) fn is_or_is_within(&self, other: &Self) -> bool {
        self.lineage().any(|budget| budget.is(other))
    }

    #[inline]
    pub(in crate::call) fn awaits_meter(&self) -> bool {
        self.0.awaits_meter.load(Relaxed)
    }

    pub(crate) fn mark_as_run(&self) {
        self.0.is_run.store(true, Relaxed);
        self.0.span.get_or_init(RunSpan::open);
    }

    #[inline]
    pub(crate) fn span(&self) -> Option<&RunSpan> {
        self.0.span.get()?.as_deref()
    }

    /// Tells one job from another while both last. A run within another is part of the same job.
    pub(crate) fn job(&self) -> u64 {
        let outermost = self.0.ancestors.iter().rfind(|it| it.0.is_run.load(Relaxed));
        Arc::as_ptr(&outermost.unwrap_or(self).0).addr() as u64
    }

    /// This budget's one value of type `T`, made on first use. Unlike [`Run::state`], it is never
    /// shared with another budget.
    pub fn state<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        self.state_among(std::iter::empty())
    }

    pub(crate) fn state_among<'a, T: Default + Send + Sync + 'static>(
        &self,
        mut around: impl Iterator<Item = &'a Self>,
    ) -> Arc<T> {
        let find = |states: &[Arc<dyn Any + Send + Sync>]| {
            states.iter().find_map(|state| state.clone().downcast().ok())
        };
        let own = find(&lock(&self.0.states));
        if let Some(state) = own.or_else(|| around.find_map(|it| find(&lock(&it.0.states)))) {
            return state;
        }
        let mut own = lock(&self.0.states);
        find(&own).unwrap_or_else(|| {
            let state = Arc::<T>::default();
            own.push(state.clone());
            state
        })
    }

    /// Its key among [`KeyedBudgets`](crate::budget::KeyedBudgets), or what it was given as [`Limits::tenant`].
    pub fn tenant(&self) -> Option<Arc<str>> {
        self.state::<Tenant>().0.get().cloned()
    }

    pub(super) fn set_tenant(&self, tenant: &str) {
        self.state::<Tenant>().0.get_or_init(|| tenant.into());
    }

    /// How much has been used. Reservations for attempts in flight are not included.
    pub fn spent(&self, what: Limit) -> u64 {
        match what {
            Limit::FailuresInARow => self.0.failures.length(),
            Limit::Repeats => self.0.repeats.as_ref().map_or(0, |(_, seen)| lock(seen).most),
            Limit::Time => millis(self.0.time_until(Instant::now())),
            _ => match self.0.store(what) {
                Some(store) => store.spent(what),
                None => self.0.account(what).map_or(0, Account::spent),
            },
        }
    }

    /// How much of a limit is held for attempts in flight.
    pub fn reserved(&self, what: Limit) -> u64 {
        self.0.account(what).map_or(0, Account::reserved)
    }

    /// This budget's own limit, if it has one.
    pub fn limit(&self, what: Limit) -> Option<u64> {
        match what {
            Limit::FailuresInARow => self.0.failures.limit(),
            Limit::Repeats => self.0.repeats.as_ref().map(|(limit, _)| *limit),
            Limit::Time => self.deadline().map(|deadline| millis(self.0.time_until(deadline))),
            _ => self
                .0
                .store(what)
                .and_then(|store| store.limit(what))
                .or(self.0.account(what)?.limit()),
        }
    }

    /// The part of the spent tokens that is an estimate, because the backend never reported them.
    pub fn estimated_tokens(&self) -> u64 {
        self.0.estimated.spent()
    }

    /// A budget within this one that obeys all its limits but that on time, for work that goes on later.
    #[must_use]
    pub fn without_deadline(&self) -> Self {
        let parents = vec![self.clone()];
        Self::start(&Values { parents, ignores_deadlines: true, ..Values::default() })
    }

    /// When time runs out, for this budget or any that it is within.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.timed().filter_map(|it| it.0.own_deadline()).min()
    }

    /// Counts one round of an agent reconsidering its own work, or refuses it.
    pub fn reflect(&self) -> Result<(), Failure> {
        match Payers::only(&self.with_runs_around()).spend_one(Limit::Reflections, Waker::noop()) {
            Poll::Ready(result) => result,
            Poll::Pending => {
                unreachable!("only stores keep a claim waiting, and none has reflections")
            }
        }
    }

    /// Takes note of a hash of one call and its result, for [`Limits::max_repeats`].
    pub fn observe(&self, fingerprint: u64) {
        Payers::only(&self.with_runs_around()).observe(fingerprint);
    }

    /// Takes note of what it had [observed](Self::observe) in an earlier process. As in
    /// [`restore`](Self::restore), the budgets that it is within are left alone.
    pub fn restore_observed(&self, fingerprint: u64) {
        self.0.repeats.iter().for_each(|(_, seen)| lock(seen).record(fingerprint));
    }

    /// Forgets its repeats and its failures in a row, as when a user gives an agent something new to do.
    pub fn forget_loops(&self) {
        self.0.failures.record(true);
        self.0.repeats.iter().for_each(|(_, seen)| *lock(seen) = Default::default());
    }

    /// Itself, and if it is the current run's, the runs that it has been entered in.
    fn with_runs_around(&self) -> Self {
        let run = Run::current().filter(|run| run.budget().is(self));
        run.and_then(|_| Run::with_payer(|payer| Some(payer.clone())))
            .unwrap_or_else(|| self.clone())
    }

    /// Counts calls, tokens, money, reflections or milliseconds that an earlier process spent on the
    /// same job. Its failures in a row count too, but always leave room for one more call.
    /// Budgets that this one is within are left alone: they were charged at the time. In a
    /// [periodic](Limits::every) budget, it counts in the current period.
    pub fn restore(&self, what: Limit, spent: u64) {
        match what {
            Limit::Tokens | Limit::Money if spent > 0 => self.0.awaits_meter.store(false, Relaxed),
            Limit::Time => _ = self.0.time_restored.fetch_add(spent, Relaxed),
            Limit::FailuresInARow => self.0.failures.restore(spent),
            _ => {}
        }
        self.0.account(what).into_iter().for_each(|account| account.settle(0, spent));
        // A store that is kept elsewhere has not forgotten.
        if let Some(store) = self.0.store(what).filter(|_| self.0.is_periodic) {
            store.settle(Claim::new(what, 0), spent);
        }
    }
}

#[derive(Default)]
struct Tenant(std::sync::OnceLock<Arc<str>>);

impl Ledger {
    fn time_restored(&self) -> Duration {
        Duration::from_millis(self.time_restored.load(Relaxed))
    }

    fn time_until(&self, instant: Instant) -> Duration {
        (instant - self.started).saturating_add(self.time_restored())
    }

    fn own_deadline(&self) -> Option<Instant> {
        Some(after(self.started, self.time?.saturating_sub(self.time_restored())))
    }

    #[inline]
    pub(super) fn store(&self, what: Limit) -> Option<&dyn BudgetStore> {
        self.store.as_deref().filter(|store| what != Limit::Reflections && store.counts(what))
    }

    #[inline]
    pub(super) fn account(&self, what: Limit) -> Option<&Account> {
        match what {
            Limit::Calls => Some(&self.calls),
            Limit::Tokens => Some(&self.tokens),
            Limit::Money => Some(&self.money),
            Limit::Reflections => Some(&self.reflections),
            Limit::FailuresInARow | Limit::Repeats | Limit::Time => None,
        }
    }
}

fn millis(duration: Duration) -> u64 {
    u64::try_from(duration.as_millis()).unwrap_or(u64::MAX)
}

impl fmt::Debug for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut budget = f.debug_struct("Budget");
        for &what in Limit::ALL {
            match self.limit(what) {
                Some(limit) => {
                    budget.field(what.as_str(), &format_args!("{}/{limit}", self.spent(what)))
                }
                None => budget.field(what.as_str(), &self.spent(what)),
            };
        }
        budget.finish()
    }
}
