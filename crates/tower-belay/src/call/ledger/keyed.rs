use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::budget::Ledger;
use super::limits::Values;
use super::{Budget, Limits};
use crate::failure::{Failure, Kind, Limit};
use crate::keyed::{Keyed, Worth};
use crate::setting::{InvalidSetting, require};
use crate::util::lock;

/// A budget for each key, such as a tenant, in bounded memory. Clones share them.
///
/// A key's budget lasts for one period from its first use, and is never forgotten before that
/// unless it is untouched. When every place is taken, new keys are refused, never unmetered.
///
/// ```
/// use std::time::Duration;
/// use tower_belay::budget::KeyedBudgets;
/// use tower_belay::{Budget, Run};
///
/// let day = Duration::from_secs(24 * 60 * 60);
/// let tenants = KeyedBudgets::new(Budget::builder().max_tokens(1_000_000), day, 10_000)?;
///
/// let run = Run::builder().max_calls(50).within(&tenants.get("acme")?).build()?;
/// # Ok::<(), tower::BoxError>(())
/// ```
#[derive(Clone)]
pub struct KeyedBudgets {
    source: Source,
    capacity: usize,
    ledgers: Arc<Keyed<Ledger>>,
    /// Oldest first, which is the order in which they expire.
    by_age: Arc<Mutex<VecDeque<(String, Weak<Ledger>)>>>,
}

opaque_debug!(KeyedBudgets);

#[derive(Clone)]
enum Source {
    Memory { limits: Arc<Values>, period: Duration },
    Stored(Arc<dyn Fn(&str) -> Budget + Send + Sync>),
}

impl KeyedBudgets {
    /// Gives each of up to `capacity` keys these `limits`, afresh every `period`.
    pub fn new(
        limits: Limits<Budget>,
        period: Duration,
        capacity: usize,
    ) -> Result<Self, InvalidSetting> {
        limits.build()?;
        require(!period.is_zero(), "period", "must be longer than zero")?;
        Self::with(Source::Memory { limits: Arc::new(limits.values), period }, capacity)
    }

    /// For budgets whose spending is kept in a [`BudgetStore`](super::BudgetStore), as a fleet's is. `open` gives
    /// a key's budget. Up to `capacity` are kept open, and idle ones are closed to make room.
    pub fn stored(
        capacity: usize,
        open: impl Fn(&str) -> Budget + Send + Sync + 'static,
    ) -> Result<Self, InvalidSetting> {
        Self::with(Source::Stored(Arc::new(open)), capacity)
    }

    /// The same keys, of which those that begin a period from now on get these `limits`.
    pub fn with_limits(
        &self,
        limits: Limits<Budget>,
        period: Duration,
    ) -> Result<Self, InvalidSetting> {
        Ok(Self { source: Self::new(limits, period, 1)?.source, ..self.clone() })
    }

    fn with(source: Source, capacity: usize) -> Result<Self, InvalidSetting> {
        require(capacity >= 1, "capacity", "must be at least 1")?;
        Ok(Self {
            source,
            capacity,
            ledgers: Arc::new(Keyed::new(capacity)),
            by_age: Arc::default(),
        })
    }

    /// The budget of `key` for the current period.
    pub fn get(&self, key: &str) -> Result<Budget, Failure> {
        let ledger = match &self.source {
            Source::Memory { limits, period } => self.in_memory(key, limits, *period),
            Source::Stored(open) => self.ledgers.get(key, |_| Worth::Nothing, || open(key).0),
        };
        ledger.map(Budget).inspect(|it| it.set_tenant(key)).ok_or_else(|| {
            Failure::new(Kind::BudgetExhausted)
                .with_message("too many keys have a budget in use; raise the capacity")
        })
    }

    fn in_memory(&self, key: &str, limits: &Values, period: Duration) -> Option<Arc<Ledger>> {
        let expired = |ledger: &Ledger| ledger.started.elapsed() >= period;
        let worth = |ledger: &Ledger| {
            let mut accounts = Limit::ALL.iter().filter_map(|what| ledger.account(*what));
            let untouched = accounts.all(|account| account.spent() == 0);
            if untouched { Worth::Nothing } else { Worth::Keep }
        };

        let mut by_age = lock(&self.by_age);
        let is_over = |it: &mut (_, Weak<Ledger>)| it.1.upgrade().is_none_or(|it| expired(&it));
        while let Some((key, _)) = by_age.pop_front_if(is_over) {
            self.ledgers.remove_if(&key, expired);
        }
        if by_age.len() / 2 > self.capacity {
            by_age.retain(|(_, ledger)| ledger.strong_count() > 0);
        }
        let create = || {
            let Budget(ledger) = limits.start();
            by_age.push_back((key.to_owned(), Arc::downgrade(&ledger)));
            ledger
        };
        self.ledgers.get(key, worth, create)
    }
}
