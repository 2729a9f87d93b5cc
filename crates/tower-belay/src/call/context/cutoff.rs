use std::future::poll_fn;
use std::pin::pin;
use std::time::Duration;

use tokio::time::Instant;

use super::{Clock, ambient};
use crate::util::{after, earliest};

/// When a timeout further out will drop the call. Unlike a deadline, it shortens no timeout inside:
/// it only lets a fallback start its backup in time.
#[derive(Clone, Copy, Default)]
pub(crate) enum Cutoff {
    #[default]
    Never,
    /// For a timeout that has not read the clock yet.
    In(Duration),
    At(Instant),
}

impl Cutoff {
    /// The nearest cutoff that is still to come.
    #[inline]
    pub(crate) fn current() -> Option<Instant> {
        ambient::get(|it| &it.cutoff).instant()
    }

    /// The same, counting a default timeout that nothing inside it has paused.
    #[inline]
    pub(crate) fn of_any_timeout() -> Option<Instant> {
        earliest(Self::current(), Clock::soft_end())
    }

    /// One that does not depend on when it is read.
    pub(super) fn fixed(self) -> Self {
        match self {
            Self::In(limit) => Self::At(after(Instant::now(), limit)),
            fixed => fixed,
        }
    }

    #[inline]
    pub(super) fn instant(self) -> Option<Instant> {
        match self {
            Self::Never => None,
            Self::In(limit) => Some(after(Instant::now(), limit)),
            Self::At(end) => (end > Instant::now()).then_some(end),
        }
    }

    #[inline]
    pub(crate) fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        let nearest = match Self::current() {
            None => self,
            outer => earliest(outer, self.instant()).map_or(Self::Never, Self::At),
        };
        ambient::show(|it| &it.cutoff, nearest, work)
    }
}

/// Tells the layers inside `work` that a timeout of your own will drop it at `end`, so that a
/// fallback starts its backup in time. A [`TimeoutLayer`](crate::TimeoutLayer) does this itself.
pub async fn expiring_at<F: Future>(end: Instant, work: F) -> F::Output {
    let mut work = pin!(work);
    poll_fn(|cx| Cutoff::At(end).enter(|| work.as_mut().poll(cx))).await
}
