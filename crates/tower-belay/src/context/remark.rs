use std::cell::Cell;

use super::Unsettled;

// Both are set only within one poll, so they need not follow a task between threads.
thread_local! {
    static LISTENERS: Cell<u32> = const { Cell::new(0) };
    static LATEST: Cell<Option<Remark>> = const { Cell::new(None) };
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

/// Puts back what the listener above had heard, even after a panic.
struct Listening(Option<Remark>);

impl Drop for Listening {
    #[inline]
    fn drop(&mut self) {
        LISTENERS.set(LISTENERS.get() - 1);
        _ = LATEST.try_with(|latest| latest.set(self.0.take()));
    }
}

impl Remark {
    pub(crate) fn make(self) {
        // With nobody listening, there is nobody who needs to know.
        if LISTENERS.get() > 0 {
            LATEST.set(Some(self));
        }
    }

    #[inline]
    pub(crate) fn listen<R>(poll: impl FnOnce() -> R) -> (R, Option<Remark>) {
        LISTENERS.set(LISTENERS.get() + 1);
        let _listening = Listening(LATEST.take());
        let result = poll();
        // A stream that is over already was read by a handler in between; it is not the response.
        (
            result,
            LATEST.take().filter(|remark| !matches!(remark, Self::Unsettled(it) if it.is_over())),
        )
    }
}
