//! Where each rule of a backend's health begins to apply, on both sides of its threshold.

use std::time::Duration;

use tokio::time::Instant;

use super::{ANYONE, admit, end};
use crate::health::attempt::{Caller, End};
use crate::health::evidence::{Evidence, Weight};
use crate::health::limit::{Limit, Seen};
use crate::health::load::{Load, Rejection};
use crate::health::outage::{Cause, Outage, proof};
use crate::health::record::Record;
use crate::health::timing::Timing;
use crate::health::{BreakerPolicy, Verdict};
use crate::keyed::Worth;

fn secs(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

#[track_caller]
fn assert_near(actual: f64, expected: f64) {
    assert!((actual / expected - 1.0).abs() < 1e-4, "{actual}, not {expected}");
}

#[test]
fn probes_grow_rarer_with_an_outages_age_unless_many_calls_are_being_refused() {
    let racer = Caller { may_race: true, ..ANYONE };
    let down = Cause::Down(Duration::ZERO);
    for (cause, caller, age, refused, gap) in [
        (Cause::Slow, racer, 0.0, 0, 2.0),
        (Cause::Slow, racer, 120.0, 0, 10.0),
        (Cause::Slow, racer, 3_600.0, 0, 60.0),
        (down, ANYONE.alone(), 500.0, 24, 10.0),
        (down, ANYONE.alone(), 500.0, 25, 1.0),
    ] {
        let began = Instant::now();
        let now = began + secs(age);
        let outage = Outage { probed: Some(now), refused, ..Outage::new(cause, 0, began) };
        let obstacle = outage.obstacle(caller, None, now, &BreakerPolicy::adaptive());
        assert_eq!(obstacle.unwrap().ends(), Some(now + secs(gap)), "{cause:?} at {age} s");
    }
}

#[test]
fn a_rival_is_the_probe_once_no_other_call_has_been_for_a_cooldown() {
    let (policy, rival) = (BreakerPolicy::adaptive(), Caller { is_rival: true, ..ANYONE });
    let (mut record, began) = (Record::default(), Instant::now());
    record.open_for(secs(1.0), began, &policy);
    let mut admit_at = |age| admit(&mut record, rival, began + secs(age), &policy).is_some();
    // The last finds that probe still running.
    assert_eq!([14.9, 15.0, 45.0].map(&mut admit_at), [false, true, false]);
}

#[test]
fn a_probe_shows_life_a_little_after_twice_the_time_of_a_failure() {
    assert_eq!(proof(secs(1.0)), Duration::from_millis(2_200));
}

#[test]
fn an_open_breaker_is_kept_for_ten_minutes_after_its_probe_was_due() {
    let (policy, mut record, now) = (super::policy(1), Record::default(), Instant::now());
    let ticket = admit(&mut record, ANYONE, now, &policy).unwrap();
    end(&mut record, ticket, End::Judged(Verdict::Failure), now, &policy);
    let is_kept =
        |after: f64| matches!(record.worth(now + secs(30.0 + after), &policy), Worth::Keep);
    assert!(is_kept(599.0) && !is_kept(601.0));
}

#[test]
fn old_failures_stop_excusing_a_streak_after_some_hundreds_of_successes() {
    let mut evidence = Evidence::default();
    (0..200).for_each(|_| evidence.forget_failures());
    let successes = (1..).find(|number| {
        evidence.add_success(*number);
        evidence.add(*number + 1, Weight::Nothing, Instant::now());
        evidence.is_no_accident(5)
    });
    assert!((500..600).contains(&successes.unwrap()), "{successes:?}");
}

#[test]
fn a_backend_is_slow_once_its_silence_is_too_unlikely() {
    let (mut timing, start) = (Timing::default(), Instant::now());
    (1..=400).for_each(|it| timing.learn(secs(f64::from(it) / 40.0), false, 0));
    // Half of the answers take longer than this, and 2 to the power of 18 is the first above 160,000.
    let now = start + secs(5.025 * 1.3);
    let is_enough = |number: &u64| {
        timing.sent(*number, start);
        timing.is_slow(now)
    };
    assert_eq!((1..).find(is_enough), Some(18));
}

#[test]
fn only_the_oldest_of_a_crowd_of_silent_attempts_are_watched() {
    let (mut timing, now) = (Timing::default(), Instant::now());
    (1..=1_000).for_each(|number| timing.sent(number, now));
    assert_eq!((1..=1_000).filter(|it| timing.needs_a_race(*it, secs(1.0), now)).max(), Some(256));
}

#[test]
fn two_of_a_silent_crowd_race_at_first_and_then_one_each_time_that_the_wait_doubles() {
    let (mut timing, start) = (Timing::default(), Instant::now());
    (1..=200).for_each(|number| timing.sent(number, start));
    let races = |(number, second): &(u64, u32)| {
        let now = start + secs((*second).into());
        let is_due = timing.needs_a_race(*number, secs(5.0), now);
        if is_due {
            timing.note_race(*number, now);
        }
        is_due
    };
    let seconds = (1..).zip([0; 9].into_iter().chain(1..50)).filter(races).map(|it| it.1);
    assert_eq!(Vec::from_iter(seconds), [0, 0, 5, 10, 20, 40]);
}

#[test]
fn a_limit_starts_from_one_after_a_shut_door_and_never_falls_below_a_tenth() {
    let (mut limit, shut) = (Limit::new(50.0, 0.0), Seen::at_once(0, 0));
    limit.narrow(shut, true, 1, 1);
    assert_near(limit.value, 0.93);
    limit.widen(f64::MAX);
    assert_near(limit.value, 0.93 * 1.5);
    (2..100).for_each(|number| limit.narrow(shut, true, number, number));
    assert_near(limit.value, 0.1);
}

#[test]
fn a_limit_widens_slowly_after_a_rejection_but_by_a_sixtieth_each_second_at_least() {
    for (value, expected) in [(100.0, 93.0 * 1.002), (1.0, 0.93 + 1.0 / 60.0)] {
        let mut limit = Limit::new(value, 0.0);
        limit.narrow(Seen::at_once(1, 1), false, 1, 1);
        limit.keep_up_with_time();
        limit.widen(f64::MAX);
        assert_near(limit.value, expected);
    }
}

#[test]
fn rejections_that_go_on_far_below_what_was_accepted_are_strays() {
    let mut limit = Limit::new(100.0, 0.0);
    let is_enough = |number: &u64| {
        limit.narrow(Seen::at_once(100, 100), false, *number, *number);
        limit.lift_if_futile()
    };
    assert_eq!((1..).find(is_enough), Some(8));
}

/// A backend's load, as ten calls a second are sent to it.
struct Traffic {
    load: Load,
    sent: u64,
    now: Instant,
}

impl Traffic {
    fn new() -> Self {
        Self { load: Load::default(), sent: 0, now: Instant::now() }
    }

    /// Each `x` is a call that gets a 429, and each `.` one that is accepted.
    fn send(&mut self, pattern: &str) -> &mut Self {
        for call in pattern.chars() {
            (self.sent, self.now) = (self.sent + 1, self.now + secs(0.1));
            self.load.sent(self.sent, true, self.now);
            if call == 'x' {
                self.load.rejected(self.sent, Rejection::Throttled, 1, self.now);
            }
        }
        self
    }

    fn has_strays(&self) -> bool {
        self.load.has_strays(self.now)
    }

    /// The calls a second that the next would be paced to.
    fn pace(&mut self) -> Option<f64> {
        self.sent += 1;
        self.load.sent(self.sent, false, self.now);
        Some((self.load.next_turn()? - self.now).as_secs_f64().recip())
    }

    fn after_an_outage() -> Self {
        let mut traffic = Self::new();
        traffic.load.resume(traffic.now);
        traffic
    }
}

#[test]
fn five_rejections_in_sixteen_calls_set_a_pace_well_above_what_was_accepted() {
    assert_eq!(Traffic::new().send("x...x...x...x...x").pace(), None);
    let pace = Traffic::new().send("x...x...x...x..x").pace().unwrap();
    assert!((16.0..17.0).contains(&pace), "{pace}");
}

#[test]
fn for_ten_minutes_after_strays_it_takes_twelve_rejections_in_sixteen() {
    for (pattern, is_a_limit) in [("xxxx.xxxx.xxx", false), ("xxxx.xxxx.xxxx", true)] {
        let mut traffic = Traffic::new();
        traffic.send("x..x..x..x..x");
        while !traffic.send("..x").has_strays() {
            assert!(traffic.sent < 1_000);
        }
        let lasts = |seconds| traffic.load.has_strays(traffic.now + secs(seconds));
        assert!(lasts(599.0) && !lasts(601.0));
        assert_eq!(!traffic.send(pattern).has_strays(), is_a_limit);
    }
}

#[test]
fn calls_go_at_twenty_a_second_after_an_outage_until_ten_turns_go_unused() {
    assert_near(Traffic::after_an_outage().pace().unwrap(), 20.0);
    for (idle, is_paced) in [(0.515, true), (0.525, false)] {
        let Traffic { mut load, now, .. } = Traffic::after_an_outage();
        load.relax(now + secs(idle));
        assert_eq!(load.is_limited(), is_paced);
    }
}

#[test]
fn twice_the_pace_is_tried_each_minute_while_calls_wait_twenty_seconds() {
    for (waited, later, pace) in [(19.0, 0.0, 20.0), (20.0, 59.0, 40.0), (20.0, 60.0, 80.0)] {
        let mut traffic = Traffic::after_an_outage();
        traffic.load.try_more(secs(waited), traffic.now);
        traffic.load.try_more(secs(waited), traffic.now + secs(later));
        assert_near(traffic.pace().unwrap(), pace);
    }
}
