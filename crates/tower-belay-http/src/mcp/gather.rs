//! Reads one message at a time, in bounded memory. Of one that is too long, it keeps whose it is.

use std::io;

use bytes::Bytes;
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};
use tower_belay::{Delivery, Failure, Kind};

use super::message::RpcMessage;

const LONGEST_OUTLINE: usize = 4 << 10;

pub(super) enum Gathered {
    Whole(Bytes),
    /// With the message's id and method, and an empty body.
    TooLong(Option<RpcMessage>),
}

pub(super) struct Gather {
    limit: usize,
    text: Vec<u8>,
    outline: Option<Outline>,
}

impl Gather {
    pub(super) fn new(limit: usize) -> Self {
        Self { limit, text: Vec::new(), outline: None }
    }

    pub(super) fn push(&mut self, bytes: &[u8]) {
        if self.outline.is_none() && self.text.len() + bytes.len() > self.limit {
            self.outline.insert(Outline::default()).push(&std::mem::take(&mut self.text));
        }
        match &mut self.outline {
            Some(outline) => outline.push(bytes),
            None => self.text.extend_from_slice(bytes),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.text.is_empty() && self.outline.is_none()
    }

    pub(super) fn take(&mut self) -> Gathered {
        match self.outline.take() {
            Some(outline) => Gathered::TooLong(RpcMessage::parse(outline.kept)),
            None => Gathered::Whole(std::mem::take(&mut self.text).into()),
        }
    }
}

/// The id and method of a message that cannot be read whole.
pub(super) fn outline(text: &[u8]) -> Option<RpcMessage> {
    let mut outline = Outline::default();
    outline.push(text);
    RpcMessage::parse(outline.kept)
}

/// The top level of an object. An id can come after a result of any length.
#[derive(Default)]
struct Outline {
    kept: Vec<u8>,
    depth: usize,
    in_string: bool,
    is_escaped: bool,
}

impl Outline {
    fn push(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            let before = self.depth;
            match byte {
                _ if self.is_escaped => self.is_escaped = false,
                b'\\' if self.in_string => self.is_escaped = true,
                b'"' if before > 0 => self.in_string = !self.in_string,
                _ if self.in_string => {}
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' => self.depth = before.saturating_sub(1),
                _ => {}
            }
            if (before == 1 || self.depth == 1) && self.kept.len() < LONGEST_OUTLINE {
                self.kept.push(byte);
            }
        }
    }
}

pub(super) fn too_long(limit: usize) -> Failure {
    Failure::new(Kind::Malformed)
        .with_message(format!(
            "the server's reply is longer than the limit of {limit} bytes, so ask for less"
        ))
        .with_delivery(Delivery::PossiblyExecuted)
        .only_this_request()
}

pub(super) fn unreadable() -> Failure {
    Failure::new(Kind::Malformed).with_message("the server's reply is not JSON-RPC")
}

/// What the sender of a request that was too long is told.
pub(super) fn refusal(request: Option<&RpcMessage>, limit: usize) -> RpcMessage {
    let why = format!("belay: the message is longer than the limit of {limit} bytes");
    RpcMessage::error_for(request.and_then(RpcMessage::id), -32600, &why)
}

pub(super) struct Lines<R> {
    reader: BufReader<R>,
    gather: Gather,
}

impl<R: AsyncRead + Unpin> Lines<R> {
    pub(super) fn new(reader: R, limit: usize) -> Self {
        Self { reader: BufReader::with_capacity(64 << 10, reader), gather: Gather::new(limit) }
    }

    /// The next line that is not blank, without the white space or byte-order mark around it.
    pub(super) async fn next(&mut self) -> io::Result<Option<Gathered>> {
        loop {
            let bytes = self.reader.fill_buf().await?;
            let (end, length) = (memchr::memchr(b'\n', bytes), bytes.len());
            self.gather.push(&bytes[..end.unwrap_or(length)]);
            self.reader.consume(end.map_or(length, |at| at + 1));
            if length == 0 && self.gather.is_empty() {
                return Ok(None);
            }
            match (end.is_some() || length == 0).then(|| self.gather.take()) {
                Some(Gathered::Whole(line)) if trim(&line).is_empty() => {}
                Some(Gathered::Whole(line)) => return Ok(Some(Gathered::Whole(trim(&line)))),
                Some(too_long) => return Ok(Some(too_long)),
                None => {}
            }
        }
    }
}

pub(super) fn trim(text: &Bytes) -> Bytes {
    text.slice_ref(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).trim_ascii())
}
