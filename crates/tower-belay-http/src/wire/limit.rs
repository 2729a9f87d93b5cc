//! The bound on the memory that held bodies take together.

use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Notify;
use tower_belay::{Delivery, Failure, Kind};

/// Bodies larger than this leave an eighth of the limit to the smaller ones.
const LARGE: usize = 1 << 20;

/// A bound on the bytes of all the request and response bodies that are held at one time.
///
/// Give it to [`ClientLayer::buffer_limit`](crate::ClientLayer::buffer_limit) or
/// [`ServerLayer::buffer_limit`](crate::ServerLayer::buffer_limit). In a stack of your own, put it
/// in each request's extensions. Clones share one bound.
///
/// A request that does not fit waits for up to 2 s, and then fails as `Overloaded`, unsent. A
/// response that does not fit is passed on as it arrives. The first 64 KiB of a response always fit.
#[derive(Clone, Debug)]
pub struct BufferLimit(Arc<Shared>, Option<Share>);

#[derive(Clone, Debug)]
struct Share {
    used: Arc<AtomicUsize>,
    parties: usize,
}

#[derive(Debug)]
struct Shared {
    limit: usize,
    used: AtomicUsize,
    freed: Notify,
    /// What each party holds.
    parties: Mutex<HashMap<String, Arc<AtomicUsize>>>,
}

impl BufferLimit {
    /// Allows `bytes` in all.
    pub fn new(bytes: usize) -> Self {
        let (used, freed, parties) = Default::default();
        Self(Arc::new(Shared { limit: bytes, used, freed, parties }), None)
    }

    /// The same bound, for the one of so many `parties` that is called `name`. Beyond an even share,
    /// and beyond one body, a party gets no more than it leaves free for the others.
    #[must_use]
    pub fn share(&self, name: &str, parties: usize) -> Self {
        let used = super::lock(&self.0.parties).entry(name.into()).or_default().clone();
        Self(self.0.clone(), Some(Share { used, parties: parties.max(1) }))
    }

    /// The bytes that are held, or set aside for bodies that are arriving.
    pub fn used(&self) -> usize {
        self.0.used.load(Acquire)
    }

    pub(crate) fn exhausted() -> Failure {
        Failure::new(Kind::Overloaded)
            .with_message("too many bytes of other bodies are being held")
            .with_retry_after(Duration::from_secs(1))
            .with_delivery(Delivery::NotSent)
            .only_this_request()
    }
}

/// One body's part of a [`BufferLimit`], which it gives back when it is dropped.
#[derive(Default)]
pub(super) struct Lease {
    limit: Option<BufferLimit>,
    bytes: usize,
}

impl Lease {
    pub(super) fn new(limit: Option<BufferLimit>) -> Self {
        Self { limit, bytes: 0 }
    }

    /// An empty lease on the same limit.
    pub(super) fn another(&self) -> Self {
        Self::new(self.limit.clone())
    }

    /// Grows to `bytes` if there is room, or even without room if it is `forced`.
    pub(super) fn grow_to(&mut self, bytes: usize, forced: bool) -> bool {
        let Some(BufferLimit(shared, share)) = self.limit.as_ref().filter(|_| bytes > self.bytes)
        else {
            return true;
        };
        let add = |used: usize| {
            let is_alone = used == self.bytes;
            let kept_back = if bytes > LARGE && !is_alone { shared.limit / 8 } else { 0 };
            let total = used.checked_add(bytes - self.bytes);
            let is_fair = |total: usize| {
                share.as_ref().is_none_or(|share| {
                    let others = share.used.load(Acquire).saturating_sub(self.bytes);
                    others == 0
                        || others + bytes
                            <= (shared.limit / share.parties).max(shared.limit - total)
                })
            };
            total.filter(|total| forced || (*total <= shared.limit - kept_back && is_fair(*total)))
        };
        let fits = shared.used.fetch_update(AcqRel, Acquire, add).is_ok();
        if fits {
            share.iter().for_each(|it| _ = it.used.fetch_add(bytes - self.bytes, AcqRel));
            self.bytes = bytes;
        }
        fits
    }

    pub(super) fn shrink_to(&mut self, bytes: usize) {
        if let Some(BufferLimit(shared, share)) = self.limit.as_ref().filter(|_| bytes < self.bytes)
        {
            let freed = std::mem::replace(&mut self.bytes, bytes) - bytes;
            shared.used.fetch_sub(freed, AcqRel);
            share.iter().for_each(|it| _ = it.used.fetch_sub(freed, AcqRel));
            shared.freed.notify_waiters();
        }
    }

    /// Waits until others have given back enough.
    pub(super) async fn grow_when_room(&mut self, bytes: usize) {
        let Some(BufferLimit(shared, _)) = self.limit.clone() else { return };
        loop {
            let freed = shared.freed.notified();
            if self.grow_to(bytes, false) {
                return;
            }
            freed.await;
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}
