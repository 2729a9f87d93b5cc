//! The headers that carry an idempotency key.

use http::{HeaderMap, HeaderName, HeaderValue};

/// The value of the standard's own header, unless it is empty.
pub(crate) fn key(headers: &HeaderMap) -> Option<&HeaderValue> {
    headers.get("idempotency-key").filter(|it| !it.is_empty())
}

/// The value of any header that [carries a key](carries_key).
pub(crate) fn any_key(headers: &HeaderMap) -> Option<&HeaderValue> {
    headers.iter().find(|(name, key)| carries_key(name) && !key.is_empty()).map(|(_, key)| key)
}

/// Besides the standard's own: `X-Idempotency-Key`, `Idempotence-Key`, `X-Payout-Idempotency`, PayPal's and OData's.
pub(crate) fn carries_key(name: &HeaderName) -> bool {
    let name = name.as_str();
    let ends_as_a_key =
        || ["key", "token", "-id", "idempotency"].iter().any(|it| name.ends_with(it));
    matches!(name, "paypal-request-id" | "repeatability-request-id")
        || (name.contains("idempoten") && ends_as_a_key())
}
