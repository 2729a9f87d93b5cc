//! Finds the usage in an answer that is too large to hold, as it passes.

use http::HeaderMap;
use memchr::memmem;
use tower_belay::Usage;

use super::Tally;

/// No larger member of the answer is looked into.
const LARGEST_MEMBER: usize = 16 << 10;

pub(crate) struct Skim {
    tally: Tally,
    /// The bracket that the answer opens with, and then its current member while that is small.
    member: Vec<u8>,
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl Skim {
    pub(crate) fn new(tally: Tally) -> Self {
        Self { tally, member: Vec::new(), depth: 0, is_in_string: false, is_escaped: false }
    }

    pub(crate) fn push(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            match byte {
                _ if std::mem::take(&mut self.is_escaped) => {}
                b'\\' => self.is_escaped = true,
                b'"' => self.is_in_string = !self.is_in_string,
                _ if self.is_in_string => {}
                b'{' | b'[' => self.depth += 1,
                b',' | b'}' | b']' if self.depth == 1 => {
                    self.end_member();
                    continue;
                }
                b'}' | b']' => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
            if self.depth > 0 && self.member.len() <= LARGEST_MEMBER {
                self.member.push(byte);
            }
        }
    }

    fn end_member(&mut self) {
        let may_count =
            ["oken", "_count"].iter().any(|it| memmem::find(&self.member, it.as_bytes()).is_some());
        if may_count && self.member.len() <= LARGEST_MEMBER {
            self.member.push(if self.member[0] == b'{' { b'}' } else { b']' });
            _ = self.tally.absorb_whole(&self.member, &HeaderMap::new());
        }
        self.member.truncate(1);
    }

    pub(crate) fn usage(&self) -> Option<Usage> {
        self.tally.report().billed()
    }
}
