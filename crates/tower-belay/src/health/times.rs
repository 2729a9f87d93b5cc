//! How long a backend's answers take.

use std::collections::VecDeque;
use std::time::Duration;

const FEWEST_SAMPLES: usize = 20;
const SAMPLES_FOR_A_TAIL: usize = 300;
const MOST_SAMPLES: usize = 500;
/// The percentiles that are kept. They are worked out again when a tenth of the samples are new.
const PERCENTS: [u8; 9] = [2, 10, 25, 50, 75, 90, 95, 97, 99];

/// So few samples cannot show that an answer time is rarer than this.
pub(super) const LEAST_CHANCE: f64 = 0.03;

#[derive(Debug, Default)]
pub(crate) struct Times {
    /// In seconds, newest first.
    recent: VecDeque<f32>,
    unread: usize,
    is_learnt: bool,
    usual: Usual,
}

/// The time within which each of `PERCENTS` of the answers came.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usual([f32; PERCENTS.len()]);

impl Times {
    pub(crate) fn add(&mut self, took: Duration) {
        self.add_among(took, 0);
    }

    /// The first answers of a crowd are its quickest, so they teach little while most are `in_flight`.
    pub(super) fn add_among(&mut self, took: Duration, in_flight: u64) {
        self.recent.truncate(MOST_SAMPLES - 1);
        self.recent.reserve_exact(MOST_SAMPLES - self.recent.len());
        self.recent.push_front(took.as_secs_f32());
        self.unread += 1;
        self.is_learnt |=
            self.recent.len() >= (in_flight as usize * 3).clamp(FEWEST_SAMPLES, MOST_SAMPLES);
        // A run of slow answers should be learnt before it is taken for a fault.
        let surprises = self.recent[0] > self.usual.0[PERCENTS.len() - 1];
        if self.unread * 10 >= self.recent.len() || surprises {
            let sorted = &mut [0.0; MOST_SAMPLES][..self.recent.len()];
            sorted.iter_mut().zip(&self.recent).for_each(|(copy, time)| *copy = *time);
            sorted.sort_unstable_by(f32::total_cmp);
            let at = |percent: u8| sorted[sorted.len() * usize::from(percent) / 100];
            (self.usual, self.unread) = (Usual(PERCENTS.map(at)), 0);
            if let ([.., slowest], true) = (&mut self.usual.0, sorted.len() < SAMPLES_FOR_A_TAIL) {
                // This is where a log-normal distribution would have it.
                *slowest = slowest.max(at(50) * (at(90) / at(50).max(0.001)).min(10.0).powf(1.8));
            }
        }
    }

    /// From however few answers. With none, every time is zero.
    pub(crate) fn so_far(&self) -> Usual {
        self.usual
    }

    /// From enough answers to judge others by.
    pub(crate) fn learnt(&self) -> Option<Usual> {
        self.is_learnt.then_some(self.usual)
    }
}

impl Usual {
    pub(crate) fn within(self, percent: u8) -> Duration {
        Duration::from_secs_f32(self.0[PERCENTS.partition_point(|it| *it < percent)])
    }

    /// The share of answers that take `seconds` or longer.
    pub(super) fn chance_of(self, seconds: f32) -> f64 {
        let next = self.0.partition_point(|it| *it < seconds);
        let percent = match (next.checked_sub(1), self.0.get(next)) {
            (Some(last), Some(end)) => {
                let part = (seconds - self.0[last]) / (end - self.0[last]);
                f32::from(PERCENTS[last]) + part * f32::from(PERCENTS[next] - PERCENTS[last])
            }
            (None, _) => 0.0,
            (_, None) => 100.0,
        };
        f64::from(1.0 - percent / 100.0).max(LEAST_CHANCE)
    }
}
