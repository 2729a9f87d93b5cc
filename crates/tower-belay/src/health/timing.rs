//! Whether an attempt is overdue, and whether a backend is slow.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use super::times::{LEAST_CHANCE, Times, Usual};
use crate::util::lock;

/// An attempt counts as this many times younger than it is, so that a small drift is no fault.
const MARGIN: f32 = 1.3;
/// No attempt is late before this. So small a delay is not worth another request.
pub(super) const NEVER_LATE: Duration = Duration::from_millis(500);
/// When an attempt is overdue while too few answers have been timed.
const UNTIMED: Duration = Duration::from_secs(5 * 60);
const UNTIMED_STREAM: Duration = Duration::from_secs(30);
/// An attempt has surely hung after this many times the 99th percentile.
const HUNG: u32 = 10;
/// A backend is slow when its silence would come by chance less often than this.
const TOO_UNLIKELY: f64 = 1.0 / 160_000.0;
const FIRST_RACES: usize = 2;
const MOST_WATCHED: usize = 256;
/// A member of a pool may be this many times slower than the fastest.
const POOL_MARGIN: f32 = 1.5;

/// The learnt times of each member of a pool.
pub(super) type Pool = Arc<Mutex<Vec<[Option<Usual>; 2]>>>;

#[derive(Default)]
pub(super) struct Timing {
    /// Of whole answers, and of a stream's first sign of life.
    times: [Times; 2],
    /// To the end of any answer, which is what has to fit a deadline.
    pub(super) whole: Times,
    /// This backend's position in its pool.
    pub(super) pool: Option<(usize, Pool)>,
    /// The attempts that started after the newest timely answer, oldest first.
    silent: VecDeque<Silent>,
    newest_timely: u64,
    /// Whether one of those has lost a race.
    pub(super) was_outrun: bool,
    /// When the newest attempt that has been answered started.
    pub(super) newest_answered: Option<Instant>,
}

struct Silent {
    number: u64,
    started: Instant,
    is_stream: bool,
    raced_since: Option<Instant>,
    /// Once it is over: the chance that a healthy backend would have kept it so long.
    chance: Option<f64>,
}

impl Timing {
    pub(super) fn sent(&mut self, number: u64, started: Instant) {
        if self.silent.len() < MOST_WATCHED {
            self.silent.push_back(Silent {
                number,
                started,
                is_stream: false,
                raced_since: None,
                chance: None,
            });
        }
    }

    pub(super) fn note_stream(&mut self, number: u64) {
        self.position(number).into_iter().for_each(|at| self.silent[at].is_stream = true);
    }

    pub(super) fn note_race(&mut self, number: u64, now: Instant) {
        self.position(number).into_iter().for_each(|at| self.silent[at].raced_since = Some(now));
    }

    /// When the silent attempts that have been given rivals were given them.
    fn races(&self) -> impl Iterator<Item = Instant> {
        self.silent.iter().filter_map(|it| it.raced_since)
    }

    /// A few races show whether a backup does better. Should they hang, more follow ever more seldom.
    pub(super) fn needs_a_race(&self, number: u64, overdue: Duration, now: Instant) -> bool {
        let span = self.races().min().zip(self.races().max());
        let is_due = span.is_some_and(|(first, last)| now - last >= (last - first).max(overdue));
        self.position(number).is_some() && (is_due || self.races().count() < FIRST_RACES)
    }

    /// Whether a rival has had so `long`, and none has won.
    pub(super) fn is_backup_as_slow(&self, long: Duration, now: Instant) -> bool {
        !self.was_outrun && self.races().any(|since| now - since > long) && self.is_slow(now)
    }

    pub(super) fn learn(&mut self, took: Duration, is_stream: bool, in_flight: u64) {
        self.times[usize::from(is_stream)].add_among(took, in_flight);
        self.tell_pool();
    }

    /// For a backend whose answers have changed for good.
    pub(super) fn forget(&mut self) {
        self.times = Default::default();
        self.silent.clear();
        self.was_outrun = false;
        self.tell_pool();
    }

    pub(super) fn answered_in_time(&mut self, number: u64) {
        self.was_outrun &= number < self.newest_timely;
        self.newest_timely = self.newest_timely.max(number);
        self.silent.drain(..self.silent.partition_point(|it| it.number <= number));
    }

    /// An attempt is over without a timely answer. Its chance is raised to the power of `weight`.
    pub(super) fn ended(&mut self, number: u64, weight: f64, was_outrun: bool, now: Instant) {
        self.was_outrun |= was_outrun && number > self.newest_timely;
        let Some(at) = self.position(number) else { return };
        let Silent { started, is_stream, .. } = self.silent[at];
        let chance = match was_outrun {
            true => LEAST_CHANCE,
            false => chance(self.yardstick(is_stream), now - started).powf(weight),
        };
        match chance < 1.0 {
            true => self.silent[at].chance = Some(chance),
            false => drop(self.silent.remove(at)),
        }
    }

    pub(super) fn is_slow(&self, now: Instant) -> bool {
        let yardsticks = [false, true].map(|is_stream| self.yardstick(is_stream));
        let chances = self.silent.iter().map(|it| {
            it.chance
                .unwrap_or_else(|| chance(yardsticks[usize::from(it.is_stream)], now - it.started))
        });
        chances.product::<f64>() < TOO_UNLIKELY
    }

    pub(super) fn is_late(&self, took: Duration, is_stream: bool) -> bool {
        self.yardstick(is_stream).is_some_and(|(usual, margin)| {
            took > usual.within(97).mul_f32(margin / MARGIN).max(NEVER_LATE)
        })
    }

    /// Whether an attempt that started in `span` has been answered, or is still at work.
    pub(super) fn has_life_in(&self, span: std::ops::Range<Instant>) -> bool {
        self.newest_answered >= Some(span.start)
            || self.silent.iter().any(|it| it.chance.is_none() && span.contains(&it.started))
    }

    pub(super) fn is_overtaken(&self, number: u64) -> bool {
        self.newest_timely > number
    }

    /// The backend's own times, or until it has any, those of its pool.
    pub(super) fn usual(&self, is_stream: bool) -> Option<Usual> {
        self.times[usize::from(is_stream)].learnt().or_else(|| Some(self.yardstick(is_stream)?.0))
    }

    /// The times that a probe has to match.
    pub(super) fn expected(&self, is_stream: bool) -> Option<Usual> {
        Some(self.yardstick(is_stream)?.0)
    }

    /// A first guess at how long `percent` of answers take, of whichever kind is slower.
    pub(super) fn so_far(&self, percent: u8) -> Duration {
        self.times.iter().map(|it| it.so_far().within(percent)).max().unwrap_or_default()
    }

    pub(super) fn overdue_after(&self, is_stream: bool, has_backup: bool) -> Duration {
        let (usual, least) = match self.usual(is_stream) {
            Some(usual) => (usual, NEVER_LATE),
            None if is_stream && has_backup => (self.times[1].so_far(), UNTIMED_STREAM),
            None => (self.times[usize::from(is_stream)].so_far(), UNTIMED),
        };
        usual.within(99).mul_f32(MARGIN).max(least)
    }

    pub(super) fn hung_after(&self, is_stream: bool) -> Duration {
        self.overdue_after(is_stream, true).div_f32(MARGIN) * HUNG
    }

    /// What attempts are judged by, and with what margin. In a pool, that is the fastest member.
    fn yardstick(&self, is_stream: bool) -> Option<(Usual, f32)> {
        let Some((_, pool)) = &self.pool else {
            return Some((self.times[usize::from(is_stream)].learnt()?, MARGIN));
        };
        let pool = lock(pool);
        let members = pool.iter().filter_map(|it| it[usize::from(is_stream)]);
        Some((members.min_by_key(|it| it.within(50))?, MARGIN * POOL_MARGIN))
    }

    fn tell_pool(&self) {
        if let Some((position, pool)) = &self.pool {
            lock(pool)[*position] = self.times.each_ref().map(Times::learnt);
        }
    }

    fn position(&self, number: u64) -> Option<usize> {
        self.silent.binary_search_by_key(&number, |it| it.number).ok()
    }
}

fn chance(yardstick: Option<(Usual, f32)>, age: Duration) -> f64 {
    let yardstick = yardstick.filter(|_| age > NEVER_LATE);
    yardstick.map_or(1.0, |(usual, margin)| usual.chance_of(age.as_secs_f32() / margin))
}
