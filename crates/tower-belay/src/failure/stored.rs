//! A failure as data. Its source becomes text.

use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Delivery, Failure, Kind, Limit, Stop};

#[derive(Serialize, Deserialize)]
struct Stored {
    kind: Kind,
    delivery: Delivery,
    attempts: u32,
    backend: Option<String>,
    message: Option<String>,
    cause: Option<String>,
    stop: Option<Stop>,
    limit: Option<Limit>,
    opened_by: Option<Kind>,
    retry_after: Option<Duration>,
    earlier: Vec<Failure>,
}

impl Serialize for Failure {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let stored = Stored {
            kind: self.kind(),
            delivery: self.delivery(),
            attempts: self.attempts(),
            backend: self.backend().map(Into::into),
            message: self.message().map(Into::into),
            cause: Some(self.cause_texts().join(": ")).filter(|it| !it.is_empty()),
            stop: self.stop(),
            limit: self.limit(),
            opened_by: self.opened_by(),
            retry_after: self.retry_after(),
            earlier: self.earlier().to_vec(),
        };
        stored.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Failure {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let stored = Stored::deserialize(deserializer)?;
        let failure = stored.cause.into_iter().fold(Self::new(stored.kind), Self::with_source);
        Ok(failure.edit(|facts| {
            (facts.delivery, facts.likely_delivery) = (stored.delivery, stored.delivery);
            facts.attempts = stored.attempts;
            facts.backend = stored.backend.map(Into::into);
            facts.message = stored.message.map(Into::into);
            facts.stop = stored.stop;
            facts.limit = stored.limit;
            facts.opened_by = stored.opened_by;
            facts.retry_after = stored.retry_after;
            facts.earlier = stored.earlier;
        }))
    }
}
