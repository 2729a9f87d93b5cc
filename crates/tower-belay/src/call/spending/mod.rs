//! What an attempt is expected to cost, and how that is held and settled.

mod experience;
mod meter;
mod nesting;
mod order;
mod output;
mod reservation;

pub use self::meter::Meter;
pub(crate) use self::meter::UsageFn;
pub(crate) use self::nesting::{Held, Outer};
pub(crate) use self::order::{Order, Setting};
pub use self::output::OutputLimit;
pub(crate) use self::output::Standing;
pub use self::reservation::Charge;
pub(crate) use self::reservation::Reservation;
