//! What passes between layers without touching the request or the response.
//!
//! A [`Run`] is a tokio task-local. Everything else is in one [`ambient`] record, which a layer
//! fills in while it polls the layers inside it.

pub(crate) mod ambient;
mod attempt;
mod counter;
mod cutoff;
mod effects;
mod exemption;
mod note;
mod run;
mod settlement;

pub(crate) use self::ambient::Dropping;
pub use self::attempt::Attempt;
pub(crate) use self::attempt::AttemptContext;
pub(crate) use self::counter::Counter;
pub(crate) use self::cutoff::Cutoff;
pub use self::cutoff::expiring_at;
pub(crate) use self::effects::Effects;
pub use self::effects::deduplicated;
pub(crate) use self::exemption::Exemptions;
pub use self::exemption::exempt;
pub(crate) use self::note::{Listener, ResponseNote};
pub use self::run::{Run, Scope};
pub use self::settlement::Settlement;
pub(crate) use self::settlement::{Ending, Party, Unsettled};
