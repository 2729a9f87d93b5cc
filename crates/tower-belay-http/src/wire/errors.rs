//! Classifies the errors of HTTP clients and their bodies.

use std::error::Error;

use tower::BoxError;
use tower_belay::{Delivery, Failure, Kind};

/// Marks a response that the transport reached by following a redirect.
#[derive(Clone, Copy)]
pub(crate) struct Redirected;

pub(crate) fn failure(error: impl Into<BoxError>) -> Failure {
    classify(error.into(), true)
}

/// For a client that is known to follow no redirects.
#[cfg(feature = "reqwest")]
pub(crate) fn of_first_hop(error: reqwest::Error) -> Failure {
    classify(error.into(), false)
}

#[allow(unused_mut, unused_variables)]
fn classify(mut error: BoxError, may_redirect: bool) -> Failure {
    #[cfg(feature = "reqwest")]
    {
        // A URL can hold a key, and a webhook's URL is one.
        error = match error.downcast::<reqwest::Error>() {
            Ok(error) => Box::new(error.without_url()),
            Err(other) => other,
        };
    }
    let causes = || std::iter::successors(Some(&*error as &dyn Error), |&error| error.source());
    if causes().any(<dyn Error>::is::<Failure>) {
        return Failure::from(error);
    }
    // A connection that was never made says the most, however deep it is wrapped.
    let known = causes().filter_map(recognise).min_by_key(|(_, delivery)| *delivery);
    // reqwest reports a failed connection after a redirect as it does one before, so it is a guess.
    #[cfg(feature = "reqwest")]
    let known = known.filter(|it| {
        !(may_redirect && *it == NEVER_CONNECTED && causes().any(<dyn Error>::is::<reqwest::Error>))
    });
    match known {
        Some((kind, delivery)) => Failure::new(kind).with_delivery(delivery).with_source(error),
        None => Failure::from(error),
    }
}

/// A handler's own failure knows more than the status that it was turned into. But its delivery is
/// that of a call further down, and the handler may have acted before it made that call.
pub(crate) fn of_handler(failure: Failure) -> Failure {
    failure.with_delivery(Delivery::PossiblyExecuted)
}

const NEVER_CONNECTED: (Kind, Delivery) = (Kind::Unreachable, Delivery::NotSent);
const BROKEN: (Kind, Delivery) = (Kind::Unreachable, Delivery::PossiblyExecuted);
const TIMED_OUT: (Kind, Delivery) = (Kind::Timeout, Delivery::PossiblyExecuted);

fn recognise(error: &(dyn Error + 'static)) -> Option<(Kind, Delivery)> {
    #[cfg(feature = "reqwest")]
    if let Some(error) = error.downcast_ref::<reqwest::Error>() {
        return Some(match () {
            () if error.is_builder() => (Kind::InvalidRequest, Delivery::NotSent),
            () if error.is_redirect() => (Kind::NotFound, Delivery::PossiblyExecuted),
            () if error.is_connect() => NEVER_CONNECTED,
            () if error.is_timeout() => TIMED_OUT,
            () => BROKEN,
        });
    }
    // A server says so of the requests that it has not begun on, when it closes a connection in good order.
    #[cfg(feature = "reqwest")]
    if let Some(error) = error.downcast_ref::<h2::Error>().filter(|it| it.is_remote()) {
        let unprocessed =
            if error.is_go_away() { h2::Reason::NO_ERROR } else { h2::Reason::REFUSED_STREAM };
        return Some(if error.reason() == Some(unprocessed) { NEVER_CONNECTED } else { BROKEN });
    }
    #[cfg(feature = "tonic")]
    if error.is::<tonic::ConnectError>() || error.is::<tonic::TimeoutExpired>() {
        return Some(if error.is::<tonic::ConnectError>() { NEVER_CONNECTED } else { TIMED_OUT });
    }
    if let Some(error) = error.downcast_ref::<hyper_util::client::legacy::Error>() {
        return Some(if error.is_connect() { NEVER_CONNECTED } else { BROKEN });
    }
    let error = error.downcast_ref::<hyper::Error>()?;
    Some(if error.is_timeout() { TIMED_OUT } else { BROKEN })
}
