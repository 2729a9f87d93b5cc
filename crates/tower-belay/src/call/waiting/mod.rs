//! How a call waits for a backend that cannot take it yet.
//!
//! A backend's layers refuse such a call with a [`Holdup`]. The layer that knows the call's other
//! choices then waits for the first of its holds to end, and sends the call again.

mod hold;
mod line;

pub(crate) use self::hold::{Door, Holdup, Reason, Waiting};
pub(crate) use self::line::Line;
