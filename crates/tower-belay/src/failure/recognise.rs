//! Turns any error into a [`Failure`], by its type and never by its message.

use std::error::Error;
use std::io::{self, ErrorKind::*};

use tower::BoxError;

use super::hidden::{Shape, failure_in};
use super::{Delivery, Failure, Kind};

/// Guards against an error that is its own source.
const DEEPEST_CAUSE: usize = 32;

/// The I/O errors that are about a connection.
const IO_KINDS: [io::ErrorKind; 11] = [
    ConnectionRefused,
    AddrNotAvailable,
    TimedOut,
    HostUnreachable,
    NetworkUnreachable,
    NetworkDown,
    ConnectionReset,
    ConnectionAborted,
    NotConnected,
    BrokenPipe,
    UnexpectedEof,
];

/// `error` and everything beneath it.
pub(crate) fn causes<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    let next = |&error: &&'a (dyn Error + 'static)| {
        // `io::Error::source` skips the error that it wraps.
        let wrapped = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
        wrapped.map(|inner| inner as _).or_else(|| error.source())
    };
    std::iter::successors(Some(error), next).take(DEEPEST_CAUSE)
}

fn recognise(error: &(dyn Error + 'static)) -> Option<Failure> {
    if error.is::<tokio::time::error::Elapsed>() || error.is::<tower::timeout::error::Elapsed>() {
        return Some(Kind::Timeout.into());
    }
    if error.is::<tower::load_shed::error::Overloaded>() {
        return Some(Failure::new(Kind::Overloaded).with_delivery(Delivery::NotSent));
    }
    of_io(error.downcast_ref::<io::Error>()?.kind())
}

fn recognise_hidden(error: &(dyn Error + 'static)) -> Option<Failure> {
    let shape = Shape::of(error);
    let kind = IO_KINDS.into_iter().find(|kind| shape.io_kind() == Some(&format!("{kind:?}")));
    kind.and_then(of_io).or_else(|| shape.recognise())
}

fn of_io(kind: io::ErrorKind) -> Option<Failure> {
    match kind {
        ConnectionRefused | AddrNotAvailable => {
            Some(Failure::new(Kind::Unreachable).with_delivery(Delivery::NotSent))
        }
        TimedOut => Some(Kind::Timeout.into()),
        // A route can also vanish under an open connection, so the rest may follow a delivery.
        _ => IO_KINDS.contains(&kind).then(|| Kind::Unreachable.into()),
    }
}

impl Failure {
    pub(crate) fn from_error(error: impl Into<BoxError>) -> Self {
        Self::from(error.into())
    }

    /// An error from `poll_ready`: the request has not been handed over.
    pub(crate) fn unready(error: impl Into<BoxError>) -> Self {
        Self::from_error(error).with_delivery(Delivery::NotSent)
    }
}

/// Recovers a `Failure` from anywhere in the chain of sources. Failing that, recognises I/O,
/// timeout and reqwest errors, and calls the rest [`Kind::Unknown`]. It sees through `anyhow`,
/// `eyre` and `#[error(transparent)]`.
impl From<BoxError> for Failure {
    fn from(error: BoxError) -> Self {
        if let Some(failure) = causes(&*error).find_map(|cause| cause.downcast_ref::<Failure>()) {
            return failure.clone();
        }
        if let Some(failure) = causes(&*error).find_map(failure_in) {
            return failure;
        }
        let known = |cause| recognise(cause).or_else(|| recognise_hidden(cause));
        let failure = causes(&*error).find_map(known).unwrap_or_else(|| Kind::Unknown.into());
        failure.with_source(error).edit(|facts| facts.guessed = true)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::from_error(error)
    }
}
