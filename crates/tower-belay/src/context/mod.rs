//! Ambient state: what passes between layers without touching the request or the response.
//!
//! A [`Run`] and an [`Attempt`] travel down. A [`Remark`] travels up.

mod attempt;
mod remark;
mod run;
mod settlement;

pub use self::attempt::Attempt;
pub(crate) use self::attempt::Frame;
pub(crate) use self::remark::Remark;
pub use self::run::{Run, Scope};
pub use self::settlement::Settlement;
pub(crate) use self::settlement::{Ending, Unsettled};
