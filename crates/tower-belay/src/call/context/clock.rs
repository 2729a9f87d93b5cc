//! Lets work that keeps its own time hold up the nearest timeout.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use tokio::time::Instant;

use super::ambient::{self, Slot};
use super::{Cutoff, Signs};
use crate::util::lock;

/// A timeout's view of the work inside it that keeps its own time.
pub(crate) struct Clock(Slot<Inside>);

#[derive(Default)]
pub(super) struct Inside {
    timekeepers: u32,
    /// Since when there have been any, and when the last of their waits must be over.
    pause: Option<(Instant, Instant)>,
    /// The pauses that the timeout has not yet made up for.
    paused: Duration,
    exempt: u32,
    exempt_ended: Option<Instant>,
    look: Option<Look>,
}

impl Inside {
    fn is_paused(&self, now: Instant) -> bool {
        self.pause.is_some_and(|(_, until)| now < until)
    }

    fn count_pause(&mut self, now: Instant) {
        if let Some((since, until)) = &mut self.pause {
            self.paused += now.min(*until) - std::mem::replace(since, now);
        }
    }
}

/// One poll in which a timeout looks for work that is not exempt.
struct Look {
    watched: Waker,
    real: Waker,
    exempt_met: u32,
}

impl Clock {
    #[inline]
    pub(crate) fn new() -> Self {
        Self(Slot::Unused)
    }

    /// `soft_end` is when a timeout that can pause ends, as things stand. Any other has `Never`.
    #[inline]
    pub(crate) fn lend<R>(&mut self, soft_end: Cutoff, poll: impl FnOnce() -> R) -> R {
        ambient::show(
            |it| &it.soft_end,
            soft_end,
            || ambient::lend(|it| &it.clock, &mut self.0, poll),
        )
    }

    /// When the nearest timeout will drop the call, if it can pause and has not.
    #[inline]
    pub(super) fn soft_end() -> Option<Instant> {
        let is_paused = |slot: &mut Slot<Inside>| {
            slot.used().is_some_and(|it| lock(it).is_paused(Instant::now()))
        };
        ambient::get(|it| &it.soft_end)
            .instant()
            .filter(|_| !ambient::with(|it| &it.clock, is_paused))
    }

    /// Takes the time spent paused since it was last asked, and says whether that goes on.
    pub(crate) fn take_pause(&self, now: Instant) -> (Duration, bool) {
        self.read(|inside| {
            inside.count_pause(now);
            (std::mem::take(&mut inside.paused), inside.is_paused(now))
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
        soft_end: Cutoff,
        cx: &Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> (Poll<T>, bool) {
        let count = Arc::new(Watched(cx.waker().clone()));
        let watched = Waker::from(count.clone());
        let look = Look { watched: watched.clone(), real: cx.waker().clone(), exempt_met: 0 };
        self.read(|inside| inside.look = Some(look));
        let poll = self.lend(soft_end, || poll(&mut Context::from_waker(&watched)));
        let met_all =
            self.read(|it| it.look.take().is_some_and(|look| look.exempt_met == it.exempt));
        drop(watched);
        (poll, met_all && self.has_exempt_work() && Arc::strong_count(&count) > 1)
    }

    fn read<R>(&self, read: impl FnOnce(&mut Inside) -> R) -> R {
        match self.0.used() {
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
/// Hold one during a wait that has a limit of its own. This crate's layers do so themselves. The pause
/// ends at that limit anyway, in case the wait's future is kept but no longer polled.
#[must_use = "the timeout runs again when this is dropped"]
pub struct OwnTime(Option<Arc<Mutex<Inside>>>);

opaque_debug!(OwnTime);

impl OwnTime {
    pub(crate) const NONE: Self = Self(None);

    /// For a wait that is over by `end`. Call it in a future that the timeout is polling.
    #[inline]
    pub fn until(end: Instant) -> Self {
        let can_pause = !matches!(ambient::get(|it| &it.soft_end), Cutoff::Never);
        let inside = can_pause.then(|| ambient::with(|it| &it.clock, Slot::open)).flatten();
        if let Some(mut inside) = inside.as_deref().map(lock) {
            inside.timekeepers += 1;
            let now = Instant::now();
            inside.count_pause(now);
            inside.pause = Some((now, inside.pause.map_or(end, |(_, until)| until.max(end))));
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
            inside.count_pause(Instant::now());
            inside.pause = None;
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
    Signs::give(|signs| signs.is_alive |= signs.is_stream);
    let Some(inside) = ambient::with(|it| &it.clock, Slot::open) else {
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
