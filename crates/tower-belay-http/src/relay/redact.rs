//! Blanks keys in a body, wherever its chunks end, without changing its length.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use memchr::memmem;

pub(super) struct Redactor {
    keys: Arc<[String]>,
    /// The end of the last chunk, where that may be the start of a key.
    pub(super) held: Bytes,
}

impl Redactor {
    pub(super) fn new(keys: Arc<[String]>) -> Self {
        Self { keys, held: Bytes::new() }
    }

    pub(super) fn pass(&mut self, chunk: Bytes) -> Bytes {
        let mut chunk =
            if self.held.is_empty() { chunk } else { [&self.held[..], &chunk].concat().into() };
        for key in self.keys.iter() {
            let places: Vec<_> = memmem::find_iter(&chunk, key).collect();
            if !places.is_empty() {
                let mut blanked = BytesMut::from(chunk);
                places.into_iter().for_each(|at| blanked[at..at + key.len()].fill(b'*'));
                chunk = blanked.freeze();
            }
        }
        let begun = |key: &String| {
            (1..key.len()).rfind(|length| chunk.ends_with(&key.as_bytes()[..*length]))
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
            let mut redactor = Redactor::new(["sk-123".to_owned()].into());
            let passed =
                [redactor.pass(text.slice(..at)), redactor.pass(text.slice(at..)), redactor.held];
            assert_eq!(passed.concat(), b"sk-****** and ******, not sk-12");
        }
    }
}
