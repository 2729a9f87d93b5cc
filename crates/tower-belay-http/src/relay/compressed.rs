//! Some backends compress a reply unasked, which would hide a key in it.

use bytes::Bytes;
use futures_util::FutureExt;
use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_RANGE};
use http_body_util::BodyExt;

use crate::wire::decode::decode;
use crate::wire::redact::Redactor;
use crate::wire::{Body, media};

/// It is inflated on the caller's thread. An echo of a request's headers is far shorter.
const MOST_SEARCHED: usize = 1 << 20;

/// The plain body, if it has a key in it, or is text that cannot be searched first. Any other is left as it came.
pub(super) fn unpacked_if_leaking(headers: &mut HeaderMap, body: Body, keys: &Redactor) -> Body {
    if keys.is_empty() || !headers.contains_key(CONTENT_ENCODING) {
        return body;
    }
    let may_leak = match body.is_whole() {
        true => keys.appear_in(&start_of(headers.clone(), body.at_hand().clone())),
        // A range of compressed bytes cannot be inflated on its own.
        false => media::is_text(headers) && !headers.contains_key(CONTENT_RANGE),
    };
    if may_leak { decode(headers, body).unwrap_or_else(|unknown| unknown) } else { body }
}

fn start_of(mut headers: HeaderMap, packed: Bytes) -> Vec<u8> {
    let (Ok(mut body) | Err(mut body)) = decode(&mut headers, packed.into());
    let mut plain = Vec::new();
    while plain.len() < MOST_SEARCHED
        && let Some(Some(Ok(frame))) = body.frame().now_or_never()
    {
        plain.extend(frame.into_data().unwrap_or_default());
    }
    plain
}
