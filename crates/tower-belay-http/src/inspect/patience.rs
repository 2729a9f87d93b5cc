//! The time limits on a response once it has shown life.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};
use tower_belay::timeout::OwnTime;
use tower_belay::{Delivery, Failure, Kind, Run};

use super::reader::Reader;
use crate::model::Stage;

pub(super) struct Patience {
    idle_timeout: Duration,
    content_timeout: Duration,
    /// Owned here, because the run is out of scope by the time that a live body is read.
    deadline: Option<Instant>,
    /// When the wait for the next bytes began. Time that the caller takes is not counted.
    waiting_since: Option<Instant>,
    /// The reader's count of steps, and the time spent waiting since it last changed.
    steps: Option<u64>,
    without_content: Duration,
    /// Set again only when it fires or is too late, which is far rarer than an event.
    timer: Option<Pin<Box<Sleep>>>,
    /// A handler that reads a live body is waiting on these limits, and not using its own time.
    pub(super) is_live: bool,
    own_time: Option<OwnTime>,
}

impl Patience {
    pub(super) fn new(idle_timeout: Duration, content_timeout: Duration) -> Self {
        Self {
            idle_timeout,
            content_timeout,
            deadline: Run::current().and_then(|run| run.deadline()),
            waiting_since: None,
            steps: None,
            without_content: Duration::ZERO,
            timer: None,
            is_live: false,
            own_time: None,
        }
    }

    pub(super) fn set_idle_timeout(&mut self, idle_timeout: Duration) {
        self.idle_timeout = idle_timeout;
    }

    /// Polls `source` for the next bytes, for as long as the limits allow.
    pub(super) fn wait<T>(
        &mut self,
        reader: &dyn Reader,
        cx: &mut Context<'_>,
        source: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<Result<T, Failure>> {
        let now = Instant::now();
        self.own_time = None;
        let since = *self.waiting_since.get_or_insert(now);
        if std::mem::replace(&mut self.steps, reader.steps()) != self.steps {
            self.without_content = Duration::ZERO;
        }
        // Until then, silence is the business of the first-token and attempt timeouts.
        let is_alive = reader.stage() > Stage::Opening;
        let content_left = self.content_timeout.saturating_sub(self.without_content);
        let no_content =
            since.checked_add(content_left).filter(|_| is_alive && self.steps.is_some());
        let silent =
            since.checked_add(self.idle_timeout).filter(|_| is_alive && !reader.is_thinking());

        // A flood of keep-alives is always ready, and must still run out of time.
        let is_over = [self.deadline, no_content].into_iter().flatten().any(|end| end <= since);
        if !is_over && let Poll::Ready(bytes) = source(cx) {
            (self.waiting_since, self.without_content) =
                (None, self.without_content + (now - since));
            return Poll::Ready(Ok(bytes));
        }
        let Some(end) = [self.deadline, no_content, silent].into_iter().flatten().min() else {
            return Poll::Pending;
        };
        if now < end && self.poll_until(end, cx).is_pending() {
            self.own_time =
                (self.is_live && no_content.or(silent).is_some()).then(|| OwnTime::until(end));
            return Poll::Pending;
        }
        let timeout = |what: &str, limit| {
            Failure::new(Kind::Timeout).with_message(format!("{what} {limit:?}"))
        };
        Poll::Ready(Err(match Some(end) {
            end if end == self.deadline => {
                Failure::new(Kind::DeadlineExceeded).with_delivery(Delivery::PossiblyExecuted)
            }
            end if end == silent => timeout("silent for", self.idle_timeout),
            _ => timeout("no content for", self.content_timeout),
        }))
    }

    fn poll_until(&mut self, end: Instant, cx: &mut Context<'_>) -> Poll<()> {
        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(end)));
        if timer.deadline() > end {
            timer.as_mut().reset(end);
        }
        ready!(timer.as_mut().poll(cx));
        timer.as_mut().reset(end);
        timer.as_mut().poll(cx)
    }
}
