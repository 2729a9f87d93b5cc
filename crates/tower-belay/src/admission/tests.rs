//! The gate, under any order of arrivals and ends.

use std::time::Duration;

use proptest::prelude::*;
use tokio::time::Instant;

use super::AdmissionPolicy;
use super::gate::{End, Gate};
use crate::failure::Usage;
use crate::testing::seeded;

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn limits_hold_and_nothing_leaks(steps in prop::collection::vec((0..5u8, 0..400u64), 0..200)) {
        let policy = AdmissionPolicy::builder().max_concurrent(3).requests_per_minute(120);
        let (start, mut running, mut sent) = (Instant::now(), Vec::new(), 0.0);
        let (mut now, mut gate) = (start, Gate::new(policy.build().unwrap(), start));
        for (action, number) in steps {
            now += Duration::from_millis(number);
            if action < 2 && !running.is_empty() {
                let end = if action == 0 { End::Sent(None) } else { End::Unsent };
                gate.release(&running.swap_remove(number as usize % running.len()), end, now);
                sent += f64::from(action == 0);
            } else if gate.opens_at(Usage::default(), now) == Some(now) {
                running.push(gate.admit(Usage::default(), now));
            }
            prop_assert!(running.len() <= 3);
            prop_assert!(sent + running.len() as f64 <= 1.0 + 2.0 * (now - start).as_secs_f64());
        }
        running.iter().for_each(|ticket| gate.release(ticket, End::Sent(None), now));
        now += Duration::from_secs(1);
        prop_assert_eq!((gate.in_flight, gate.opens_at(Usage::default(), now)), (0, Some(now)));
    }
}
