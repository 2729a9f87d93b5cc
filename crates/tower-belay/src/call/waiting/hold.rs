use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

use super::line::{Line, Place, STALLED};
use crate::call::{OwnTime, Run, Terms};

/// A call that was refused a moment ago waits at least this long, so that it cannot spin.
const TICK: Duration = Duration::from_millis(1);

/// What one call waits for at one backend.
pub(crate) trait Door: Send + Sync {
    fn line(&self) -> &Line;

    /// When the call can go, or `None` if something has to happen first.
    fn opens_at(&self, now: Instant) -> Option<Instant>;
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reason {
    /// The backend is down.
    Outage,
    /// It would take the call, but another backend is likely to do better.
    Diverted,
    /// It has asked everybody to stay away.
    Paused,
    /// It has been seen to take no more than it is getting.
    Paced,
    /// The call would break a limit that was set, or that the backend has announced.
    Full,
    /// The call's own wait between its attempts.
    Backoff,
}

/// Why a call cannot go to a backend yet, and how to wait until it can.
#[derive(Clone)]
pub(crate) struct Holdup {
    pub(crate) reason: Reason,
    /// When the wait ends, whether or not the door has opened.
    pub(crate) ends: Instant,
    /// Calls that have waited longer go first.
    pub(crate) since: Instant,
    pub(crate) run: u64,
    pub(crate) tokens: u64,
    pub(crate) door: Option<Arc<dyn Door>>,
}

impl Holdup {
    /// For the attempt that is being polled.
    pub(crate) fn new(reason: Reason, ends: Instant, door: Option<Arc<dyn Door>>) -> Self {
        let since = Terms::current().waiting_since(Instant::now());
        Self { reason, ends, since, run: Run::current_job(), tokens: 0, door }
    }

    /// Whether the backend is well, so that the wait is likely to pay.
    pub(crate) fn is_promising(&self) -> bool {
        !matches!(self.reason, Reason::Outage | Reason::Diverted)
    }

    fn line(&self) -> Option<&Line> {
        // A call that prefers another backend must not stand in the way of one that has no other.
        self.door.as_ref().filter(|_| self.reason != Reason::Diverted).map(|door| door.line())
    }

    /// When to look again, or `now` to go.
    fn look(&self, place: Option<Place>, cx: &Context<'_>, now: Instant) -> Instant {
        let Some(door) = &self.door else { return self.ends };
        let Some(place) = place else { return door.opens_at(now).unwrap_or(now + STALLED * 2) };
        let mut line = door.line().lock();
        match line.is_first(place, cx.waker()) {
            None => now,
            Some(false) if line.pass_stalled(now) => now + STALLED,
            Some(false) => now + (now - self.since).max(STALLED * 2),
            Some(true) => {
                drop(line);
                let opens = door.opens_at(now);
                door.line().lock().due = opens;
                opens.unwrap_or(self.ends)
            }
        }
    }
}

/// A call's places in the lines of its holds. They are given up when this is dropped.
pub(crate) struct Waiting {
    holds: Vec<(Holdup, Option<Place>)>,
    pub(crate) began: Instant,
    /// The hold that ended the wait, unless the caller has left.
    ended: Option<usize>,
    timer: Pin<Box<Sleep>>,
    _own_time: OwnTime,
}

impl Waiting {
    pub(crate) fn new(holds: impl IntoIterator<Item = Holdup>) -> Self {
        let join = |hold: Holdup| {
            let place = hold.line().map(|it| it.lock().join(hold.run, hold.since, hold.tokens));
            (hold, place)
        };
        let (holds, began) = (Vec::from_iter(holds.into_iter().map(join)), Instant::now());
        let ends = holds.iter().map(|(hold, _)| hold.ends).min().unwrap_or(began);
        let (timer, _own_time) = (Box::pin(sleep_until(ends)), OwnTime::until(ends));
        Self { holds, began, ended: None, timer, _own_time }
    }

    /// The position of the first hold to end. Drop this before the call is sent again.
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<usize> {
        loop {
            let (now, soonest) = (Instant::now(), self.began + TICK);
            let looks = self.holds.iter().enumerate().map(|(at, (hold, place))| {
                (hold.look(*place, cx, now).max(soonest).min(hold.ends), at)
            });
            let (next, at) = looks.min().unwrap_or((now, 0));
            if next <= now {
                self.ended = Some(at);
                return Poll::Ready(at);
            }
            self.timer.as_mut().reset(next);
            ready!(self.timer.as_mut().poll(cx));
        }
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        let now = Instant::now();
        for (at, (hold, place)) in self.holds.iter().enumerate() {
            let Some((line, place)) = hold.line().zip(*place) else { continue };
            let mut line = line.lock();
            line.leave(place, self.ended == Some(at), now);
            if self.ended.is_none() && matches!(hold.reason, Reason::Paced | Reason::Paused) {
                line.note_loss(now - hold.since, now);
            }
        }
    }
}
