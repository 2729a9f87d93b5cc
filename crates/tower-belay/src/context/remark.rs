use std::cell::Cell;

use super::Unsettled;

tokio::task_local! {
    static LATEST: Cell<Option<Remark>>;
}

/// A fact about a successful response that outer layers cannot read from its type.
///
/// It is made in the poll that returns the response, and reaches the nearest layer that listens.
pub(crate) enum Remark {
    /// The response is still arriving, and may yet fail.
    Unsettled(Unsettled),
    /// The response is a fallback's default.
    Defaulted,
}

impl Remark {
    pub(crate) fn make(self) {
        // With nobody listening, there is nobody who needs to know.
        _ = LATEST.try_with(|latest| latest.set(Some(self)));
    }

    pub(crate) fn listen<R>(poll: impl FnOnce() -> R) -> (R, Option<Remark>) {
        let (result, remark) =
            LATEST.sync_scope(Cell::new(None), || (poll(), LATEST.with(Cell::take)));
        // A stream that is over already was read by a handler in between; it is not the response.
        (result, remark.filter(|remark| !matches!(remark, Self::Unsettled(it) if it.is_over())))
    }
}
