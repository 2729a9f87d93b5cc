//! What every layer knows about a call: its run, its attempts, and where to report.

mod attempts;
mod context;
mod effect;
pub mod event;
mod ledger;
mod order;
mod quality;
mod run;
mod sending;
mod settlement;
mod spending;
mod waiting;
mod watch;

pub(crate) use self::attempts::{
    AnyTurn, BoxTurn, Ended, Failed, Overdue, Race, Remark, Setback, Spent, Tally, Turn,
    backend_id, note_cut, note_unanswered,
};
pub use self::attempts::{Attempts, deduplicated};
pub(crate) use self::context::{
    Alternative, Clock, Cutoff, Dropping, Listener, ResponseNote, Signs, Terms,
};
pub use self::context::{Attempt, OwnTime, exempt, expiring_at};
pub use self::effect::{Effect, EffectOf};
pub use self::event::Events;
pub(crate) use self::event::WarnOnce;
pub(crate) use self::ledger::{Amounts, Funding, Left, Payers};
pub use self::ledger::{Budget, BudgetStore, Claim, KeyedBudgets, Limits};
pub(crate) use self::order::Roles;
pub use self::quality::Quality;
pub use self::run::{Run, Scope};
pub(crate) use self::sending::{
    Deferred, POLLED_AFTER_END, Readiness, declare_lazy, has_it_first_hand, is_lazy, take_ready,
};
pub use self::settlement::{Ending, Settlement};
pub(crate) use self::settlement::{Party, Unsettled};
pub use self::spending::{Charge, Meter, OutputLimit};
pub(crate) use self::spending::{Held, Order, Outer, Reservation, Setting, Standing, UsageFn};
pub(crate) use self::waiting::{Door, Holdup, Line, Reason, Waiting};
pub(crate) use self::watch::Watch;
