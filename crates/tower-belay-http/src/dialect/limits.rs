//! What a successful response says about its backend's rate limits.

use http::HeaderMap;
use tower_belay::admission::{Counted, RateLimit};

use super::hint::{Clock, reset_time, text};

/// The headers that give a limit, what remains of it, and when it is whole again.
type Names = (Counted, [&'static str; 3]);

macro_rules! openai {
    ($counted:ident, $unit:literal) => {
        (
            Counted::$counted,
            [
                concat!("x-ratelimit-limit", $unit),
                concat!("x-ratelimit-remaining", $unit),
                concat!("x-ratelimit-reset", $unit),
            ],
        )
    };
}

macro_rules! anthropic {
    ($counted:ident, $unit:literal) => {
        (
            Counted::$counted,
            [
                concat!("anthropic-ratelimit-", $unit, "-limit"),
                concat!("anthropic-ratelimit-", $unit, "-remaining"),
                concat!("anthropic-ratelimit-", $unit, "-reset"),
            ],
        )
    };
}

pub(super) const HEADERS: &[Names] = &[
    openai!(Requests, "-requests"),
    openai!(Tokens, "-tokens"),
    openai!(Tokens, "-project-tokens"),
    openai!(Requests, ""),
    anthropic!(Requests, "requests"),
    anthropic!(Tokens, "tokens"),
    anthropic!(InputTokens, "input-tokens"),
    anthropic!(OutputTokens, "output-tokens"),
];

/// For each thing that is counted, the limit with the least left. What makes no sense is left out.
pub(crate) fn rate_limits(headers: &HeaderMap) -> Vec<RateLimit> {
    if !headers.keys().any(|name| name.as_str().contains("ratelimit")) {
        return Vec::new();
    }
    let (clock, number) = (Clock::of(headers), |name| text(headers, name)?.parse::<u64>().ok());
    let usual = HEADERS.iter().filter_map(|&(counted, [limit, remaining, reset])| {
        let full_in = text(headers, reset).and_then(|it| reset_time(it, &clock));
        Some((counted, number(limit)?, number(remaining)?, full_in))
    });
    let mut found: Vec<_> = usual.chain(ietf(headers)).collect();
    found.retain(|&(counted, limit, left, full_in)| {
        RateLimit::new(counted, limit, left, full_in).is_some()
    });
    found.sort_by_key(|(counted, _, remaining, _)| (*counted as u8, *remaining));
    found.dedup_by_key(|(counted, ..)| *counted);
    found
        .into_iter()
        .filter_map(|(counted, limit, left, full_in)| RateLimit::new(counted, limit, left, full_in))
        .collect()
}

/// `RateLimit-Policy: "x";q=100;w=60` with `RateLimit: "x";r=50;t=30`.
fn ietf(
    headers: &HeaderMap,
) -> impl Iterator<Item = (Counted, u64, u64, Option<std::time::Duration>)> {
    let items = |name| {
        text(headers, name)
            .unwrap_or_default()
            .split(',')
            .filter_map(|it| it.trim().split_once(';'))
    };
    fn parameter<'a>(all: &'a str, key: &str) -> Option<&'a str> {
        all.split(';').find_map(|it| it.trim().strip_prefix(key))
    }
    items("ratelimit").filter_map(move |(name, state)| {
        let (_, policy) = items("ratelimit-policy").find(|(it, _)| *it == name)?;
        let number = |all, key| parameter(all, key)?.parse().ok();
        parameter(policy, "qu=").is_none_or(|unit| unit == "\"requests\"").then_some(())?;
        let full_in = number(state, "t=").map(std::time::Duration::from_secs);
        Some((Counted::Requests, number(policy, "q=")?, number(state, "r=")?, full_in))
    })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn read(lines: &str) -> Vec<RateLimit> {
        let pairs = lines.lines().filter_map(|line| line.trim().split_once(": "));
        rate_limits(
            &pairs.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect(),
        )
    }

    fn limit(counted: Counted, limit: u64, remaining: u64, seconds: u64) -> RateLimit {
        RateLimit::new(counted, limit, remaining, Some(Duration::from_secs(seconds))).unwrap()
    }

    #[test]
    fn each_spelling_is_read_and_the_tighter_of_two_wins() {
        let openai = "x-ratelimit-limit-tokens: 900\nx-ratelimit-remaining-tokens: 800\nx-ratelimit-reset-tokens: 1s
            x-ratelimit-limit-project-tokens: 90\nx-ratelimit-remaining-project-tokens: 8\nx-ratelimit-reset-project-tokens: 6m0s";
        assert_eq!(read(openai), [limit(Counted::Tokens, 90, 8, 360)]);
        let anthropic = "date: Sat, 26 Dec 2026 10:00:00 GMT\nanthropic-ratelimit-input-tokens-limit: 50
            anthropic-ratelimit-input-tokens-remaining: 40\nanthropic-ratelimit-input-tokens-reset: 2026-12-26T10:00:12Z";
        assert_eq!(read(anthropic), [limit(Counted::InputTokens, 50, 40, 12)]);
        let ietf = "ratelimit-policy: \"a\";q=9;qu=\"content-bytes\", \"b\";q=100;w=60\nratelimit: \"a\";r=1;t=1, \"b\";r=50;t=30";
        assert_eq!(read(ietf), [limit(Counted::Requests, 100, 50, 30)]);
    }

    #[test]
    fn nonsense_means_unknown() {
        for (limit, remaining) in [("-1", "-1"), ("0", "0"), ("5", "6"), ("many", "1"), ("5", "-1")]
        {
            let lines = format!(
                "x-ratelimit-limit-requests: {limit}\nx-ratelimit-remaining-requests: {remaining}"
            );
            assert_eq!(read(&lines), [], "{limit} {remaining}");
        }
    }
}
