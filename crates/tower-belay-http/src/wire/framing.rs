//! Cuts a stream into events, wherever its chunks happen to end.
//!
//! SSE parsers give neither an event's raw bytes, which we forward untouched, nor the `error:`
//! field and status comment that some servers send.

use std::borrow::Cow;

use http::{HeaderMap, StatusCode};

use super::media;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    ServerSent,
    JsonLines,
}

impl Format {
    pub(crate) fn of(headers: &HeaderMap) -> Option<Self> {
        const TYPES: [(&str, Format); 3] = [
            ("text/event-stream", Format::ServerSent),
            ("application/x-ndjson", Format::JsonLines),
            ("application/ndjson", Format::JsonLines),
        ];
        TYPES.into_iter().find(|(name, _)| media::is(headers, name)).map(|(_, format)| format)
    }
}

/// Finds where events end. It keeps no bytes, only where it stands in a line.
#[derive(Clone, Copy)]
pub(crate) struct Framer {
    format: Format,
    line_has_text: bool,
    /// The last line ended in CR, so an LF that comes next belongs to it.
    after_cr: bool,
}

impl Framer {
    pub(crate) fn new(format: Format) -> Self {
        Self { format, line_has_text: false, after_cr: false }
    }

    /// Reads `bytes` to the end of the event in progress, and returns how many that took, with
    /// the terminator. `None` means that it has read them all, and the event goes on.
    pub(crate) fn read_event(&mut self, bytes: &[u8]) -> Option<usize> {
        let mut at = self.lf_after_cr(bytes);
        loop {
            let rest = &bytes[at..];
            let is_blank = matches!(rest, [b'\n' | b'\r', ..]);
            let Some(length) =
                is_blank.then_some(0).or_else(|| memchr::memchr2(b'\n', b'\r', rest))
            else {
                self.line_has_text |= !rest.is_empty();
                return None;
            };
            let had_text = std::mem::take(&mut self.line_has_text) || !is_blank;
            self.after_cr = rest[length] == b'\r';
            at += length + 1;
            at += self.lf_after_cr(&bytes[at..]);
            if !had_text || self.format == Format::JsonLines {
                return Some(at);
            }
        }
    }

    fn lf_after_cr(&mut self, bytes: &[u8]) -> usize {
        bytes
            .first()
            .map_or(0, |byte| usize::from(std::mem::take(&mut self.after_cr) && *byte == b'\n'))
    }
}

/// The events in `bytes`, which begin and end between two.
pub(crate) fn server_sent(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let length = Framer::new(Format::ServerSent).read_event(bytes).unwrap_or(bytes.len());
        bytes.split_off(..length).filter(|event| !event.is_empty())
    })
}

/// Writes one event, with a `name` if its API has those.
#[cfg(feature = "translate")]
pub(crate) fn write_event(out: &mut Vec<u8>, name: Option<&str>, data: impl super::json::Write) {
    name.into_iter().for_each(|name| out.extend_from_slice(format!("event: {name}\n").as_bytes()));
    out.extend_from_slice(b"data: ");
    let start = out.len();
    data.write(out);
    // Pieces of a backend's JSON may have line breaks between their tokens.
    out[start..]
        .iter_mut()
        .filter(|byte| matches!(byte, b'\n' | b'\r'))
        .for_each(|byte| *byte = b' ');
    out.extend_from_slice(b"\n\n");
}

/// The parts of one event that bear on its meaning.
#[derive(Default)]
pub(crate) struct Event<'a> {
    pub(crate) data: Cow<'a, [u8]>,
    pub(crate) is_error: bool,
    pub(crate) status: Option<StatusCode>,
}

impl<'a> Event<'a> {
    pub(crate) fn parse(format: Format, raw: &'a [u8]) -> Self {
        let raw = raw.strip_prefix("\u{feff}".as_bytes()).unwrap_or(raw);
        let mut event = Self::default();
        if format == Format::JsonLines {
            event.data = raw.trim_ascii().into();
            return event;
        }
        let mut rest = raw.trim_ascii_end();
        while !rest.is_empty() {
            let (line, after) =
                rest.split_at(memchr::memchr2(b'\n', b'\r', rest).unwrap_or(rest.len()));
            rest = after.get(1..).unwrap_or_default();
            let Some(colon) = line.iter().position(|byte| *byte == b':') else { continue };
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
