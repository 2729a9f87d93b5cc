//! Times the backends of one hedged call.

use std::time::Duration;

use tokio::time::Instant;

use super::hedge::Hedging;
use crate::util::after;

/// How soon a call that found the allowance spent looks again.
const SHORTEST_RECHECK: Duration = Duration::from_millis(100);

pub(super) struct Stopwatch {
    hedging: Hedging,
    /// The backends at work, by position, and when they started.
    running: Vec<(usize, Instant)>,
    /// When the next backup has to start, whatever the allowance says.
    last_chance: Option<Instant>,
}

impl Stopwatch {
    pub(super) fn new(hedging: &Hedging) -> Box<Self> {
        hedging.count_call();
        Box::new(Self { hedging: hedging.clone(), running: Vec::new(), last_chance: None })
    }

    /// Gives the time at which the backend at `position` will have been too slow.
    pub(super) fn started(
        &mut self,
        position: usize,
        last_chance: Option<Instant>,
    ) -> Option<Instant> {
        let now = Instant::now();
        self.last_chance = last_chance;
        self.running.push((position, now));
        self.hedging.delay(position).map(|delay| after(now, delay))
    }

    pub(super) fn ended(&mut self, position: usize, answered: bool) {
        for (_, since) in
            self.running.extract_if(.., |(it, _)| *it == position).filter(|_| answered)
        {
            self.hedging.record(position, since.elapsed(), false);
        }
    }

    /// Takes one hedge from the allowance, or says when to ask again.
    pub(super) fn may_hedge(&self, position: usize) -> Result<(), Instant> {
        let now = Instant::now();
        if self.last_chance.is_some_and(|at| at <= now) || self.hedging.try_spend() {
            return Ok(());
        }
        let delay = self.hedging.delay(position).unwrap_or_default().max(SHORTEST_RECHECK);
        let again = after(now, delay);
        Err(self.last_chance.map_or(again, |at| at.min(again)))
    }
}

impl Drop for Stopwatch {
    fn drop(&mut self) {
        for (position, since) in &self.running {
            self.hedging.record(*position, since.elapsed(), true);
        }
    }
}
