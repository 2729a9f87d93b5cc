use redis::RedisError;

use crate::classify::Classifier;
use crate::failure::{Delivery, Failure, Kind};

impl<Res> Classifier<Res> {
    /// For redis, where a call is one command. A server that is loading, busy or failing over is retried.
    pub fn redis() -> Self {
        Self::new().error(|error: &RedisError| {
            let refused = |kind| Some(Failure::new(kind).with_delivery(Delivery::Rejected));
            match error.code() {
                Some(
                    "BUSY" | "CLUSTERDOWN" | "LOADING" | "MASTERDOWN" | "MISCONF" | "NOREPLICAS"
                    | "OOM" | "READONLY" | "TRYAGAIN",
                ) => refused(Kind::Overloaded),
                Some("NOAUTH" | "WRONGPASS") => refused(Kind::Auth),
                Some("CROSSSLOT" | "EXECABORT" | "NOSCRIPT") => refused(Kind::InvalidRequest),
                // Redis does not undo what a script or a transaction did before such an error.
                Some("ERR" | "NOPERM" | "WRONGTYPE") => Some(
                    Failure::new(Kind::InvalidRequest).with_delivery(Delivery::PossiblyExecuted),
                ),
                Some(_) => None,
                None if error.is_connection_refusal() => refused(Kind::Unreachable),
                None if error.is_timeout() => Some(Kind::Timeout.into()),
                None => error.is_connection_dropped().then(|| Kind::Unreachable.into()),
            }
        })
    }
}
