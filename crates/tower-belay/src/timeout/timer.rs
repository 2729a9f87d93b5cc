use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use pin_project_lite::pin_project;
use tokio::time::{Instant, Sleep, sleep_until};

use crate::call::{Dropping, OwnTime, Run, Terms};
use crate::failure::{Delivery, Failure, Kind, Limit};
use crate::util::after;

pin_project! {
    /// Resolves to the failure of an attempt whose time is up.
    pub(super) struct Timer {
        #[pin]
        sleep: Sleep,
        // The attempt's whole allowance, after shortening.
        allowed: Duration,
        run_ends_first: bool,
        own_time: Option<OwnTime>,
    }

    impl PinnedDrop for Timer {
        fn drop(_this: Pin<&mut Self>) {
            Dropping::note(|it| it.had_timeout = true);
        }
    }
}

impl Timer {
    #[inline]
    pub(super) fn start(limit: Duration, already_waited: Duration) -> Self {
        let now = Instant::now();
        let (end, run_ends_first) = end_after(now, limit);
        Self {
            sleep: sleep_until(end),
            allowed: (end - now) + already_waited,
            run_ends_first,
            own_time: (limit != Duration::MAX).then(OwnTime::begin),
        }
    }

    /// Sets it again for `more` from now, and says whether the deadline leaves any room for that.
    pub(super) fn extend(self: Pin<&mut Self>, now: Instant, more: Duration) -> bool {
        let (this, (end, run_ends_first)) = (self.project(), end_after(now, more));
        this.sleep.reset(end);
        *this.run_ends_first = run_ends_first;
        now < end
    }

    #[inline]
    pub(super) fn end(&self) -> Instant {
        self.sleep.deadline()
    }

    pub(super) fn elapsed(&self) -> Duration {
        self.allowed.saturating_sub(self.sleep.deadline() - Instant::now())
    }
}

/// When `limit` or the deadline is over, and whether that is the run's.
#[inline]
fn end_after(now: Instant, limit: Duration) -> (Instant, bool) {
    let (own_end, of_run) = (after(now, limit), Run::current_deadline());
    let end = [of_run, Terms::current().time_limit].into_iter().flatten().fold(own_end, Ord::min);
    (end, of_run == Some(end))
}

impl Future for Timer {
    type Output = Failure;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Failure> {
        let this = self.project();
        ready!(this.sleep.poll(cx));
        let failure = if *this.run_ends_first {
            Limit::Time.reached().edit(|facts| facts.attempts = 1)
        } else {
            Failure::new(Kind::Timeout).with_message(format!("no answer in {:?}", this.allowed))
        };
        Poll::Ready(failure.with_delivery(Delivery::PossiblyExecuted))
    }
}
