use std::time::Duration;

use tower_belay::Delivery;
use tower_belay::Kind::*;

use super::{Rule, Sign};

/// Other GraphQL errors come beside partial data, which is the caller's to judge.
pub(super) const GITHUB_FAILS: &[Sign] = &[Sign::Is("errors/*/type", &["RATE_LIMITED"])];

pub(super) const GITHUB: &[Rule] = &[
    Rule::new(RateLimited)
        .status(&[403, 429])
        .phrase(&["secondary rate limit", "abuse detection"])
        .wait(Duration::from_secs(60)),
    // The last request of an allowance also sees none remaining, and can be forbidden all the same.
    Rule::new(Auth).status(&[403]).phrase(&["resource not accessible"]),
    Rule::new(RateLimited).status(&[403, 429]).header("x-ratelimit-remaining", "0"),
    Rule::new(RateLimited).code(&["RATE_LIMITED"]),
];

pub(super) const SLACK: &[Rule] = &[
    Rule::new(Auth).code(&["invalid_auth", "invalid_token", "not_authed", "action_prohibited"]),
    Rule::new(NotFound).code(&[
        "no_team",
        "no_service",
        "channel_not_found",
        "channel_is_archived",
    ]),
    Rule::new(InvalidRequest).code(&["invalid_payload", "no_text"]),
    Rule::new(RateLimited).code(&["ratelimited", "rate_limited"]),
];

pub(super) const FEISHU: &[Rule] = &[
    Rule::new(Auth).code(&["19001", "19021", "19022"]),
    Rule::new(RateLimited).code(&["9499"]).phrase(&["too many request"]),
    Rule::new(InvalidRequest).code(&["9499", "19024"]),
    Rule::new(RateLimited).code(&["11232"]),
];

pub(super) const WECOM: &[Rule] = &[
    Rule::new(Auth).code(&["93000"]),
    Rule::new(InvalidRequest).code(&["40058"]),
    Rule::new(RateLimited).code(&["45009"]),
];

pub(super) const JSON_RPC: &[Rule] = &[
    Rule::new(InvalidRequest)
        .code(&["-32700", "-32600", "-32601", "-32602", "-32020", "-32021", "-32022"]),
    Rule::new(NotFound).code(&["-32002"]),
    Rule::new(ServerError).code(&["-32603"]).delivery(Delivery::PossiblyExecuted),
];
