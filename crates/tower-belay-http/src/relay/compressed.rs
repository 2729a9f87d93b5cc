//! Some backends compress a reply unasked, which would hide a key in it.

use bytes::Bytes;
use futures_util::FutureExt;
use http::HeaderMap;
use http::header::CONTENT_ENCODING;
use http_body_util::BodyExt;

use crate::wire::Body;
use crate::wire::decode::decode;
use crate::wire::redact::Redactor;

/// It is inflated on the caller's thread. An echo of a request's headers is far shorter.
const MOST_SEARCHED: usize = 1 << 20;

/// The plain body, if it is held and has a key in it. Any other is left as it came.
pub(super) fn unpacked_if_leaking(headers: &mut HeaderMap, body: Body, keys: &Redactor) -> Body {
    if !headers.contains_key(CONTENT_ENCODING) {
        return body;
    }
    match body.into_whole() {
        Ok(packed) if keys.appear_in(&start_of(headers.clone(), packed.clone())) => {
            decode(headers, packed.into()).unwrap_or_else(|unknown| unknown)
        }
        Ok(packed) => packed.into(),
        Err(live) => live,
    }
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
