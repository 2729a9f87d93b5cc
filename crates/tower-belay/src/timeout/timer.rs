use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use pin_project_lite::pin_project;
use tokio::time::{Instant, Sleep, sleep_until};

use crate::context::{AttemptContext, Dropping};
use crate::util::after;
use crate::{Delivery, Failure, Kind, Limit, Run};

pin_project! {
    /// Resolves to the failure of an attempt whose time is up.
    pub(super) struct Timer {
        #[pin]
        sleep: Sleep,
        // The attempt's whole allowance, after shortening.
        allowed: Duration,
        run_ends_first: bool,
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
        let own_end = after(now, limit.saturating_sub(already_waited));
        let end =
            AttemptContext::current().deadline().map_or(own_end, |deadline| deadline.min(own_end));
        Self {
            sleep: sleep_until(end),
            allowed: (end - now) + already_waited,
            run_ends_first: Run::current_deadline() == Some(end),
        }
    }

    #[inline]
    pub(super) fn end(&self) -> Instant {
        self.sleep.deadline()
    }

    pub(super) fn elapsed(&self) -> Duration {
        self.allowed.saturating_sub(self.sleep.deadline() - Instant::now())
    }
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
