//! When a slow attempt is given a rival, and how often.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::health::Times;
use crate::util::lock;

const CALLS_FOR_A_HEDGE: u32 = 10;
/// In hedges. Slow attempts come in bursts, so quiet times are saved up.
const FIRST_ALLOWANCE: u32 = 10;
const MOST_SAVED: u32 = 100;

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
    backends: Vec<Times>,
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
                let usual =
                    [position, 0].into_iter().find_map(|at| state.backends.get(at)?.learnt());
                usual.map(|it| it.within(95).mul_f32(1.1))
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
        backends.resize_with(backends.len().max(position + 1), Times::default);
        backends[position].add(took);
    }
}
