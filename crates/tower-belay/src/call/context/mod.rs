//! What passes between layers without touching the request or the response.

pub(super) mod ambient;
mod clock;
mod cutoff;
mod dropping;
mod note;
mod signs;
mod terms;

pub(crate) use self::clock::Clock;
pub use self::clock::{OwnTime, exempt};
pub(crate) use self::cutoff::Cutoff;
pub use self::cutoff::expiring_at;
pub(crate) use self::dropping::Dropping;
pub(super) use self::dropping::Exposure;
pub(crate) use self::note::{Listener, ResponseNote};
pub(crate) use self::signs::Signs;
pub use self::terms::Attempt;
pub(crate) use self::terms::{Alternative, Terms};
