//! Properties of the state machine, and every interleaving of its lock-free front.

use std::time::Duration;

use loom::sync::Arc;
use proptest::prelude::*;
use tokio::time::Instant;

use self::circuit::Circuit;
use super::machine::{self, Machine, Ticket};
use super::{BreakerPolicy, State, Verdict};
use crate::testing::{loom_sync as sync, seeded};

// The same source, compiled against loom's atomics and locks.
#[allow(clippy::duplicate_mod)]
#[path = "circuit.rs"]
mod circuit;

#[derive(Clone, Debug)]
enum Step {
    Admit,
    Finish { which: usize, verdict: Verdict, hint: Option<u64> },
    Wait(u64),
}

fn verdict() -> impl Strategy<Value = Verdict> {
    use Verdict::*;
    prop::sample::select(&[Success, Success, Neutral, Throttled, Failure, Failure, Failure][..])
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        4 => Just(Step::Admit),
        4 => (any::<usize>(), verdict(), prop::option::weighted(0.1, 0..600u64))
            .prop_map(|(which, verdict, hint)| Step::Finish { which, verdict, hint }),
        1 => (0..40u64).prop_map(Step::Wait),
    ]
}

fn policy(failures_in_a_row: u32) -> BreakerPolicy {
    BreakerPolicy::builder().failures_in_a_row(failures_in_a_row).build().unwrap()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn one_probe_at_a_time_stale_results_are_ignored_and_it_always_recovers(
        steps in prop::collection::vec(step(), 0..200),
    ) {
        let (policy, mut machine, mut now) = (policy(2), Machine::default(), Instant::now());
        let mut in_flight: Vec<(Ticket, Instant)> = Vec::new();
        for step in steps {
            match step {
                Step::Wait(seconds) => now += Duration::from_secs(seconds),
                Step::Admit => {
                    let Ok(ticket) = machine.admit(now, &policy) else { continue };
                    prop_assert_eq!(ticket.probe.is_some(), machine.state() == State::HalfOpen);
                    let live_probe = |(it, sent): &(Ticket, Instant)| {
                        it.probe.is_some() && it.epoch == ticket.epoch && now - *sent < policy.cooldown
                    };
                    prop_assert!(!in_flight.iter().any(live_probe));
                    in_flight.push((ticket, now));
                }
                Step::Finish { .. } if in_flight.is_empty() => {}
                Step::Finish { which, verdict, hint } => {
                    let (ticket, _) = in_flight.swap_remove(which % in_flight.len());
                    let (stale, before) = (ticket.epoch != machine.epoch(), format!("{machine:?}"));
                    machine.record(ticket, verdict, hint.map(Duration::from_secs), now, &policy);
                    let after = format!("{machine:?}");
                    prop_assert!(!stale || before == after);
                }
            }
        }
        // Whatever is still in flight never reports back.
        now += policy.max_pause;
        for _ in 0..2 {
            let ticket = machine.admit(now, &policy).unwrap();
            machine.record(ticket, Verdict::Success, None, now, &policy);
        }
        prop_assert_eq!(machine.state(), State::Closed);
    }

    #[test]
    fn it_opens_exactly_when_a_plain_list_of_results_says_so(
        verdicts in prop::collection::vec(verdict(), 0..120),
    ) {
        let (policy, mut machine, now) = (policy(7), Machine::default(), Instant::now());
        let mut seen = Vec::new();
        for verdict in verdicts {
            let ticket = machine.admit(now, &policy).unwrap();
            machine.record(ticket, verdict, None, now, &policy);
            seen.extend((verdict != Verdict::Neutral).then_some(verdict));

            let newest_first = || seen.iter().rev();
            let streak = newest_first().take_while(|it| **it != Verdict::Success);
            let due = streak.filter(|it| **it == Verdict::Failure).count() >= 7
                || newest_first().take(32).filter(|it| **it != Verdict::Success).count() >= 16;
            prop_assert_eq!(machine.state() == State::Open, due);
            if due {
                break;
            }
        }
    }
}

fn fail(circuit: &Circuit, ticket: Ticket, now: Instant, policy: &BreakerPolicy) {
    circuit.update(|machine| machine.record(ticket, Verdict::Failure, None, now, policy));
}

#[test]
fn racing_calls_get_one_probe_between_them() {
    loom::model(|| {
        let (circuit, now) = (Arc::new(Circuit::default()), Instant::now());
        fail(&circuit, circuit.admit_freely().unwrap(), now, &policy(1));

        let later = now + Duration::from_secs(30);
        let admit = move |circuit: &Circuit| {
            circuit.admit_freely().or_else(|| circuit.update(|it| it.admit(later, &policy(1)).ok()))
        };
        let other = loom::thread::spawn({
            let circuit = circuit.clone();
            move || admit(&circuit)
        });
        assert!(admit(&circuit).is_some() != other.join().unwrap().is_some());
    });
}

#[test]
fn a_success_racing_a_failure_is_neither_lost_nor_able_to_undo_a_trip() {
    for (threshold, expected) in [(1, State::Open), (3, State::Closed)] {
        loom::model(move || {
            let (circuit, now) = (Arc::new(Circuit::default()), Instant::now());
            let (ticket, policy) = (circuit.admit_freely().unwrap(), policy(threshold));
            if threshold == 3 {
                fail(&circuit, ticket, now, &policy);
            }
            let other = loom::thread::spawn({
                let circuit = circuit.clone();
                move || circuit.count_success(ticket)
            });
            fail(&circuit, ticket, now, &policy);
            other.join().unwrap();
            // With a threshold of 3, only losing the success would make this the third in a row.
            fail(&circuit, ticket, now, &policy);

            assert_eq!(circuit.update(|machine| machine.state()), expected);
            assert_eq!(circuit.admit_freely().is_some(), expected == State::Closed);
        });
    }
}
