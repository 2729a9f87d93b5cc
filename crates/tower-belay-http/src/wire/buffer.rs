//! Bytes that are being gathered, and count against a [`BufferLimit`] for as long as they live.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, timeout};

use super::limit::{BufferLimit, Lease};

/// A response this small is read whatever the limit says, so that it is still judged and charged.
const ALWAYS_FITS: usize = 64 << 10;

/// Chunks are copied in, because a small one can keep a connection's whole read buffer alive.
#[derive(Default)]
pub(crate) struct Buffer {
    data: Vec<u8>,
    lease: Lease,
    /// The most that it is expected to hold.
    expected: Option<usize>,
}

struct Leased<T> {
    data: T,
    _lease: Lease,
}

impl<T: AsRef<[u8]>> AsRef<[u8]> for Leased<T> {
    fn as_ref(&self) -> &[u8] {
        self.data.as_ref()
    }
}

impl Buffer {
    pub(crate) fn new(limit: Option<BufferLimit>) -> Self {
        Self { lease: Lease::new(limit), ..Self::default() }
    }

    /// Makes room for all `length` bytes at the first chunk, so that none is moved later.
    pub(crate) fn expect(&mut self, length: Option<u64>) {
        self.expected = length.and_then(|length| length.try_into().ok());
    }

    /// Gives back the room that was made for bytes that have not come.
    pub(crate) fn stop_expecting(&mut self) {
        if self.expected.take().is_some() {
            self.data.shrink_to_fit();
            self.lease.shrink_to(self.data.len());
        }
    }

    pub(crate) fn as_slice(&self) -> &[u8] {
        &self.data
    }

    pub(crate) fn len(&self) -> usize {
        self.data.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.data.is_empty()
    }

    /// Adds a chunk of a response, unless the limit has no room for it.
    pub(crate) fn try_extend(&mut self, chunk: &[u8]) -> bool {
        let capacity = self.capacity_for(chunk);
        let fits = self.lease.grow_to(capacity, capacity <= ALWAYS_FITS);
        if fits {
            self.extend(chunk, capacity);
        }
        fits
    }

    /// Adds a chunk of a request, waiting for room while `patience` lasts.
    ///
    /// A body that runs out of patience is dropped, which makes room for the others. So holders of
    /// part of a body cannot all wait for each other, and do not all fail together.
    pub(crate) async fn extend_within(&mut self, chunk: &[u8], patience: &mut Duration) -> bool {
        let capacity = self.capacity_for(chunk);
        if !self.lease.grow_to(capacity, false) {
            let began = Instant::now();
            if timeout(*patience, self.lease.grow_when_room(capacity)).await.is_err() {
                return false;
            }
            *patience = patience.saturating_sub(began.elapsed());
        }
        self.extend(chunk, capacity);
        true
    }

    /// Counts a body that is in memory already, in place of copying it.
    pub(crate) fn try_adopt(&self, data: &Bytes) -> Option<Bytes> {
        let mut lease = self.lease.another();
        let fits = data.len() > ALWAYS_FITS && lease.grow_to(data.len(), false);
        fits.then(|| Bytes::from_owner(Leased { data: data.clone(), _lease: lease }))
    }

    /// Takes the bytes out. They count against the limit until their last slice is dropped.
    pub(crate) fn take(&mut self) -> Bytes {
        let empty = self.lease.another();
        let lease = std::mem::replace(&mut self.lease, empty);
        self.expected = None;
        Bytes::from_owner(Leased { data: std::mem::take(&mut self.data), _lease: lease })
    }

    fn capacity_for(&self, chunk: &[u8]) -> usize {
        let (needed, capacity) = (self.data.len() + chunk.len(), self.data.capacity());
        match self.expected {
            _ if needed <= capacity => capacity,
            Some(expected) if needed <= expected => expected,
            _ => needed.max(capacity + capacity / 2),
        }
    }

    fn extend(&mut self, chunk: &[u8], capacity: usize) {
        self.data.reserve_exact(capacity - self.data.len());
        self.data.extend_from_slice(chunk);
    }
}
