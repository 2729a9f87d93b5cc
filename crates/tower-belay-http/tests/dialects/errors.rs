use tower_belay::{Delivery, Stop};

use crate::*;

#[test]
fn errors_get_their_kinds() {
    check(include_str!("errors.txt"));
}

#[test]
fn bedrock_names_its_error_in_a_header() {
    for (name, status, kind) in [
        ("ModelNotReadyException:http://internal/", 429, Kind::Overloaded),
        ("ThrottlingException", 429, Kind::RateLimited),
        ("ServiceQuotaExceededException:x", 400, Kind::QuotaExhausted),
        ("UnrecognizedClientException:x", 403, Kind::Auth),
    ] {
        let result = read("bedrock", status, &[("x-amzn-errortype", name)], r#"{"message":"m"}"#);
        assert_eq!(verdict(&result), Some(kind), "{name}");
    }
}

#[test]
fn githubs_403_is_a_rate_limit_when_none_remain() {
    let remaining =
        |count| verdict(&read("github", 403, &[("x-ratelimit-remaining", count)], "{}"));
    assert_eq!(["0", "7"].map(remaining), [Some(Kind::RateLimited), Some(Kind::Auth)]);
}

#[test]
fn x_should_retry_overrules_the_status() {
    let declined = read("openai", 500, &[("x-should-retry", "false")], "").unwrap_err();
    assert_eq!(declined.stop(), Some(Stop::ServerDeclined));
    assert_eq!(
        verdict(&read("openai", 409, &[("x-should-retry", "true")], "")),
        Some(Kind::ServerError)
    );
}

#[test]
fn a_tools_503_was_rejected_only_if_it_says_when_to_return() {
    let delivery = |headers| read("http", 503, headers, "").unwrap_err().delivery();
    assert_eq!(delivery(&[]), Delivery::PossiblyExecuted);
    assert_eq!(delivery(&[("retry-after", "1")]), Delivery::Rejected);
}
