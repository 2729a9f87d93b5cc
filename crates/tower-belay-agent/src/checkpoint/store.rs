//! What a checkpoint needs from a database: versioned rows, and a lock.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::CheckpointError;

/// What every method of a [`Store`] returns.
pub type Pending<'a, T> = BoxFuture<'a, Result<T, CheckpointError>>;

/// Holds a run until it is dropped, or its process dies.
pub type Ownership = Box<dyn Send + Sync>;

/// Where checkpoints are kept. [`conformance`](super::conformance) checks an implementation.
///
/// A store holds opaque rows. Resuming, claiming and fencing are all built on [`put`](Self::put)
/// being an atomic compare-and-swap.
pub trait Store: Send + Sync + 'static {
    /// Takes the run, or fails at once with [`CheckpointError::Busy`].
    fn own<'a>(&'a self, run: &'a str) -> Pending<'a, Ownership>;

    /// The row at `key`.
    fn get<'a>(&'a self, key: Key<'a>) -> Pending<'a, Option<Row>>;

    /// Writes a row as version `write.replaces + 1`, unless its version is no longer
    /// `write.replaces`. Says whether it did.
    fn put<'a>(&'a self, write: Write<'a>) -> Pending<'a, bool>;

    /// Some of the run's steps that come after `key.step`, in any fixed order that begins with the
    /// empty step. None means that there are no more.
    fn after<'a>(&'a self, key: Key<'a>) -> Pending<'a, Vec<Row>>;

    /// The name of every run that has a row.
    fn runs(&self) -> Pending<'_, Vec<String>>;

    /// Removes all of the run's rows, or none.
    fn clear<'a>(&'a self, run: &'a str) -> Pending<'a, ()>;

    /// Whether a lock or a durable write can be lost under a live process, as when a server restarts.
    /// A checkpoint then reads a few more rows around each effect, to notice that.
    fn can_fail_over(&self) -> bool {
        true
    }
}

impl<S: Store + ?Sized> Store for Arc<S> {
    fn own<'a>(&'a self, run: &'a str) -> Pending<'a, Ownership> {
        S::own(self, run)
    }

    fn get<'a>(&'a self, key: Key<'a>) -> Pending<'a, Option<Row>> {
        S::get(self, key)
    }

    fn put<'a>(&'a self, write: Write<'a>) -> Pending<'a, bool> {
        S::put(self, write)
    }

    fn after<'a>(&'a self, key: Key<'a>) -> Pending<'a, Vec<Row>> {
        S::after(self, key)
    }

    fn runs(&self) -> Pending<'_, Vec<String>> {
        S::runs(self)
    }

    fn clear<'a>(&'a self, run: &'a str) -> Pending<'a, ()> {
        S::clear(self, run)
    }

    fn can_fail_over(&self) -> bool {
        S::can_fail_over(self)
    }
}

/// Names a row.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Key<'a> {
    /// The run.
    pub run: &'a str,
    /// The step. It is empty for the run's own row, and never holds a NUL.
    pub step: &'a str,
}

/// The argument of [`Store::put`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Write<'a> {
    /// The row.
    pub key: Key<'a>,
    /// The version that the row must have, or 0 if there must be no row.
    pub replaces: u64,
    /// Its new content.
    pub data: &'a str,
    /// How long, by the store's clock, the row reads as leased. It may be zero.
    pub lease: Duration,
    /// A side effect depends on this write, so it must survive a power cut, or a failover to a replica.
    pub durable: bool,
}

/// What a store holds at one key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    pub(super) step: String,
    pub(super) version: u64,
    pub(super) data: String,
    pub(super) leased: bool,
}

impl Row {
    /// `leased` says whether the lease of its last write is still running.
    pub fn new(step: String, version: u64, data: String, leased: bool) -> Self {
        Self { step, version, data, leased }
    }
}
