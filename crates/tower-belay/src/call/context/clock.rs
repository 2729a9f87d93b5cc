//! Lets work that keeps its own time hold up the nearest timeout.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use tokio::time::Instant;

use super::Cutoff;
use super::ambient::{self, Slot};
use crate::util::lock;

/// A timeout's view of the work inside it that keeps its own time.
#[derive(Default)]
pub(crate) struct Clock {
    inside: Slot<Inside>,
    /// When a timeout that pauses for such work ends, as things stand. Any other has `Never`.
    soft_end: Cutoff,
}

#[derive(Default)]
struct Inside {
    timekeepers: u32,
    paused_since: Option<Instant>,
    /// The pauses that the timeout has not yet made up for.
    paused: Duration,
    exempt: u32,
    exempt_ended: Option<Instant>,
    look: Option<Look>,
}

/// One poll in which a timeout looks for work that is not exempt.
struct Look {
    watched: Waker,
    real: Waker,
    exempt_met: u32,
}

impl Clock {
    pub(super) const NONE: Self = Self { inside: Slot::Unowned, soft_end: Cutoff::Never };

    #[inline]
    pub(crate) fn new() -> Self {
        Self { inside: Slot::Unused, soft_end: Cutoff::Never }
    }

    #[inline]
    pub(crate) fn lend<R>(&mut self, soft_end: Cutoff, poll: impl FnOnce() -> R) -> R {
        self.soft_end = soft_end;
        ambient::lend(|it| &it.clock, self, poll)
    }

    pub(super) fn share(&mut self) -> Self {
        Self { inside: self.inside.share(), soft_end: self.soft_end.fixed() }
    }

    /// When the nearest timeout will drop the call, if it can pause and has not.
    #[inline]
    pub(super) fn soft_end() -> Option<Instant> {
        ambient::with(
            |it| &it.clock,
            |clock| clock.soft_end.instant().filter(|_| clock.read(|it| it.timekeepers == 0)),
        )
    }

    /// Takes the time spent paused since it was last asked, and says whether that goes on.
    pub(crate) fn take_pause(&self, now: Instant) -> (Duration, bool) {
        self.read(|inside| {
            let current =
                inside.paused_since.as_mut().map(|since| now - std::mem::replace(since, now));
            (std::mem::take(&mut inside.paused) + current.unwrap_or_default(), current.is_some())
        })
    }

    pub(crate) fn has_exempt_work(&self) -> bool {
        self.read(|inside| inside.exempt > 0)
    }

    pub(crate) fn exempt_work_ended(&self) -> Option<Instant> {
        self.read(|inside| inside.exempt_ended)
    }

    /// Polls once more, and says whether anything other than exempt work is known to be pending.
    ///
    /// Whatever is pending keeps a clone of its waker. Exempt work is given the real one, so a clone
    /// of the watched one belongs to something else. But a task or a large `join_all` hands out
    /// wakers of its own, and exempt work behind one cannot be told from the rest.
    pub(crate) fn look_for_other_work<T>(
        &mut self,
        cx: &Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> (Poll<T>, bool) {
        let count = Arc::new(Watched(cx.waker().clone()));
        let watched = Waker::from(count.clone());
        let look = Look { watched: watched.clone(), real: cx.waker().clone(), exempt_met: 0 };
        self.read(|inside| inside.look = Some(look));
        let poll = self.lend(self.soft_end, || poll(&mut Context::from_waker(&watched)));
        let met_all =
            self.read(|it| it.look.take().is_some_and(|look| look.exempt_met == it.exempt));
        drop(watched);
        (poll, met_all && self.has_exempt_work() && Arc::strong_count(&count) > 1)
    }

    fn read<R>(&self, read: impl FnOnce(&mut Inside) -> R) -> R {
        match self.inside.used() {
            Some(inside) => read(&mut lock(inside)),
            None => read(&mut Inside::default()),
        }
    }
}

/// A waker whose clones can be counted.
struct Watched(Waker);

impl Wake for Watched {
    fn wake(self: Arc<Self>) {
        self.0.wake_by_ref();
    }
}

/// Stops the nearest [default timeout](crate::TimeoutLayer::pause_for_inner) for as long as it lives.
///
/// Hold one during a wait that has a limit of its own. This crate's layers do so themselves.
#[must_use = "the timeout runs again when this is dropped"]
pub struct OwnTime(Option<Arc<Mutex<Inside>>>);

opaque_debug!(OwnTime);

impl OwnTime {
    /// Call it in a future that the timeout is polling.
    #[inline]
    pub fn begin() -> Self {
        let open = |clock: &mut Clock| match clock.soft_end {
            Cutoff::Never => None,
            _ => clock.inside.open(),
        };
        let inside = ambient::with(|it| &it.clock, open);
        if let Some(mut inside) = inside.as_deref().map(lock) {
            inside.timekeepers += 1;
            inside.paused_since.get_or_insert_with(Instant::now);
        }
        Self(inside)
    }
}

impl Drop for OwnTime {
    #[inline]
    fn drop(&mut self) {
        let Some(mut inside) = self.0.as_deref().map(lock) else { return };
        inside.timekeepers -= 1;
        if inside.timekeepers == 0 {
            let paused = inside.paused_since.take().map(|since| since.elapsed());
            inside.paused += paused.unwrap_or_default();
        }
    }
}

/// Keeps the nearest timeout from firing during `work`, which must keep time for itself.
///
/// A timeout ends at a stream's first content. This is for a backend that goes on to read the rest
/// of the stream before it returns. Only `work` is exempt: if the backend is also waiting for
/// something else when its time is up, as in another branch of a `join`, it times out. Where the two
/// cannot be told apart, as in a `FuturesUnordered`, the time starts again when `work` has ended.
pub async fn exempt<F: Future>(work: F) -> F::Output {
    let mut work = pin!(work);
    let Some(inside) = ambient::with(|it| &it.clock, |it| it.inside.open()) else {
        return work.await;
    };
    lock(&inside).exempt += 1;
    let entry = Exempt(inside);
    poll_fn(|cx| match entry.unwatched(cx.waker()) {
        Some(waker) => {
            let poll = work.as_mut().poll(&mut Context::from_waker(&waker));
            lock(&entry.0)
                .look
                .iter_mut()
                .for_each(|it| it.exempt_met += u32::from(poll.is_pending()));
            poll
        }
        None => work.as_mut().poll(cx),
    })
    .await
}

struct Exempt(Arc<Mutex<Inside>>);

impl Exempt {
    fn unwatched(&self, waker: &Waker) -> Option<Waker> {
        let inside = lock(&self.0);
        // `will_wake` also compares tables, which the compiler may have copied.
        let look = inside.look.as_ref().filter(|look| look.watched.data() == waker.data())?;
        Some(look.real.clone())
    }
}

impl Drop for Exempt {
    fn drop(&mut self) {
        let mut inside = lock(&self.0);
        (inside.exempt, inside.exempt_ended) = (inside.exempt - 1, Some(Instant::now()));
    }
}
