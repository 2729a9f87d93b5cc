//! Lets work that keeps its own time outlast the nearest timeout.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

use tokio::task;

use super::ambient::{self, Slot};
use crate::util::lock;

/// Keeps the nearest timeout from firing during `work`, which must keep time for itself.
///
/// A timeout ends at a stream's first content. This is for a backend that goes on to read the rest
/// of the stream before it returns. Only `work` is exempt: if the backend is also waiting for
/// something else when its time is up, as in another branch of a `join`, it times out.
pub async fn exempt<F: Future>(work: F) -> F::Output {
    let mut work = pin!(work);
    let Some(exempted) = ambient::with(|it| &it.exempted, Slot::open) else { return work.await };
    let entry = Entry::new(exempted);
    poll_fn(|cx| match entry.unwatched_waker() {
        Some(waker) => work.as_mut().poll(&mut Context::from_waker(&waker)),
        None => work.as_mut().poll(cx),
    })
    .await
}

#[derive(Default)]
pub(super) struct Exempted {
    /// The task of each piece of exempt work in progress.
    tasks: Vec<Option<task::Id>>,
    /// The timeout's task and its real waker, while it looks for other work.
    looking: Option<(Option<task::Id>, Waker)>,
}

struct Entry {
    exempted: Arc<Mutex<Exempted>>,
    task: Option<task::Id>,
}

impl Entry {
    fn new(exempted: Arc<Mutex<Exempted>>) -> Self {
        let task = task::try_id();
        lock(&exempted).tasks.push(task);
        Self { exempted, task }
    }

    fn unwatched_waker(&self) -> Option<Waker> {
        let exempted = lock(&self.exempted);
        exempted.looking.as_ref().filter(|(task, _)| *task == self.task).map(|it| it.1.clone())
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let tasks = &mut lock(&self.exempted).tasks;
        tasks.iter().position(|task| *task == self.task).map(|at| tasks.swap_remove(at));
    }
}

/// A timeout's view of the exempt work inside it.
pub(crate) struct Exemptions(Slot<Exempted>);

/// A waker whose clones can be counted.
struct Watched(Waker);

impl Wake for Watched {
    fn wake(self: Arc<Self>) {
        self.0.wake_by_ref();
    }
}

impl Exemptions {
    #[inline]
    pub(crate) fn new() -> Self {
        Self(Slot::Unused)
    }

    #[inline]
    pub(crate) fn listen<R>(&mut self, poll: impl FnOnce() -> R) -> R {
        ambient::lend(|it| &it.exempted, &mut self.0, poll)
    }

    pub(crate) fn any(&self) -> bool {
        self.0.used().is_some_and(|exempted| !lock(exempted).tasks.is_empty())
    }

    /// Polls once more, and says whether anything other than exempt work is pending.
    ///
    /// Whatever is pending keeps a clone of its waker. Exempt work is given the real one, so any
    /// clone of the watched one belongs to something else.
    pub(crate) fn look_for_other_work<T>(
        &mut self,
        cx: &Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> (Poll<T>, bool) {
        let task = task::try_id();
        // To wait for a task that does exempt work is not other work.
        let here = |it: &&Arc<Mutex<Exempted>>| lock(it).tasks.iter().all(|it| *it == task);
        let Some(exempted) = self.0.used().filter(here).cloned() else {
            return (Poll::Pending, false);
        };
        let watched = Arc::new(Watched(cx.waker().clone()));
        lock(&exempted).looking = Some((task, cx.waker().clone()));
        let poll = self.listen(|| poll(&mut Context::from_waker(&watched.clone().into())));
        lock(&exempted).looking = None;
        (poll, Arc::strong_count(&watched) > 1 && self.any())
    }
}
