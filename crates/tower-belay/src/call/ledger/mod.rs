//! Budgets: their limits, and what has been reserved and spent against them.

mod account;
mod budget;
mod in_flight;
mod keyed;
mod limits;
mod payers;
mod periodic;
mod repeats;
mod store;
#[cfg(test)]
mod tests;

pub use self::budget::Budget;
pub(crate) use self::in_flight::Amounts;
pub use self::keyed::KeyedBudgets;
pub use self::limits::Limits;
pub(crate) use self::payers::{Funding, Left, Payers};
pub use self::store::{BudgetStore, Claim};
use crate::sync;
