//! Builds a budget whose spending is kept on Redis or in this process's book.

use std::fmt;
use std::sync::Arc;

use tower_belay::budget::KeyedBudgets;
use tower_belay::{Budget, InvalidSetting, Limit};

use crate::book::Book;
use crate::leases::{LARGEST, Leases, Terms};
use crate::node::Node;
use crate::period::Period;

/// Where a budget's spending is kept.
#[derive(Clone)]
pub(crate) enum Home {
    Redis(Arc<Node>),
    Local(Arc<Book>),
}

/// Builds a shared [`Budget`]. Every node should give the same limits.
#[derive(Clone)]
#[must_use]
pub struct BudgetBuilder {
    home: Home,
    terms: Terms,
    money_unit: u64,
}

impl BudgetBuilder {
    pub(crate) fn new(home: Home, name: &str, period: Period) -> Self {
        let limits = [Limit::Calls, Limit::Tokens, Limit::Money].map(|what| (what, None));
        let (name, fails_open, replaces_other_periods) = (name.into(), false, false);
        let terms = Terms { name, period, limits, chunks: 20, fails_open, replaces_other_periods };
        Self { home, terms, money_unit: 1 }
    }

    /// Limits calls in each period.
    pub fn max_calls(mut self, calls: u64) -> Self {
        self.terms.limits[0].1 = Some(calls);
        self
    }

    /// Limits tokens in each period.
    pub fn max_tokens(mut self, tokens: u64) -> Self {
        self.terms.limits[1].1 = Some(tokens);
        self
    }

    /// Limits money in each period.
    pub fn max_money(mut self, money: u64) -> Self {
        self.terms.limits[2].1 = Some(money);
        self
    }

    /// Says how many units of money make one of your currency, so that messages give sums in that.
    pub fn money_unit(self, money_unit: u64) -> Self {
        Self { money_unit, ..self }
    }

    /// Takes the place of any budget of the same name by the day, by the month or for ever, and counts
    /// what that has spent. Use it where a setting chooses the period. A local budget always does this.
    pub fn replace_other_periods(mut self) -> Self {
        self.terms.replaces_other_periods = true;
        self
    }

    /// Leases at most one of this many parts of a limit at a time, unless one call needs more. More
    /// parts strand less at a crash, and take more round trips. Default: 20.
    pub fn chunks(mut self, chunks: u64) -> Self {
        self.terms.chunks = chunks;
        self
    }

    /// Lets calls through while Redis is away and the lease is used up, which can overspend without
    /// bound. What they spend is recorded once Redis is back.
    pub fn fail_open(mut self) -> Self {
        self.terms.fails_open = true;
        self
    }

    /// Gives each key, such as a tenant, a budget of its own with these limits. A key's budget is
    /// called `NAME/KEY`. This node keeps up to `capacity` of them open.
    pub fn keyed(self, capacity: usize) -> Result<KeyedBudgets, InvalidSetting> {
        self.check()?;
        KeyedBudgets::stored(capacity, move |key| {
            let mut of_key = self.clone();
            of_key.terms.name = format!("{}/{key}", self.terms.name);
            of_key.build().expect("the settings were checked")
        })
    }

    fn check(&self) -> Result<(), InvalidSetting> {
        let largest = self.terms.limits.iter().filter_map(|(_, limit)| *limit).max();
        if matches!(self.home, Home::Redis(_)) && largest.is_none_or(|limit| limit > LARGEST) {
            let why = "needs a limit on calls, tokens or money, of up to 2^50";
            return Err(InvalidSetting::new("budget", why));
        }
        Budget::builder().money_unit(self.money_unit).build()?;
        if self.terms.chunks == 0 {
            return Err(InvalidSetting::new("chunks", "must be at least 1"));
        }
        match self.terms.period {
            Period::Every(length) if !(1..=3_660 * 86_400).contains(&length.as_secs()) => {
                Err(InvalidSetting::new("period", "must be from a second to ten years"))
            }
            _ => Ok(()),
        }
    }

    /// Checks the settings, and starts the task that leases for it.
    pub fn build(self) -> Result<Budget, InvalidSetting> {
        self.check()?;
        let Terms { ref name, period, limits, .. } = self.terms;
        let store = match self.home {
            Home::Redis(node) => Arc::new(Leases::start(&node, &self.terms)),
            Home::Local(book) => book.store(name, period, limits.map(|(_, it)| it)),
        };
        Budget::builder().money_unit(self.money_unit).store(store).build()
    }
}

impl fmt::Debug for BudgetBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BudgetBuilder").field("name", &self.terms.name).finish_non_exhaustive()
    }
}
