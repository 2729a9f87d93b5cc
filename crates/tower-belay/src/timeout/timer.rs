use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use pin_project_lite::pin_project;
use tokio::time::{Instant, Sleep, sleep_until};

use crate::call::{Dropping, OwnTime, Run, Terms};
use crate::failure::{Delivery, Failure, Kind};
use crate::util::after;

pin_project! {
    /// Resolves when an attempt's time is up, or its deadline.
    pub(super) struct Timer {
        #[pin]
        sleep: Sleep,
        started: Instant,
        own_time: OwnTime,
    }

    impl PinnedDrop for Timer {
        fn drop(_this: Pin<&mut Self>) {
            Dropping::note_timeout();
        }
    }
}

impl Timer {
    #[inline]
    pub(super) fn start(limit: Duration) -> Self {
        let started = Instant::now();
        let end = end_after(started, limit);
        let own_time = if limit == Duration::MAX { OwnTime::NONE } else { OwnTime::until(end) };
        Self { sleep: sleep_until(end), started, own_time }
    }

    /// Sets it again for `more` from now, and says whether the deadline leaves any room for that.
    pub(super) fn extend(self: Pin<&mut Self>, now: Instant, more: Duration) -> bool {
        let (this, end) = (self.project(), end_after(now, more));
        this.sleep.reset(end);
        *this.own_time = OwnTime::until(end);
        now < end
    }

    #[inline]
    pub(super) fn end(&self) -> Instant {
        self.sleep.deadline()
    }

    pub(super) fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    /// The failure of an attempt that had `limit`, after it had `waited` to be sent.
    #[cold]
    pub(super) fn failure(&self, limit: Duration, waited: Duration) -> Failure {
        if Run::current_deadline() == Some(self.end()) {
            return Failure::cut_off_at_deadline();
        }
        let allowed = (self.end() - self.started).min(limit) + waited;
        let failure = Failure::new(Kind::Timeout).with_message(format!("no answer in {allowed:?}"));
        failure.with_delivery(Delivery::PossiblyExecuted)
    }
}

/// When `limit` or the deadline is over.
#[inline]
fn end_after(now: Instant, limit: Duration) -> Instant {
    Terms::current_deadline().map_or_else(|| after(now, limit), |end| end.min(after(now, limit)))
}

impl Future for Timer {
    type Output = ();

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.project().sleep.poll(cx)
    }
}
