//! What is known of one backend: whether it is down, slow or short of room.
//!
//! [`Record`](record::Record) holds the rules, and is told the time. A [`BreakerHandle`] shares it
//! between calls, beside the line in which they wait.

mod attempt;
mod circuit;
mod classic;
mod evidence;
mod handle;
mod limit;
mod load;
mod news;
mod occupancy;
mod outage;
mod permit;
mod policy;
mod record;
mod refusal;
#[cfg(test)]
mod tests;
mod times;
mod timing;

pub use self::handle::{BreakerHandle, State};
pub use self::news::BreakerChanges;
pub(crate) use self::permit::Permit;
pub use self::policy::{BreakerPolicy, BreakerPolicyBuilder, Verdict};
pub(crate) use self::times::Times;
use crate::sync;
