//! Turns any error into a [`Failure`], by its type alone.

use std::error::Error;
use std::io;

use tower::BoxError;

use super::{Delivery, Failure, Kind};

/// Guards against an error that is its own source.
const DEEPEST_CAUSE: usize = 32;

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
    use io::ErrorKind::*;
    match error.downcast_ref::<io::Error>()?.kind() {
        ConnectionRefused | AddrNotAvailable => {
            Some(Failure::new(Kind::Unreachable).with_delivery(Delivery::NotSent))
        }
        // A route can also vanish under an open connection, so these may follow a delivery.
        HostUnreachable | NetworkUnreachable | NetworkDown | ConnectionReset
        | ConnectionAborted | NotConnected | BrokenPipe | UnexpectedEof => {
            Some(Kind::Unreachable.into())
        }
        TimedOut => Some(Kind::Timeout.into()),
        _ => None,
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

/// Recovers a `Failure` from anywhere in the chain of sources. Failing that, recognises I/O and
/// timeout errors, and calls the rest [`Kind::Unknown`].
impl From<BoxError> for Failure {
    fn from(error: BoxError) -> Self {
        if let Some(failure) = causes(&*error).find_map(|cause| cause.downcast_ref::<Failure>()) {
            return failure.clone();
        }
        let failure = causes(&*error).find_map(recognise).unwrap_or_else(|| Kind::Unknown.into());
        failure.with_source(error).edit(|facts| facts.guessed = true)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::from_error(error)
    }
}
