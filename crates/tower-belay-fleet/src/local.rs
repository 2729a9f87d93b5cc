//! Budgets of one process, which outlast a change of limits and, with a file, a restart.

use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use crate::book::Book;
use crate::budget::{BudgetBuilder, Home};
use crate::period::Period;

/// Keeps the spending of named budgets for one process. Clones share it.
///
/// Budgets of the same name share their spending, so building one again changes its limits and
/// forgets nothing. What has no limit is counted too.
///
/// ```no_run
/// use tower_belay_fleet::{LocalBudgets, Period};
///
/// let budgets = LocalBudgets::open("spend.json")?;
/// let today = budgets.budget("acme", Period::Day).max_tokens(5_000_000).build()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct LocalBudgets(Arc<Book>);

impl LocalBudgets {
    /// With no file. Periods count from now, and a month is 30 days.
    pub fn in_memory() -> Self {
        Self(Arc::new(Book::new()))
    }

    /// Keeps spending in the file at `path`, which is made if it is missing. Periods follow the calendar.
    ///
    /// A call is sent only once the file covers what it is likely to use. The file runs ahead by a hundredth of each limit
    /// while calls are being made, so a crash can count that much too many.
    /// A file that is damaged, newer or in use is refused, and left as it is.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        let budgets = Self::in_memory();
        budgets.keep_in(path).map(|()| budgets)
    }

    /// From now on, it is as if it had been [opened](Self::open) at `path`, and what it has spent is
    /// added to what the file holds. It does nothing if there is a file already.
    pub fn keep_in(&self, path: impl AsRef<Path>) -> io::Result<()> {
        self.0.keep_in(path.as_ref())
    }

    /// The budget called `name`. It has no leases, so it ignores `chunks` and `fail_open`.
    pub fn budget(&self, name: &str, period: Period) -> BudgetBuilder {
        BudgetBuilder::new(Home::Local(self.0.clone()), name, period)
    }

    /// Writes exactly what has been spent and reserved. Call it before exiting.
    pub fn save(&self) -> io::Result<()> {
        self.0.save(false)
    }

    /// Why the file cannot be written, if it cannot. Calls that it does not cover are then refused.
    pub fn trouble(&self) -> Option<String> {
        self.0.trouble()
    }
}

impl fmt::Debug for LocalBudgets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LocalBudgets").finish_non_exhaustive()
    }
}
