//! How long to wait: a pure function of the settings, the history and one random number.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::util::lock;

/// How waits are spread, so that clients that failed together do not return together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Jitter {
    /// Anywhere from zero to the exponential wait.
    #[default]
    Full,
    /// From half the exponential wait to all of it.
    Equal,
    /// From the first wait to three times the previous one.
    Decorrelated,
    /// Exactly the exponential wait, or the server's hint.
    None,
}

/// Waits that double up to a cap. Jitter comes after the cap, so it still spreads them there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backoff {
    pub(super) first: Duration,
    pub(super) cap: Duration,
    jitter: Jitter,
}

impl Default for Backoff {
    /// From 1 s to 30 s, with full jitter.
    fn default() -> Self {
        Self::exponential(Duration::from_secs(1), Duration::from_secs(30))
    }
}

impl Backoff {
    /// Starts at `first` and doubles up to `cap`, with full jitter.
    pub const fn exponential(first: Duration, cap: Duration) -> Self {
        Self { first, cap, jitter: Jitter::Full }
    }

    /// Chooses another kind of jitter.
    #[must_use]
    pub const fn jitter(self, jitter: Jitter) -> Self {
        Self { jitter, ..self }
    }

    /// The wait after `retries` earlier ones, the last of which was `previous`. `roll` is in 0..1.
    pub(super) fn wait(self, retries: u32, previous: Duration, roll: f64) -> Duration {
        let doubled = self.first.as_secs_f64() * f64::from(retries.min(128)).exp2();
        let ceiling = Duration::try_from_secs_f64(doubled).map_or(self.cap, |it| it.min(self.cap));
        match self.jitter {
            Jitter::Full => between(Duration::ZERO, ceiling, roll),
            Jitter::Equal => between(ceiling / 2, ceiling, roll),
            Jitter::Decorrelated => {
                let high = previous.max(self.first).saturating_mul(3).min(self.cap);
                // A first wait near the cap would leave no room to spread.
                between(self.first.min(high / 2), high, roll)
            }
            Jitter::None => ceiling,
        }
    }

    /// A wait of at least `hint`, and at most `slack` more.
    ///
    /// Every client gets the same hint, so without the spread they would all wake together.
    pub(super) fn after_hint(self, hint: Duration, slack: Duration, roll: f64) -> Duration {
        let spread = match self.jitter {
            Jitter::None => Duration::ZERO,
            _ => hint.min(self.first).max(hint / 4).min(slack),
        };
        between(hint, hint.saturating_add(spread), roll)
    }
}

/// Where a layer's jitter comes from.
#[derive(Clone, Default)]
pub(super) struct Dice(Option<Arc<Mutex<StdRng>>>);

impl Dice {
    pub(super) fn new(seed: Option<u64>) -> Self {
        Self(seed.map(|seed| Arc::new(Mutex::new(StdRng::seed_from_u64(seed)))))
    }

    /// A number in 0..1.
    pub(super) fn roll(&self) -> f64 {
        self.0.as_ref().map_or_else(rand::random, |seeded| lock(seeded).random())
    }
}

fn between(low: Duration, high: Duration, roll: f64) -> Duration {
    let span = high.saturating_sub(low);
    low + Duration::try_from_secs_f64(span.as_secs_f64() * roll).map_or(span, |it| it.min(span))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    const JITTERS: [Jitter; 4] = [Jitter::Full, Jitter::Equal, Jitter::Decorrelated, Jitter::None];

    fn duration() -> impl Strategy<Value = Duration> {
        prop_oneof![
            Just(Duration::ZERO),
            Just(Duration::MAX),
            (0..100_000u64).prop_map(Duration::from_millis),
            any::<u64>().prop_map(Duration::from_secs),
        ]
    }

    fn backoff() -> impl Strategy<Value = Backoff> {
        (duration(), duration(), 0..JITTERS.len()).prop_map(|(a, b, jitter)| {
            Backoff::exponential(a.min(b), a.max(b)).jitter(JITTERS[jitter])
        })
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn waits_never_panic_or_pass_the_cap(
            backoff in backoff(),
            retries in prop_oneof![Just(0), Just(64), Just(u32::MAX), 0..200u32],
            previous in duration(),
            roll in 0.0..1.0,
        ) {
            prop_assert!(backoff.wait(retries, previous, roll) <= backoff.cap);
        }

        #[test]
        fn a_hint_is_a_floor(
            backoff in backoff(), hint in duration(), slack in duration(), roll in 0.0..1.0,
        ) {
            let wait = backoff.after_hint(hint, slack, roll);
            prop_assert!(hint <= wait && wait <= hint.saturating_add(slack));
        }
    }

    #[test]
    fn without_jitter_waits_double_to_the_cap() {
        let backoff = Backoff::default().jitter(Jitter::None);
        let waits = [0, 1, 2, 4, 5, 64, u32::MAX].map(|n| backoff.wait(n, Duration::ZERO, 0.3));
        assert_eq!(waits, [1, 2, 4, 16, 30, 30, 30].map(Duration::from_secs));
    }

    #[test]
    fn a_thousand_clients_at_the_cap_stay_spread() {
        for jitter in [Jitter::Full, Jitter::Equal, Jitter::Decorrelated] {
            let backoff = Backoff::default().jitter(jitter);
            let mut per_second = [0; 31];
            for client in 0..1_000 {
                let wait = backoff.wait(64, backoff.cap, f64::from(client) / 1_000.0);
                per_second[wait.as_secs() as usize] += 1;
            }
            assert!(per_second.iter().all(|count| *count <= 100), "{jitter:?}: {per_second:?}");
        }
    }
}
