use std::ops::Range;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::Reply;

/// A seeded plan of misbehaviour. The same seed gives the same sequence of faults.
///
/// ```
/// use std::time::Duration;
/// use tower_belay_test::{Faults, Provider, Reply};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> std::io::Result<()> {
/// let faults = Faults::seeded(7)
///     .sometimes(0.10, Reply::rate_limited(Duration::from_millis(200)))
///     .sometimes(0.02, Reply::hang())
///     .during(Duration::from_secs(2)..Duration::from_secs(5), Reply::status(503));
/// let provider = Provider::faulty(faults, |_request| Reply::chat("Oslo.")).await?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use]
pub struct Faults {
    random: StdRng,
    chances: Vec<(f64, Reply)>,
    outages: Vec<(Range<Duration>, Reply)>,
}

impl Faults {
    /// No faults yet.
    pub fn seeded(seed: u64) -> Self {
        Self { random: StdRng::seed_from_u64(seed), chances: Vec::new(), outages: Vec::new() }
    }

    /// Gives `reply` to this share of requests, from 0 to 1. Shares add up.
    pub fn sometimes(mut self, share: f64, reply: Reply) -> Self {
        self.chances.push((share, reply));
        self
    }

    /// Gives `reply` to every request in `period`, counted from the provider's first request.
    pub fn during(mut self, period: Range<Duration>, reply: Reply) -> Self {
        self.outages.push((period, reply));
        self
    }

    pub(crate) fn next(&mut self, elapsed: Duration) -> Option<Reply> {
        let mut roll: f64 = self.random.random();
        let outage = self.outages.iter().find(|(period, _)| period.contains(&elapsed));
        let chance = self.chances.iter().find(|(share, _)| {
            roll -= share;
            roll < 0.0
        });
        outage.map(|(_, reply)| reply).or(chance.map(|(_, reply)| reply)).cloned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn faulty_requests(seed: u64) -> Vec<u32> {
        let mut faults =
            Faults::seeded(seed).sometimes(0.1, Reply::hang()).sometimes(0.2, Reply::hang());
        (0..1_000).filter(|_| faults.next(Duration::ZERO).is_some()).collect()
    }

    #[test]
    fn a_seed_fixes_the_faults_and_shares_add_up() {
        assert_eq!(faulty_requests(1), faulty_requests(1));
        assert_ne!(faulty_requests(1), faulty_requests(2));
        assert!((250..350).contains(&faulty_requests(1).len()));
    }

    #[test]
    fn an_outage_covers_its_period_only() {
        let period = Duration::from_secs(2)..Duration::from_secs(4);
        let mut faults = Faults::seeded(0).during(period, Reply::hang_up());
        let down = [1, 2, 3, 4].map(|second| faults.next(Duration::from_secs(second)).is_some());
        assert_eq!(down, [false, true, true, false]);
    }
}
