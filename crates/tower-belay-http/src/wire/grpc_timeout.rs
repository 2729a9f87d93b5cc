//! `grpc-timeout`, in both directions.

use std::time::Duration;

use http::{HeaderMap, HeaderValue};
use tokio::time::Instant;
use tower_belay::{Attempt, Run};

const TIMEOUT: &str = "grpc-timeout";

/// The protocol allows eight digits, and then one of these. Each is given in nanoseconds.
const UNITS: [(char, u64); 6] = [
    ('n', 1),
    ('u', 1_000),
    ('m', 1_000_000),
    ('S', 1_000_000_000),
    ('M', 60_000_000_000),
    ('H', 3_600_000_000_000),
];
const LARGEST: u32 = 99_999_999;

/// Tells the server how much time is left, and how many attempts came before.
pub(crate) fn announce(headers: &mut HeaderMap, attempt: &Attempt) {
    let time_left = attempt.deadline().map(|deadline| deadline - Instant::now());
    if let Some(timeout) = time_left.into_iter().chain(read(headers)).min().and_then(write) {
        headers.insert(TIMEOUT, timeout);
    }
    if attempt.number() > 1 {
        headers.insert("grpc-previous-rpc-attempts", (attempt.number() - 1).into());
    }
}

/// A run that ends at the request's timeout, which covers all attempts together.
pub(crate) fn bounded_run(headers: &HeaderMap) -> Option<Run> {
    Run::builder().max_time(read(headers)?.max(Duration::from_nanos(1))).build().ok()
}

fn read(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(TIMEOUT)?.to_str().ok()?;
    UNITS.iter().find_map(|&(unit, nanos)| {
        let count = text.strip_suffix(unit)?.parse().ok().filter(|count| *count <= LARGEST)?;
        Some(Duration::from_nanos(nanos) * count)
    })
}

/// Rounds up, so that the server does not give up before we do.
fn write(timeout: Duration) -> Option<HeaderValue> {
    UNITS.iter().find_map(|&(unit, nanos)| {
        let count = timeout.as_nanos().div_ceil(nanos.into());
        (count <= LARGEST.into()).then(|| format!("{count}{unit}").try_into().ok())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &'static str) -> Option<Duration> {
        read(&HeaderMap::from_iter([(TIMEOUT.parse().unwrap(), HeaderValue::from_static(text))]))
    }

    #[test]
    fn timeouts_fit_eight_digits_and_round_up() {
        assert_eq!(write(Duration::from_nanos(100_000_001)).unwrap(), "100001u");
        assert_eq!(write(Duration::from_secs(200_000)).unwrap(), "200000S");
        assert_eq!(write(Duration::MAX), None);
    }

    #[test]
    fn only_well_formed_timeouts_are_read() {
        assert_eq!(parse("250m"), Some(Duration::from_millis(250)));
        assert_eq!(parse("99999999H"), Some(Duration::from_secs(99_999_999 * 3_600)));
        assert_eq!(["", "5", "S", "-1S", "1s", "100000000S"].map(parse), [None; 6]);
    }
}
