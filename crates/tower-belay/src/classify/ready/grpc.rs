use tonic::{Code, Status};

use crate::classify::Classifier;
use crate::failure::{Delivery, Failure, Kind};

impl<Res> Classifier<Res> {
    /// For a tonic `Status`. `UNAVAILABLE` is retried only for a repeatable call, since gRPC does not
    /// promise that the server has done nothing.
    pub fn tonic() -> Self {
        Self::new().error(|status: &Status| {
            let (kind, delivery) = match status.code() {
                Code::Unavailable => (Kind::Unreachable, Delivery::PossiblyExecuted),
                Code::ResourceExhausted => (Kind::RateLimited, Delivery::PossiblyExecuted),
                Code::DeadlineExceeded => (Kind::Timeout, Delivery::PossiblyExecuted),
                Code::Aborted | Code::Internal => (Kind::ServerError, Delivery::PossiblyExecuted),
                Code::Unauthenticated => (Kind::Auth, Delivery::Rejected),
                Code::Unimplemented => (Kind::NotFound, Delivery::Rejected),
                Code::AlreadyExists
                | Code::FailedPrecondition
                | Code::InvalidArgument
                | Code::NotFound
                | Code::PermissionDenied => (Kind::InvalidRequest, Delivery::Rejected),
                // tonic also gives this for a reply that is too large.
                Code::OutOfRange => (Kind::InvalidRequest, Delivery::PossiblyExecuted),
                Code::Cancelled | Code::DataLoss | Code::Ok | Code::Unknown => return None,
            };
            Some(Failure::new(kind).with_delivery(delivery))
        })
    }
}
