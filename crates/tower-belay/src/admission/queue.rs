//! The calls that wait, with runs taking turns.

use std::collections::{HashMap, VecDeque};
use std::task::Waker;

use crate::failure::Usage;

/// Names a waiting call. Numbers only grow, so each run's line is sorted by them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Place {
    pub(super) run: u64,
    pub(super) number: u64,
}

pub(super) struct Waiter {
    pub(super) place: Place,
    pub(super) estimate: Usage,
    pub(super) waker: Waker,
}

#[derive(Default)]
pub(super) struct Queue {
    lines: HashMap<u64, VecDeque<Waiter>>,
    /// The runs that have a line, next first.
    turns: VecDeque<u64>,
    length: usize,
    joined: u64,
}

impl Queue {
    pub(super) fn len(&self) -> usize {
        self.length
    }

    /// How many calls would be served before a new one of `run`.
    pub(super) fn ahead_of(&self, run: u64) -> usize {
        let rounds = self.length_of(run) + 1;
        self.lines.values().map(|line| line.len().min(rounds)).sum()
    }

    pub(super) fn join(&mut self, run: u64, estimate: Usage) -> Place {
        (self.joined, self.length) = (self.joined + 1, self.length + 1);
        let (place, line) =
            (Place { run, number: self.joined }, self.lines.entry(run).or_default());
        if line.is_empty() {
            self.turns.push_back(run);
        }
        line.push_back(Waiter { place, estimate, waker: Waker::noop().clone() });
        place
    }

    pub(super) fn first(&self) -> Option<&Waiter> {
        self.lines.get(self.turns.front()?)?.front()
    }

    pub(super) fn serve(&mut self) -> Option<Waiter> {
        let place = self.first()?.place;
        self.turns.rotate_left(1);
        self.remove(place)
    }

    /// Removes the newest call of the longest line, if that is fairer than refusing one of `run`.
    pub(super) fn make_room_for(&mut self, run: u64) -> Option<Waiter> {
        let longest = self.lines.values().max_by_key(|line| line.len())?;
        let place = longest.back().filter(|_| longest.len() > self.length_of(run) + 1)?.place;
        self.remove(place)
    }

    pub(super) fn get_mut(&mut self, place: Place) -> Option<&mut Waiter> {
        let line = self.lines.get_mut(&place.run)?;
        line.binary_search_by_key(&place.number, |it| it.place.number).ok().map(|at| &mut line[at])
    }

    pub(super) fn remove(&mut self, place: Place) -> Option<Waiter> {
        let line = self.lines.get_mut(&place.run)?;
        let waiter =
            line.remove(line.binary_search_by_key(&place.number, |it| it.place.number).ok()?);
        if line.is_empty() {
            self.lines.remove(&place.run);
            self.turns.iter().rposition(|run| *run == place.run).map(|at| self.turns.remove(at));
        }
        self.length -= 1;
        waiter
    }

    fn length_of(&self, run: u64) -> usize {
        self.lines.get(&run).map_or(0, VecDeque::len)
    }
}
