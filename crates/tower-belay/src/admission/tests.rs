//! The gate, under any order of arrivals, ends and departures.

use std::task::Waker;
use std::time::Duration;

use proptest::prelude::*;
use tokio::time::Instant;

use super::AdmissionPolicy;
use super::gate::{Arrival, End, Entry, Gate};
use crate::failure::Usage;
use crate::testing::seeded;

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn limits_hold_and_nothing_leaks(steps in prop::collection::vec((0..5u8, 0..4u64, 0..400u64), 0..200)) {
        let policy = AdmissionPolicy::builder().max_concurrent(3).requests_per_minute(120).max_queue(6);
        let (start, mut waiting, mut running, mut sent) = (Instant::now(), Vec::new(), Vec::new(), 0.0);
        let (mut now, mut gate) = (start, Gate::new(policy.build().unwrap(), start));
        for (action, run, number) in steps {
            now += Duration::from_millis(number);
            let pick = |length: usize| number as usize % length;
            match action {
                0 if !running.is_empty() => {
                    gate.release(&running.swap_remove(pick(running.len())), End::Sent(None), now);
                    sent += 1.0;
                }
                1 if !waiting.is_empty() => _ = gate.leave(waiting.swap_remove(pick(waiting.len())), now),
                2 => waiting.retain(|place| gate.poll(*place, Waker::noop(), now).map(|it| running.extend(it)).is_err()),
                _ => {
                    let call = Arrival { run, estimate: Usage::default(), patience: Duration::MAX, may_spill: false };
                    match gate.arrive(&call, now) {
                        Entry::Admitted(ticket) => running.push(ticket),
                        Entry::Queued(place, _) => waiting.push(place),
                        Entry::Refused(refusal) => prop_assert!(refusal.queue_is_full),
                    }
                }
            }
            prop_assert!(gate.in_flight <= 3 && gate.queue.len() <= 6);
            prop_assert!(sent + running.len() as f64 <= 1.0 + 2.0 * (now - start).as_secs_f64());
        }
        waiting.into_iter().for_each(|place| _ = gate.leave(place, now));
        running.iter().for_each(|ticket| gate.release(ticket, End::Sent(None), now));
        prop_assert_eq!((gate.in_flight, gate.queue.len()), (0, 0));
    }
}
