//! The calls that wait for one backend, with runs taking turns.
//!
//! Only the first call asks whether the backend has room. It is woken by every change.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Mutex, MutexGuard};
use std::task::Waker;
use std::time::Duration;

use tokio::time::Instant;

use crate::util::{after, lock};

/// The first call loses its place if it is this late in looking, as when nothing polls its future.
pub(super) const STALLED: Duration = Duration::from_millis(500);
/// How long the newest go first after a call was lost, at the least.
const SHORTEST_SHEDDING: Duration = Duration::from_secs(10);

/// When the call began to wait, and a number that tells it from others.
type Rank = (Instant, i64);

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Place {
    run: u64,
    rank: Rank,
}

#[derive(Default)]
pub(crate) struct Line(Mutex<Queue>);

#[derive(Default)]
pub(crate) struct Queue {
    lanes: HashMap<u64, Lane>,
    turns: BTreeMap<Rank, u64>,
    ranks_given: i64,
    len: usize,
    tokens: u128,
    longest_lane: u64,
    /// When the first call should next look.
    pub(super) due: Option<Instant>,
    /// Once calls are being lost anyway, the newest go first: they have the most time left.
    sheds_until: Option<Instant>,
}

/// One run's calls, each with its estimate in tokens.
struct Lane {
    turn: Rank,
    calls: BTreeMap<Rank, (u64, Waker)>,
}

impl Line {
    pub(crate) fn lock(&self) -> MutexGuard<'_, Queue> {
        lock(&self.0)
    }

    /// Tells the first call that the backend may have room now.
    pub(crate) fn nudge(&self, now: Instant) {
        self.lock().wake_first(now);
    }
}

impl Queue {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn goes_before_newcomers(&self) -> bool {
        self.len > 0 && self.sheds_until.is_none()
    }

    /// The calls, and their tokens, that would go before a new call of `run`. It errs low.
    pub(crate) fn ahead_of(&self, run: u64) -> (usize, f64) {
        let (own, longest) = (self.len_of(run), self.len_of(self.longest_lane));
        let others = self.lanes.len() - usize::from(own > 0);
        let calls = if own + 1 >= longest { self.len } else { own + others };
        (calls, self.tokens as f64 * calls as f64 / self.len.max(1) as f64)
    }

    /// Sends away the newest call of the longest lane, if that is fairer than refusing one of `run`.
    pub(crate) fn make_room_for(&mut self, run: u64) -> bool {
        let (longest, own) = (self.longest_lane, self.len_of(run));
        let lane = self.lanes.get(&longest).filter(|lane| lane.calls.len() > own + 1);
        let newest = lane.and_then(|lane| lane.calls.keys().last().copied());
        newest.and_then(|rank| self.remove(Place { run: longest, rank })).map(Waker::wake).is_some()
    }

    /// A call has given up, or its caller has, after it had `waited`.
    pub(crate) fn note_loss(&mut self, waited: Duration, now: Instant) {
        let until = (self.len > 0).then(|| after(now, waited.max(SHORTEST_SHEDDING)));
        self.sheds_until = self.sheds_until.max(until);
        self.wake_first(now);
    }

    pub(super) fn join(&mut self, run: u64, since: Instant, tokens: u64) -> Place {
        let rank = self.rank(since);
        let lane = self.lanes.entry(run).or_insert_with(|| {
            self.turns.insert(rank, run);
            Lane { turn: rank, calls: BTreeMap::new() }
        });
        lane.calls.insert(rank, (tokens, Waker::noop().clone()));
        (self.len, self.tokens) = (self.len + 1, self.tokens + u128::from(tokens));
        if self.len_of(run) > self.len_of(self.longest_lane) {
            self.longest_lane = run;
        }
        Place { run, rank }
    }

    /// Whether `place` is the first, or `None` if it has been sent away.
    pub(super) fn is_first(&mut self, place: Place, waker: &Waker) -> Option<bool> {
        self.lanes.get_mut(&place.run)?.calls.get_mut(&place.rank)?.1.clone_from(waker);
        Some(self.first() == Some(place))
    }

    /// Sends the first call away if it has stalled, and says whether it had.
    pub(super) fn pass_stalled(&mut self, now: Instant) -> bool {
        let stalled = self.first().filter(|_| self.due.is_some_and(|due| now - due >= STALLED));
        stalled.into_iter().for_each(|place| self.leave(place, true, now));
        stalled.is_some()
    }

    /// A run that `had_its_turn` goes behind the others.
    pub(super) fn leave(&mut self, place: Place, had_its_turn: bool, now: Instant) {
        let was_first = self.first() == Some(place);
        self.remove(place);
        let last_turn = match self.turns.keys().next().filter(|_| self.sheds_until.is_some()) {
            Some(&(oldest, _)) => (oldest, -self.rank(now).1),
            None => self.rank(now),
        };
        if let Some(lane) = self.lanes.get_mut(&place.run).filter(|_| had_its_turn) {
            self.turns.remove(&std::mem::replace(&mut lane.turn, last_turn));
            self.turns.insert(last_turn, place.run);
        }
        if was_first {
            self.due = None;
            self.sheds_until.take_if(|until| *until <= now || self.len == 0);
            self.wake_first(now);
        }
    }

    fn first(&self) -> Option<Place> {
        let sheds = self.sheds_until.is_some();
        let run = *if sheds { self.turns.values().last() } else { self.turns.values().next() }?;
        let mut ranks = self.lanes[&run].calls.keys();
        Some(Place { run, rank: *if sheds { ranks.last() } else { ranks.next() }? })
    }

    fn wake_first(&mut self, now: Instant) {
        if let Some(Place { run, rank }) = self.first() {
            self.due = Some(self.due.map_or(now, |due| due.min(now)));
            self.lanes[&run].calls[&rank].1.wake_by_ref();
        }
    }

    fn remove(&mut self, Place { run, rank }: Place) -> Option<Waker> {
        let lane = self.lanes.get_mut(&run)?;
        let (tokens, waker) = lane.calls.remove(&rank)?;
        if lane.calls.is_empty() {
            self.turns.remove(&lane.turn);
            self.lanes.remove(&run);
        }
        (self.len, self.tokens) = (self.len - 1, self.tokens - u128::from(tokens));
        Some(waker)
    }

    fn rank(&mut self, since: Instant) -> Rank {
        self.ranks_given += 1;
        (since, self.ranks_given)
    }

    fn len_of(&self, run: u64) -> usize {
        self.lanes.get(&run).map_or(0, |lane| lane.calls.len())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn the_first_call_keeps_its_place_for_half_a_second_after_it_is_woken() {
        let (mut line, now) = (Queue::default(), Instant::now());
        line.join(0, now, 0);
        line.wake_first(now);
        assert_eq!(
            [499, 500].map(|it| line.pass_stalled(now + Duration::from_millis(it))),
            [false, true]
        );
    }

    #[test]
    fn the_newest_go_first_for_ten_seconds_after_a_loss() {
        let (mut line, now) = (Queue::default(), Instant::now());
        let places = [(); 4].map(|()| line.join(0, now, 0));
        line.note_loss(Duration::ZERO, now);
        for (seconds, leaves, next) in [(9, 3, 2), (10, 2, 0)] {
            line.leave(places[leaves], true, now + Duration::from_secs(seconds));
            assert!(line.first() == Some(places[next]));
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn every_call_gets_a_turn_and_no_run_gets_two_while_another_waits(
            calls in prop::collection::vec((0..4u64, any::<bool>()), 0..60),
        ) {
            let (mut line, now) = (Queue::default(), Instant::now());
            let places: Vec<_> = calls.iter().map(|(run, stays)| (line.join(*run, now, 7), *stays)).collect();
            places.iter().filter(|it| !it.1).for_each(|(place, _)| line.leave(*place, false, now));
            let mut turns = [0; 4];
            while let Some(first) = line.first() {
                prop_assert!(line.lanes.keys().all(|run| turns[*run as usize] >= turns[first.run as usize]));
                turns[first.run as usize] += 1;
                line.leave(first, true, now);
            }
            prop_assert_eq!(turns.iter().sum::<usize>(), places.iter().filter(|it| it.1).count());
            prop_assert_eq!((line.len, line.tokens), (0, 0));
        }
    }
}
