//! How a retry layer waits for a breaker that has refused its call.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use tokio::time::{Instant, sleep_until};

use super::BreakerHandle;
use crate::call::{Line, Wait};

impl Line for BreakerHandle {
    fn wait(&self, leaves_at: Instant) -> Wait {
        Box::pin(self.clone().wait_in_line(leaves_at))
    }
}

/// A place in a paused backend's line, which is given up if it is dropped before its turn.
struct Place<'a> {
    breaker: &'a BreakerHandle,
    number: u64,
    joined: Instant,
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let now = Instant::now();
        let (number, waited) = (self.number, now - self.joined);
        self.breaker.circuit().update(|machine| machine.throttle.leave_line(number, waited, now));
    }
}

impl BreakerHandle {
    async fn wait_in_line(self, leaves_at: Instant) {
        let number = self.circuit().update(|machine| machine.throttle.join_line());
        let place = Place { breaker: &self, number, joined: Instant::now() };
        let mut timer = pin!(sleep_until(leaves_at));
        poll_fn(|cx| {
            loop {
                let now = Instant::now();
                let (turn, poll_at) = self
                    .circuit()
                    .update(|machine| machine.throttle.poll_turn(place.number, cx.waker(), now));
                if turn.is_ready() || now >= leaves_at {
                    return Poll::Ready(());
                }
                timer.as_mut().reset(poll_at.map_or(leaves_at, |at| at.min(leaves_at)));
                std::task::ready!(timer.as_mut().poll(cx));
            }
        })
        .await;
    }
}
