//! Turns any error into a [`Failure`], by its type where that can be reached, and never by its message.

use std::error::Error;
use std::io::{self, ErrorKind::*};

use tower::BoxError;

use super::hidden::{Shape, failure_in};
use super::{Delivery, Facts, Failure, Kind};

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
    #[cfg(feature = "reqwest")]
    if let Some(error) = error.downcast_ref::<reqwest::Error>() {
        let timed_out =
            || (error.is_timeout() && !error.is_connect()).then(|| Kind::Timeout.into());
        return error.status().map(|status| of_status(status.as_u16())).or_else(timed_out);
    }
    #[cfg(feature = "hyper")]
    if error.downcast_ref().is_some_and(hyper_util::client::legacy::Error::is_connect) {
        return of_io(ConnectionRefused);
    }
    #[cfg(feature = "hyper")]
    if let Some(error) = error.downcast_ref::<hyper::Error>() {
        let is_cut = error.is_incomplete_message() || error.is_closed() || error.is_canceled();
        return is_cut
            .then_some(ConnectionReset)
            .or(error.is_timeout().then_some(TimedOut))
            .and_then(of_io);
    }
    of_io(error.downcast_ref::<io::Error>()?.kind())
}

pub(super) fn of_status(status: u16) -> Failure {
    match status {
        401 => Kind::Auth.into(),
        402 => Kind::QuotaExhausted.into(),
        403 => Failure::new(Kind::Auth).only_this_request(),
        404 | 410 => Failure::new(Kind::NotFound).only_this_request(),
        408 | 504 | 522 | 524 => Kind::Timeout.into(),
        413 => Kind::ContextOverflow.into(),
        429 => Kind::RateLimited.into(),
        503 | 529 => Kind::Overloaded.into(),
        ..=499 | 501 | 505 => Kind::InvalidRequest.into(),
        _ => Kind::ServerError.into(),
    }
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

/// Recovers a `Failure` from anywhere in the chain of sources, with what the errors around it said.
/// It sees through `anyhow`, `eyre` and `#[error(transparent)]`.
///
/// Failing that, it guesses the kind of I/O, timeout, reqwest and hyper errors, and calls the rest
/// [`Kind::Unknown`]. The code that returned such an error may have followed a redirect or done two
/// things, so a guess is always [`Delivery::PossiblyExecuted`].
impl From<BoxError> for Failure {
    fn from(error: BoxError) -> Self {
        let chain = || causes(&*error).enumerate();
        let plain =
            chain().find_map(|(depth, it)| Some((depth, it.downcast_ref::<Self>()?.clone())));
        let hidden = || chain().find_map(|(depth, it)| Some((depth + 1, failure_in(it)?)));
        match plain.or_else(hidden) {
            Some((0, failure)) => return failure,
            Some((depth, failure)) => return failure.within(causes(&*error).take(depth)),
            None => {}
        }
        let known = |cause| recognise(cause).or_else(|| recognise_hidden(cause));
        let failure = causes(&*error).find_map(known).unwrap_or_else(|| Kind::Unknown.into());
        let guess = |it: &mut Facts| (it.guessed, it.delivery) = (true, Delivery::PossiblyExecuted);
        failure.with_source(error).edit(guess)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::from_error(error)
    }
}
