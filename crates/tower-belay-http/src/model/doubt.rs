//! The rules that every guard against repeating a request in doubt shares.

use std::time::Duration;

use tower_belay::{Delivery, Failure, Kind};

pub(crate) const MOST_DOUBTS: usize = 100_000;

/// Equal requests that are meant to run side by side, as in one turn of a model, arrive within this time.
pub(crate) const TOGETHER: Duration = Duration::from_secs(1);

/// How long to wait for the end of an equal request that has been under way for `age`.
///
/// A caller's retry can arrive before the news that it has hung up on its first try. The wait is
/// brief, and shorter if the other has only just begun, so equal requests can still overlap.
pub(crate) fn patience(age: Duration) -> Duration {
    age.min(TOGETHER)
}

/// Forgetting a doubt could repeat its effect, so a new request is refused instead.
pub(crate) fn too_many() -> Failure {
    let full = Failure::new(Kind::Overloaded).with_message("too many requests are in doubt");
    full.with_delivery(Delivery::NotSent)
}
