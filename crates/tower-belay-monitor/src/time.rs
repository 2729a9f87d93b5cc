//! Times are kept on tokio's clock, and turned into dates only to be shown.

use std::time::{Duration, SystemTime};

use serde::Serializer;
use tokio::time::Instant;

pub(crate) fn date_of(instant: Instant) -> SystemTime {
    SystemTime::now() - instant.elapsed()
}

pub(crate) fn rfc3339<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&humantime::format_rfc3339_seconds(*time))
}

pub(crate) fn in_words(seconds: u64) -> String {
    humantime::format_duration(Duration::from_secs(seconds)).to_string()
}
