//! Decompresses a response that we need to read.

use std::io;
use std::pin::Pin;

use async_compression::tokio::bufread::{BrotliDecoder, GzipDecoder, ZlibDecoder, ZstdDecoder};
use futures_util::TryStreamExt;
use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH};
use http_body::Frame;
use http_body_util::BodyExt;
use tokio::io::AsyncRead;
use tokio_util::io::{ReaderStream, StreamReader};
use tower_belay::{Failure, Kind};

use super::Body;

/// The plain body, with `headers` changed to describe it. An unknown encoding comes back as `Err`.
///
/// It inflates only as it is read, so the limits on what is held also bound a decompression bomb.
pub(crate) fn decode(headers: &mut HeaderMap, body: Body) -> Result<Body, Body> {
    let Some(encoding) = headers.get(CONTENT_ENCODING) else { return Ok(body) };
    let source = |body: Body| StreamReader::new(body.into_data_stream().map_err(io::Error::other));
    let plain: Pin<Box<dyn AsyncRead + Send>> = match &*encoding.as_bytes().to_ascii_lowercase() {
        b"identity" => return Ok(body),
        b"gzip" | b"x-gzip" => {
            let mut decoder = GzipDecoder::new(source(body));
            decoder.multiple_members(true);
            Box::pin(decoder)
        }
        b"deflate" => Box::pin(ZlibDecoder::new(source(body))),
        b"br" => Box::pin(BrotliDecoder::new(source(body))),
        b"zstd" => {
            let mut decoder = ZstdDecoder::new(source(body));
            decoder.multiple_members(true);
            Box::pin(decoder)
        }
        _ => return Err(body),
    };
    headers.remove(CONTENT_ENCODING);
    headers.remove(CONTENT_LENGTH);
    let explain = |error: io::Error| {
        error.downcast::<Failure>().unwrap_or_else(|error| {
            let message = "the response could not be decompressed";
            Failure::new(Kind::ServerError).with_message(message).with_source(error)
        })
    };
    Ok(Body::from_frames(
        ReaderStream::with_capacity(plain, 16 << 10).map_ok(Frame::data).map_err(explain),
    ))
}
