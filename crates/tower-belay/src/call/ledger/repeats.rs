//! Notices an agent that is going round in circles.

use std::collections::VecDeque;

/// Wide enough to see a loop of several steps come round again.
const REMEMBERED: usize = 64;

#[derive(Default)]
pub(super) struct Repeats {
    recent: VecDeque<u64>,
    /// The most times that one fingerprint has come back.
    pub(super) most: u64,
}

impl Repeats {
    pub(super) fn record(&mut self, fingerprint: u64) {
        let before = self.recent.iter().filter(|earlier| **earlier == fingerprint).count();
        self.most = self.most.max(before as u64);
        if self.recent.len() == REMEMBERED {
            self.recent.pop_front();
        }
        self.recent.push_back(fingerprint);
    }
}
