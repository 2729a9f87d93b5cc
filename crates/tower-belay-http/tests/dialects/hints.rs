use std::time::Duration;

use crate::*;

/// 1,767,225,600 s after the epoch.
const DATE: (&str, &str) = ("date", "Thu, 01 Jan 2026 00:00:00 GMT");

fn hint(headers: &[(&str, &str)], body: &str) -> Option<u128> {
    let failure = read("compatible", 429, headers, body).expect_err("a 429");
    failure.retry_after().as_ref().map(Duration::as_millis)
}

#[test]
fn hints_in_headers() {
    let tokens_spent = ("x-ratelimit-remaining-tokens", "0");
    for (headers, millis) in [
        (&[("retry-after", "7")][..], Some(7_000)),
        (&[("retry-after", "1.5")], Some(1_500)),
        (&[DATE, ("retry-after", "Thu, 01 Jan 2026 00:00:09 GMT")], Some(9_000)),
        (&[DATE, ("retry-after", "Wed, 31 Dec 2025 00:00:00 GMT")], None),
        (&[("retry-after-ms", "250"), ("retry-after", "1")], Some(250)),
        (&[("retry-after-ms", "0"), ("retry-after", "1")], Some(1_000)),
        (&[("x-amz-retry-after", "1200")], Some(1_200)),
        (&[tokens_spent, ("x-ratelimit-reset-tokens", "1m0.052s")], Some(60_052)),
        (&[tokens_spent, ("x-ratelimit-reset-tokens", "12")], Some(12_000)),
        (
            &[
                tokens_spent,
                ("x-ratelimit-reset-tokens", "6ms"),
                ("x-ratelimit-reset-requests", "6m0s"),
            ],
            Some(6),
        ),
        (&[("x-ratelimit-remaining-tokens", "-1"), ("x-ratelimit-reset-tokens", "0")], None),
        (
            &[DATE, ("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", "1767225642")],
            Some(42_000),
        ),
        (
            &[
                DATE,
                ("anthropic-ratelimit-input-tokens-remaining", "0"),
                ("anthropic-ratelimit-input-tokens-reset", "2026-01-01T00:00:20Z"),
                ("anthropic-ratelimit-requests-remaining", "3"),
                ("anthropic-ratelimit-requests-reset", "1970-01-01T00:00:00Z"),
            ],
            Some(20_000),
        ),
        (&[("retry-after", "-5")], None),
        (&[("retry-after", "NaN")], None),
    ] {
        assert_eq!(hint(headers, ""), millis, "{headers:?}");
    }
}

#[test]
fn hints_in_bodies() {
    for (body, millis) in [
        (r#"{"error":{"message":"retry in 48.94s","details":[{"retryDelay":"48s"}]}}"#, 48_000),
        (r#"{"cloudflare_error":true,"retry_after":30}"#, 30_000),
        (r#"{"error":{"metadata":{"headers":{"X-RateLimit-Reset":"1767225603500"}}}}"#, 3_500),
        (r#"{"error":{"message":"Try again in 644ms. Or pay."}}"#, 644),
        (r#"{"error":{"message":"Try again in 9m38.016s."}}"#, 578_016),
        (r#"{"error":{"message":"Try again in 114h18m0s."}}"#, 411_480_000),
        (r#"{"error":{"message":"Retry in 48.939935699s."}}"#, 48_939),
        (r#"{"error":{"message":"Retry in 900.2ms"}}"#, 900),
        (r#"{"error":{"message":"Retry after 86400 seconds."}}"#, 86_400_000),
        (r#"{"error":{"message":"Try again after 1 second"}}"#, 1_000),
    ] {
        assert_eq!(hint(&[DATE], body), Some(millis), "{body}");
    }
}

#[test]
fn only_a_passing_fault_has_a_hint() {
    let daily = r#"{"error":{"message":"limit: 0","details":[{"retryDelay":"20s"}]}}"#;
    assert_eq!(read("gemini", 429, &[], daily).unwrap_err().retry_after(), None);
    let secondary = read("github", 403, &[], r#"{"message":"secondary rate limit"}"#);
    assert_eq!(secondary.unwrap_err().retry_after(), Some(Duration::from_secs(60)));
}
