//! How long a server wants us to wait, in every spelling that providers use.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use http::HeaderMap;
use tower_belay::Kind;

use super::complaint::{Complaint, texts};
use super::limits::HEADERS;
use crate::wire::json::Json;

const LEAD_INS: &[&str] = &["try again in ", "retry in ", "retry after ", "try again after "];

/// The most exact hint comes first. Zero is no hint: Azure sends it beside a real one.
pub(super) fn find(error: &Complaint<'_>, kind: Kind) -> Option<Duration> {
    let Complaint { headers, json, lowercase_message, .. } = error;
    let header = |name| text(headers, name);
    let clock = Clock::of(headers);

    let millis = |name| Some(seconds(header(name)?)? / 1_000);
    let retry_after = header("retry-after").and_then(|value| {
        seconds(value).or_else(|| clock.until(httpdate::parse_http_date(value).ok()?))
    });
    let in_body = |paths| texts(*json, paths).into_iter().next();
    let structured = in_body(&["error/details/*/retryDelay", "retry_after"]);
    // A reset says when a limit is whole again, which matters only for a limit that was reached.
    let exhausted = HEADERS.iter().filter(|(_, [_, remaining, _])| header(remaining) == Some("0"));
    let reset = exhausted.filter_map(|(_, [.., reset])| header(reset));
    let relayed = json.find("error/metadata/headers", relayed_reset);
    let reset = reset.chain(relayed.as_deref()).filter_map(|reset| reset_time(reset, &clock)).max();

    [
        millis("retry-after-ms"),
        millis("x-amz-retry-after"),
        retry_after,
        structured.as_deref().and_then(span),
        reset.filter(|_| kind == Kind::RateLimited),
        in_message(lowercase_message),
    ]
    .into_iter()
    .flatten()
    .find(|wait| !wait.is_zero())
}

/// Absolute times are measured on the server's clock, where it shows us one.
pub(super) struct Clock(SystemTime);

impl Clock {
    pub(super) fn of(headers: &HeaderMap) -> Self {
        let date = text(headers, "date").and_then(|date| httpdate::parse_http_date(date).ok());
        Self(date.unwrap_or_else(SystemTime::now))
    }

    fn until(&self, time: SystemTime) -> Option<Duration> {
        time.duration_since(self.0).ok()
    }
}

pub(super) fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    Some(headers.get(name)?.to_str().ok()?.trim())
}

/// OpenRouter copies the reset header into its error body.
fn relayed_reset(headers: Json<'_>) -> Option<String> {
    let mut reset = None;
    headers.fields(|name, value| {
        if name.eq_ignore_ascii_case(b"x-ratelimit-reset") {
            reset = value.as_text().map(Into::into);
        }
    });
    reset
}

/// A plain number of seconds. One too large to hold is the longest wait, not the absence of one.
fn seconds(text: &str) -> Option<Duration> {
    let plain = text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    let seconds = text.parse().ok().filter(|_| plain)?;
    Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

/// Seconds, or a duration with units such as `1m0.052s`.
fn span(text: &str) -> Option<Duration> {
    seconds(text).or_else(|| humantime::parse_duration(text).ok())
}

/// A span, an RFC 3339 time, or seconds or milliseconds since the epoch.
pub(super) fn reset_time(text: &str, clock: &Clock) -> Option<Duration> {
    // No limit takes 31 years to reset, and no clock is set to before 2001.
    const EPOCH_SECONDS: Duration = Duration::from_secs(1_000_000_000);
    match span(text) {
        Some(span) if span < EPOCH_SECONDS => Some(span),
        Some(span) if span < EPOCH_SECONDS * 1_000 => clock.until(UNIX_EPOCH.checked_add(span)?),
        Some(millis) => clock.until(UNIX_EPOCH.checked_add(millis / 1_000)?),
        None => clock.until(humantime::parse_rfc3339(text).ok()?),
    }
}

fn in_message(message: &str) -> Option<Duration> {
    LEAD_INS.iter().find_map(|lead_in| {
        let words = message.split_once(lead_in)?.1.split_whitespace();
        let mut words =
            words.map(|word| word.trim_end_matches(|c: char| !c.is_ascii_alphanumeric()));
        let amount = words.next()?;
        // The unit is either attached, as in `644ms`, or the next word, as in `33 seconds`.
        let unit = if seconds(amount).is_some() { words.next()? } else { "" };
        humantime::parse_duration(&format!("{amount}{unit}")).ok()
    })
}
