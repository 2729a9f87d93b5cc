//! Budgets that hold across the fleet, through prepaid leases.

mod lease;
mod pool;
mod watch;

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;
use tower_belay::budget::KeyedBudgets;
use tower_belay::{Budget, InvalidSetting, Limit};

use self::lease::{LARGEST, Lease};
use self::pool::{Account, Leases};
pub(crate) use self::watch::Notice;
use crate::fleet::Node;
use crate::local::Book;

/// When a shared budget starts again, in UTC. A fleet goes by Redis's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Period {
    /// At midnight.
    Day,
    /// On the first of each month.
    Month,
    /// At each multiple of this since the Unix epoch. From a second to ten years.
    Every(Duration),
    /// Never.
    Forever,
}

impl Period {
    /// As Redis's keys and the lease script have it.
    fn name(self) -> String {
        match self {
            Self::Day => "86400000".into(),
            Self::Month => "month".into(),
            Self::Forever => "forever".into(),
            Self::Every(length) => length.as_millis().to_string(),
        }
    }
}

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
    name: String,
    period: Period,
    limits: [(Limit, Option<u64>); 3],
    chunks: u64,
    fails_open: bool,
    money_unit: u64,
    replaces_other_periods: bool,
}

impl BudgetBuilder {
    pub(crate) fn new(home: Home, name: &str, period: Period) -> Self {
        let limits = [Limit::Calls, Limit::Tokens, Limit::Money].map(|what| (what, None));
        Self {
            home,
            name: name.into(),
            period,
            limits,
            chunks: 20,
            fails_open: false,
            money_unit: 1,
            replaces_other_periods: false,
        }
    }

    /// Limits calls in each period.
    pub fn max_calls(mut self, calls: u64) -> Self {
        self.limits[0].1 = Some(calls);
        self
    }

    /// Limits tokens in each period.
    pub fn max_tokens(mut self, tokens: u64) -> Self {
        self.limits[1].1 = Some(tokens);
        self
    }

    /// Limits money in each period.
    pub fn max_money(mut self, money: u64) -> Self {
        self.limits[2].1 = Some(money);
        self
    }

    /// Says how many units of money make one of your currency, so that messages give sums in that.
    pub fn money_unit(self, money_unit: u64) -> Self {
        Self { money_unit, ..self }
    }

    /// Takes the place of any budget of the same name by the day, by the month or for ever, and counts
    /// what that has spent. Use it where a setting chooses the period. A local budget always does this.
    pub fn replace_other_periods(self) -> Self {
        Self { replaces_other_periods: true, ..self }
    }

    /// Leases at most one of this many parts of a limit at a time, unless one call needs more. More
    /// parts strand less at a crash, and take more round trips. Default: 20.
    pub fn chunks(self, chunks: u64) -> Self {
        Self { chunks, ..self }
    }

    /// Lets calls through while Redis is away and the lease is used up, which can overspend without
    /// bound. What they spend is recorded once Redis is back.
    pub fn fail_open(self) -> Self {
        Self { fails_open: true, ..self }
    }

    /// Gives each key, such as a tenant, a budget of its own with these limits. A key's budget is
    /// called `NAME/KEY`. This node keeps up to `capacity` of them open.
    pub fn keyed(self, capacity: usize) -> Result<KeyedBudgets, InvalidSetting> {
        self.check()?;
        KeyedBudgets::pooled(capacity, move |key| {
            let of_key = Self { name: format!("{}/{key}", self.name), ..self.clone() };
            of_key.build().expect("the settings were checked")
        })
    }

    fn check(&self) -> Result<(), InvalidSetting> {
        let largest = self.limits.iter().filter_map(|(_, limit)| *limit).max();
        if matches!(self.home, Home::Redis(_)) && largest.is_none_or(|limit| limit > LARGEST) {
            let why = "needs a limit on calls, tokens or money, of up to 2^50";
            return Err(InvalidSetting::new("budget", why));
        }
        if self.chunks == 0 {
            return Err(InvalidSetting::new("chunks", "must be at least 1"));
        }
        match self.period {
            Period::Every(length) if !(1..=3_660 * 86_400).contains(&length.as_secs()) => {
                Err(InvalidSetting::new("period", "must be from a second to ten years"))
            }
            _ => Ok(()),
        }
    }

    /// Checks the settings, and starts the task that leases for it.
    pub fn build(self) -> Result<Budget, InvalidSetting> {
        self.check()?;
        let Self {
            home,
            name,
            period,
            limits,
            chunks,
            fails_open,
            money_unit,
            replaces_other_periods,
        } = self;
        let budget = Budget::builder().money_unit(money_unit);
        let node = match home {
            Home::Redis(node) => node,
            Home::Local(book) => {
                return budget.pool(book.pool(&name, period, limits.map(|(_, it)| it))).build();
            }
        };
        let limits = limits.into_iter().filter_map(|(what, limit)| Some((what, limit?)));
        let others = [Period::Day, Period::Month, Period::Forever].into_iter();
        let others = others.filter(|it| replaces_other_periods && it.name() != period.name());
        let closing = node.stopping.child_token();
        let start = |(what, limit)| {
            let key = |family, period: Period| {
                node.link.key(family, &format!("{what}:{}:{name}", period.name()))
            };
            let own = [key("budget", period), key("unspent", period)];
            let account = Arc::new(Account {
                keys: own.into_iter().chain(others.clone().map(|it| key("budget", it))).collect(),
                state: Mutex::new((
                    Lease::new(limit, limit / chunks, fails_open, Instant::now()),
                    Vec::new(),
                )),
                period: period.name(),
                low: Notify::new(),
                closing: closing.clone(),
                what,
                limit,
            });
            node.tasks.spawn(account.clone().keep_topped_up(node.clone()));
            account
        };
        let accounts = limits.map(start).collect();
        budget.pool(Arc::new(Leases { accounts, _open: closing.drop_guard() })).build()
    }
}

impl fmt::Debug for BudgetBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BudgetBuilder").field("name", &self.name).finish_non_exhaustive()
    }
}
