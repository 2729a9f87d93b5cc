use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::handle::Ledger;
use super::limits::Values;
use super::{Budget, Limit, Limits};
use crate::keyed::{Keyed, Worth};
use crate::setting::require;
use crate::util::lock;
use crate::{Failure, InvalidSetting, Kind};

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
    limits: Values,
    period: Duration,
    capacity: usize,
    ledgers: Arc<Keyed<Ledger>>,
    /// Oldest first, which is the order in which they expire.
    by_age: Arc<Mutex<VecDeque<(String, Weak<Ledger>)>>>,
}

opaque_debug!(KeyedBudgets);

impl KeyedBudgets {
    /// Gives each of up to `capacity` keys these `limits`, afresh every `period`.
    pub fn new(
        limits: Limits<Budget>,
        period: Duration,
        capacity: usize,
    ) -> Result<Self, InvalidSetting> {
        limits.build()?;
        require(!period.is_zero(), "period", "must be longer than zero")?;
        require(capacity >= 1, "capacity", "must be at least 1")?;
        let (ledgers, by_age) = (Arc::new(Keyed::new(capacity)), Arc::default());
        Ok(Self { limits: limits.values, period, capacity, ledgers, by_age })
    }

    /// The budget of `key` for the current period.
    pub fn get(&self, key: &str) -> Result<Budget, Failure> {
        let expired = |ledger: &Ledger| ledger.started.elapsed() >= self.period;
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
            let Budget(ledger) = self.limits.start();
            by_age.push_back((key.to_owned(), Arc::downgrade(&ledger)));
            ledger
        };
        self.ledgers.get(key, worth, create).map(Budget).ok_or_else(|| {
            Failure::new(Kind::BudgetExhausted)
                .with_message("too many keys have a budget in use; raise the capacity")
        })
    }
}
