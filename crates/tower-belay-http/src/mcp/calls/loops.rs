//! Notices a model that keeps making the same calls and getting the same results.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use hashlink::LruCache;
use tokio::time::Instant;
use tower_belay::{Failure, Limit};

use super::under_way::Digest;
use crate::wire::lock;

const REMEMBERED: usize = 256;
/// After this long, the result may have changed by itself.
const LAPSES: Duration = Duration::from_mins(1);

/// For each conversation, the calls since it last got a result that was new.
pub(super) struct Loops(Mutex<LruCache<Digest, VecDeque<Seen>>>);

struct Seen {
    call: Digest,
    result: Digest,
    times: u32,
    latest: Instant,
}

impl Default for Loops {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(10_000)))
    }
}

impl Loops {
    pub(super) fn check(
        &self,
        conversation: Digest,
        call: Digest,
        most: u32,
    ) -> Result<(), Failure> {
        let mut all = lock(&self.0);
        let mut seen = all.get(&conversation).into_iter().flatten();
        match seen.any(|it| it.call == call && it.times >= most && it.latest.elapsed() < LAPSES) {
            true => Err(Limit::Repeats.reached()),
            false => Ok(()),
        }
    }

    pub(super) fn note(&self, conversation: Digest, call: Digest, result: Digest) {
        let mut all = lock(&self.0);
        let mut seen = all.remove(&conversation).unwrap_or_default();
        let earlier = seen.iter().position(|it| it.call == call).and_then(|at| seen.remove(at));
        let times = earlier.filter(|it| it.result == result).map_or(0, |it| it.times);
        // Something has changed, which may have changed the other results too.
        if times == 0 {
            seen.iter_mut().for_each(|it| it.times = 1);
        }
        seen.truncate(REMEMBERED - 1);
        seen.push_front(Seen { call, result, times: times + 1, latest: Instant::now() });
        all.insert(conversation, seen);
    }
}
