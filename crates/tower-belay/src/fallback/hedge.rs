//! When a slow attempt is given a rival, and how often.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::util::lock;

const CALLS_FOR_A_HEDGE: u32 = 10;
/// In hedges. Slow attempts come in bursts, so quiet times are saved up.
const FIRST_ALLOWANCE: u32 = 10;
const MOST_SAVED: u32 = 100;

const FEWEST_SAMPLES: usize = 20;
const MOST_SAMPLES: usize = 500;
const LEARN_EVERY: usize = 10;

/// How long a backend has before the next one is asked too: see
/// [`FallbackLayer::hedge`](super::FallbackLayer::hedge).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Hedge {
    /// This long.
    After(Duration),
    /// A tenth longer than 95% of its last 500 calls took. Nothing is hedged until there are 20.
    Auto,
}

/// What the calls of one chain share.
#[derive(Clone)]
pub(super) struct Hedging {
    delay: Hedge,
    state: Arc<Mutex<State>>,
}

struct State {
    /// In calls.
    allowance: u32,
    /// By position in the chain.
    backends: Vec<Latencies>,
}

#[derive(Default)]
struct Latencies {
    recent: VecDeque<Duration>,
    unread: usize,
    delay: Option<Duration>,
}

impl Hedging {
    pub(super) fn new(delay: Hedge) -> Self {
        let state = State { allowance: FIRST_ALLOWANCE * CALLS_FOR_A_HEDGE, backends: Vec::new() };
        Self { delay, state: Arc::new(Mutex::new(state)) }
    }

    pub(super) fn count_call(&self) {
        let allowance = &mut lock(&self.state).allowance;
        *allowance = (*allowance + 1).min(MOST_SAVED * CALLS_FOR_A_HEDGE);
    }

    pub(super) fn try_spend(&self) -> bool {
        let allowance = &mut lock(&self.state).allowance;
        allowance.checked_sub(CALLS_FOR_A_HEDGE).map(|left| *allowance = left).is_some()
    }

    /// A backup that has had too few calls is given the primary's time.
    pub(super) fn delay(&self, position: usize) -> Option<Duration> {
        match self.delay {
            Hedge::After(delay) => Some(delay),
            Hedge::Auto => {
                let state = lock(&self.state);
                [position, 0].into_iter().find_map(|at| state.backends.get(at)?.delay)
            }
        }
    }

    /// Leaving slow attempts out because they were cancelled would drag the delay down. One that
    /// was cancelled early says nothing.
    pub(super) fn record(&self, position: usize, took: Duration, was_cancelled: bool) {
        if self.delay != Hedge::Auto
            || (was_cancelled && self.delay(position).is_some_and(|it| took < it))
        {
            return;
        }
        let backends = &mut lock(&self.state).backends;
        backends.resize_with(backends.len().max(position + 1), Latencies::default);
        backends[position].add(took);
    }
}

impl Latencies {
    fn add(&mut self, took: Duration) {
        self.recent.truncate(MOST_SAMPLES - 1);
        self.recent.push_front(took);
        self.unread += 1;
        if self.recent.len() >= FEWEST_SAMPLES && self.unread >= LEARN_EVERY {
            let mut times = Vec::from(self.recent.clone());
            let (_, slow, _) = times.select_nth_unstable((self.recent.len() - 1) * 95 / 100);
            (self.delay, self.unread) = (Some(slow.saturating_add(*slow / 10)), 0);
        }
    }
}
