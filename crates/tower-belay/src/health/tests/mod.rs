//! Properties of the state machine, and every interleaving of its lock-free front.

use std::time::Duration;

use loom::sync::Arc;
use proptest::prelude::*;
use tokio::time::Instant;

use self::circuit::Circuit;
use super::attempt::{Caller, End, Ticket};
use super::record::{self, Record};
use super::{BreakerPolicy, State, Verdict};
use crate::failure::Kind;
use crate::testing::{loom_sync as sync, seeded};

// The same source, compiled against loom's atomics and locks.
#[allow(clippy::duplicate_mod, dead_code)]
#[path = "../circuit.rs"]
mod circuit;
mod thresholds;

const ANYONE: Caller = Caller::ANYONE;

fn admit(
    record: &mut Record,
    caller: Caller,
    now: Instant,
    policy: &BreakerPolicy,
) -> Option<Ticket> {
    record.catch_up(caller, now, policy);
    record.obstacle(caller, None, now, policy).is_none().then(|| record.admit(caller, now, policy))
}

fn end(record: &mut Record, mut ticket: Ticket, end: End, now: Instant, policy: &BreakerPolicy) {
    let has_failed = !matches!(end, End::Judged(Verdict::Success));
    if !has_failed {
        record.finished(&mut ticket, now);
    }
    record.end(ticket, (end, has_failed.then_some(Kind::ServerError)), Duration::ZERO, now, policy);
}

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
        let (policy, mut record, mut now) = (policy(2), Record::default(), Instant::now());
        let mut in_flight: Vec<(Ticket, Instant)> = Vec::new();
        let mut stale_through = 0;
        for step in steps {
            let state = record.state();
            match step {
                Step::Wait(seconds) => now += Duration::from_secs(seconds),
                Step::Admit => {
                    let Some(ticket) = admit(&mut record, ANYONE, now, &policy) else { continue };
                    prop_assert_eq!(ticket.is_probe, record.state() == State::HalfOpen);
                    if record.state() != state {
                        stale_through = ticket.number - 1;
                    }
                    let live_probe = |(it, sent): &(Ticket, Instant)| {
                        it.is_probe && it.number > stale_through && now - *sent < policy.first_cooldown()
                    };
                    prop_assert!(!in_flight.iter().any(live_probe));
                    in_flight.push((ticket, now));
                }
                Step::Finish { .. } if in_flight.is_empty() => {}
                Step::Finish { which, verdict, hint } => {
                    let (ticket, _) = in_flight.swap_remove(which % in_flight.len());
                    let before = record.obstacle(ANYONE, None, now, &policy);
                    let hinted = |hint| End::Throttled(verdict, Some(Duration::from_secs(hint)));
                    end(&mut record, ticket, hint.map_or(End::Judged(verdict), hinted), now, &policy);
                    let unchanged = (record.state(), record.obstacle(ANYONE, None, now, &policy)) == (state, before);
                    prop_assert!(ticket.number > stale_through || hint.is_some() || unchanged);
                    if record.state() != state {
                        stale_through = record.evidence.started;
                    }
                }
            }
        }
        // Whatever is still in flight never reports back.
        now += policy.max_pause;
        for _ in 0..2 {
            let ticket = admit(&mut record, ANYONE, now, &policy).unwrap();
            end(&mut record, ticket, End::Judged(Verdict::Success), now, &policy);
        }
        prop_assert_eq!(record.state(), State::Closed);
    }

    #[test]
    fn it_opens_exactly_when_a_plain_list_of_results_says_so(
        verdicts in prop::collection::vec(verdict(), 0..120),
    ) {
        let (policy, mut record, now) = (policy(7), Record::default(), Instant::now());
        let mut seen = Vec::new();
        for verdict in verdicts {
            let ticket = admit(&mut record, ANYONE, now, &policy).unwrap();
            end(&mut record, ticket, End::Judged(verdict), now, &policy);
            seen.extend((verdict != Verdict::Neutral).then_some(verdict));

            let newest_first = || seen.iter().rev();
            let streak = newest_first().take_while(|it| **it != Verdict::Success);
            let due = streak.filter(|it| **it == Verdict::Failure).count() >= 7
                || newest_first().take(32).filter(|it| **it != Verdict::Success).count() >= 16;
            prop_assert_eq!(record.state() == State::Open, due);
            if due {
                break;
            }
        }
    }

    #[test]
    fn the_order_of_finishing_never_makes_a_streak(
        (failed, order) in prop::collection::vec(prop::bool::weighted(0.3), 1..15).prop_flat_map(|it| {
            (Just(it.clone()), Just((0..it.len()).collect::<Vec<_>>()).prop_shuffle())
        }),
    ) {
        let (policy, mut record, now) = (policy(3), Record::default(), Instant::now());
        let tickets: Vec<_> = failed.iter().map(|_| admit(&mut record, ANYONE, now, &policy).unwrap()).collect();
        let (failures, successes): (Vec<_>, Vec<_>) = order.into_iter().partition(|at| failed[*at]);
        for at in failures.into_iter().chain(successes) {
            let verdict = if failed[at] { Verdict::Failure } else { Verdict::Success };
            end(&mut record, tickets[at], End::Judged(verdict), now, &policy);
        }
        prop_assert_eq!(record.state() == State::Open, failed.windows(3).any(|it| it == [true; 3]));
    }

    #[test]
    fn an_adaptive_breaker_lets_a_call_with_no_backup_in_soon_and_always_recovers(
        steps in prop::collection::vec((step(), any::<[bool; 2]>()), 0..300),
    ) {
        let (policy, mut record, mut now) = (BreakerPolicy::adaptive(), Record::default(), Instant::now());
        let mut in_flight = Vec::new();
        for (step, [is_alone, is_retry]) in steps {
            match step {
                Step::Wait(seconds) => now += Duration::from_secs(seconds),
                Step::Admit => in_flight.extend(admit(&mut record, Caller { is_retry, ..if is_alone { ANYONE.alone() } else { ANYONE } }, now, &policy)),
                Step::Finish { .. } if in_flight.is_empty() => {}
                Step::Finish { which, verdict, .. } => {
                    let ticket = in_flight.swap_remove(which % in_flight.len());
                    end(&mut record, ticket, End::Judged(verdict), now, &policy);
                }
            }
        }
        now += policy.first_cooldown();
        for _ in 0..2 {
            let ticket = admit(&mut record, ANYONE.alone(), now, &policy).unwrap();
            end(&mut record, ticket, End::Judged(Verdict::Success), now, &policy);
        }
        prop_assert_eq!(record.state(), State::Closed);
    }
}

fn fail(circuit: &Circuit, number: u64, now: Instant, policy: &BreakerPolicy) {
    let ticket = Ticket { number, caller: ANYONE, ..Ticket::default() };
    circuit.update(|record| end(record, ticket, End::Judged(Verdict::Failure), now, policy));
}

#[test]
fn racing_calls_get_one_probe_between_them() {
    loom::model(|| {
        let (circuit, now) = (Arc::new(Circuit::default()), Instant::now());
        fail(&circuit, circuit.admit_freely().unwrap(), now, &policy(1));

        let later = now + Duration::from_secs(30);
        let enter = move |circuit: &Circuit| {
            let guarded =
                || circuit.update(|it| Some(admit(it, ANYONE, later, &policy(1))?.number));
            circuit.admit_freely().or_else(guarded)
        };
        let other = loom::thread::spawn({
            let circuit = circuit.clone();
            move || enter(&circuit)
        });
        assert!(enter(&circuit).is_some() != other.join().unwrap().is_some());
    });
}

#[test]
fn a_success_racing_a_trip_cannot_undo_it() {
    loom::model(|| {
        let (circuit, now) = (Arc::new(Circuit::default()), Instant::now());
        let [first, second] = [(); 2].map(|()| circuit.admit_freely().unwrap());
        let other = loom::thread::spawn({
            let circuit = circuit.clone();
            move || circuit.count_success(first)
        });
        fail(&circuit, second, now, &policy(1));
        other.join().unwrap();
        assert_eq!(circuit.update(|record| record.state()), State::Open);
        assert!(!circuit.admits_freely());
    });
}

#[test]
fn attempts_admitted_with_and_without_the_lock_get_consecutive_numbers() {
    loom::model(|| {
        let (circuit, now) = (Arc::new(Circuit::default()), Instant::now());
        let guarded = move |it: &Circuit| it.update(|it| it.admit(ANYONE, now, &policy(1)).number);
        let other = loom::thread::spawn({
            let circuit = circuit.clone();
            move || circuit.admit_freely().unwrap_or_else(|| guarded(&circuit))
        });
        assert_eq!(guarded(&circuit) + other.join().unwrap(), 1 + 2);
        assert_eq!(circuit.admit_freely(), Some(3));
    });
}
