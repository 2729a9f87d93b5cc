//! Cuts a stream into events, wherever its chunks happen to end.
//!
//! SSE parsers give neither an event's raw bytes, which we forward untouched, nor the `error:`
//! field and status comment that some servers send.

use std::borrow::Cow;

use bytes::{Bytes, BytesMut};
use http::{HeaderMap, StatusCode};

use crate::media;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    ServerSent,
    JsonLines,
}

impl Format {
    pub(crate) fn of(headers: &HeaderMap) -> Option<Self> {
        match &*media::of(headers) {
            "text/event-stream" => Some(Self::ServerSent),
            "application/x-ndjson" | "application/ndjson" => Some(Self::JsonLines),
            _ => None,
        }
    }
}

/// Looks at each byte once.
pub(super) struct Framer {
    format: Format,
    buffer: BytesMut,
    scanned: usize,
    line_start: usize,
    /// The last line ended in CR, so an LF that comes next belongs to it.
    after_cr: bool,
}

impl Framer {
    pub(super) fn new(format: Format) -> Self {
        Self { format, buffer: BytesMut::new(), scanned: 0, line_start: 0, after_cr: false }
    }

    pub(super) fn push(&mut self, chunk: &[u8]) {
        self.buffer.extend_from_slice(chunk);
    }

    /// The bytes of the event that is still arriving.
    pub(super) fn pending(&self) -> usize {
        self.buffer.len()
    }

    /// The next whole event, with its terminator.
    pub(super) fn next(&mut self) -> Option<Bytes> {
        loop {
            self.skip_lf_after_cr();
            let Some(offset) = memchr::memchr2(b'\n', b'\r', &self.buffer[self.scanned..]) else {
                self.scanned = self.buffer.len();
                return None;
            };
            let end = self.scanned + offset;
            let blank = end == self.line_start;
            self.after_cr = self.buffer[end] == b'\r';
            (self.scanned, self.line_start) = (end + 1, end + 1);
            if blank || self.format == Format::JsonLines {
                self.skip_lf_after_cr();
                return Some(self.take(self.scanned));
            }
        }
    }

    /// Whatever follows the last terminator.
    pub(super) fn rest(&mut self) -> Option<Bytes> {
        (!self.buffer.is_empty()).then(|| self.take(self.buffer.len()))
    }

    fn skip_lf_after_cr(&mut self) {
        if let Some(&byte) = self.buffer.get(self.scanned)
            && std::mem::take(&mut self.after_cr)
            && byte == b'\n'
        {
            self.scanned += 1;
            self.line_start += 1;
        }
    }

    fn take(&mut self, length: usize) -> Bytes {
        (self.scanned, self.line_start) = (0, 0);
        self.buffer.split_to(length).freeze()
    }
}

/// The parts of one event that bear on its meaning.
#[derive(Default)]
pub(super) struct Event<'a> {
    pub(super) data: Cow<'a, [u8]>,
    pub(super) is_error: bool,
    pub(super) status: Option<StatusCode>,
}

impl<'a> Event<'a> {
    pub(super) fn parse(format: Format, raw: &'a [u8]) -> Self {
        let raw = raw.strip_prefix("\u{feff}".as_bytes()).unwrap_or(raw);
        let mut event = Self::default();
        if format == Format::JsonLines {
            event.data = raw.trim_ascii().into();
            return event;
        }
        for line in raw.split(|byte| matches!(byte, b'\n' | b'\r')) {
            let Some(colon) = memchr::memchr(b':', line) else { continue };
            let value = line[colon + 1..].trim_ascii();
            match &line[..colon] {
                b"data" => event.append(value),
                b"event" => event.is_error |= value == b"error",
                // Older llama.cpp, and servers built on it.
                b"error" => {
                    event.is_error = true;
                    event.append(value);
                }
                // DashScope, as a field or as a comment.
                b"status" | b"" => {
                    let digits = value.strip_prefix(b"HTTP_STATUS/").unwrap_or(value);
                    let status = StatusCode::from_bytes(digits).ok().filter(|it| !it.is_success());
                    event.status = status.or(event.status);
                }
                _ => {}
            }
        }
        event
    }

    fn append(&mut self, line: &'a [u8]) {
        if self.data.is_empty() {
            self.data = line.into();
        } else {
            self.data.to_mut().push(b'\n');
            self.data.to_mut().extend_from_slice(line);
        }
    }
}
