//! What is known of one backend: whether it is failing, and whether it has asked for a pause.

mod circuit;
mod evidence;
mod handle;
mod hold;
mod last_resort;
mod machine;
mod news;
mod permit;
mod policy;
#[cfg(test)]
mod tests;
mod throttle;

pub use self::handle::{BreakerHandle, State};
pub use self::news::News;
pub(crate) use self::permit::Permit;
pub use self::policy::{BreakerPolicy, BreakerPolicyBuilder, Verdict};
use crate::sync;
