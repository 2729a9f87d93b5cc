//! What an attempt is expected to cost, and how that is held and settled.

mod meter;
mod nesting;
mod reservation;

pub use self::meter::Meter;
pub(crate) use self::meter::UsageFn;
pub(crate) use self::nesting::{Held, Outer};
pub use self::reservation::Charge;
pub(crate) use self::reservation::{Order, Reservation};
