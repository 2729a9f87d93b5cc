use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;

thread_local! {
    /// Set only between a pending poll of exempt work and the timeout that is polling it.
    static EXEMPT: Cell<bool> = const { Cell::new(false) };
}

/// Keeps the nearest timeout from firing during `work`, which must keep time for itself.
///
/// A timeout ends at a stream's first content. This is for a backend that goes on to read the rest
/// of the stream before it returns.
pub async fn exempt<F: Future>(work: F) -> F::Output {
    let mut work = pin!(work);
    poll_fn(|cx| {
        let poll = work.as_mut().poll(cx);
        EXEMPT.set(poll.is_pending());
        poll
    })
    .await
}

/// Polls, and says whether what is pending is exempt.
#[inline]
pub(super) fn notice<R>(poll: impl FnOnce() -> R) -> (R, bool) {
    let outer = EXEMPT.replace(false);
    (poll(), EXEMPT.replace(outer))
}
