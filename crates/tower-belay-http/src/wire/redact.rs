//! Blanks keys in a body, wherever its chunks end, without changing its length.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use http::{HeaderMap, HeaderValue};
use memchr::memmem::Finder;

pub(crate) struct Redactor {
    keys: Arc<[Finder<'static>]>,
    /// The end of the last chunk, where that may be the start of a key.
    pub(crate) held: Bytes,
}

impl Redactor {
    pub(crate) fn new(keys: Arc<[Finder<'static>]>) -> Self {
        Self { keys, held: Bytes::new() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    pub(crate) fn appear_in(&self, bytes: &[u8]) -> bool {
        self.keys.iter().any(|key| key.find(bytes).is_some())
    }

    pub(crate) fn scrub_headers(&self, headers: &mut HeaderMap) {
        headers
            .values_mut()
            .filter(|value| self.appear_in(value.as_bytes()))
            .for_each(|value| *value = HeaderValue::from_static("[redacted]"));
    }

    /// For a chunk that no other follows.
    pub(crate) fn blank(&self, mut chunk: Bytes) -> Bytes {
        for key in self.keys.iter() {
            let places: Vec<_> = key.find_iter(&chunk).collect();
            let key = key.needle();
            if !places.is_empty() {
                let mut blanked = BytesMut::from(chunk);
                places.into_iter().for_each(|at| blanked[at..at + key.len()].fill(b'*'));
                chunk = blanked.freeze();
            }
        }
        chunk
    }

    pub(crate) fn pass(&mut self, chunk: Bytes) -> Bytes {
        let chunk =
            if self.held.is_empty() { chunk } else { [&self.held[..], &chunk].concat().into() };
        let mut chunk = self.blank(chunk);
        // An event ends in a line break, and no key has one.
        if chunk.ends_with(b"\n") {
            self.held.clear();
            return chunk;
        }
        let begun = |key: &Finder<'_>| {
            let starts = (1..key.needle().len()).map(|length| &key.needle()[..length]);
            starts
                .rev()
                .find(|start| chunk.last() == start.last() && chunk.ends_with(start))
                .map(<[u8]>::len)
        };
        let length = self.keys.iter().filter_map(begun).max().unwrap_or(0);
        self.held = chunk.split_off(chunk.len() - length);
        chunk
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_blanked_wherever_the_chunks_end() {
        let text = Bytes::from_static(b"sk-sk-123 and sk-123, not sk-12");
        for at in 0..=text.len() {
            let mut redactor = Redactor::new([Finder::new("sk-123")].into());
            let passed =
                [redactor.pass(text.slice(..at)), redactor.pass(text.slice(at..)), redactor.held];
            assert_eq!(passed.concat(), b"sk-****** and ******, not sk-12");
        }
    }
}
