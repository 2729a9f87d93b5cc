//! Decides which unanswered items get a further pass, and when. It is told the time.
//!
//! One item that keeps failing is a bad item, and is given up on soon. Many that fail with no
//! success between are an outage: they are kept, and one at a time goes to see if it is over.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

/// New input waits while this many items do, which bounds memory.
const CAPACITY: usize = 1_000;
pub(super) const OUTAGE: usize = 5;
const BETWEEN_PASSES: Duration = Duration::from_secs(5);
/// How long items keep their passes when there are signs of an outage, but too few items to be sure.
const BENEFIT_OF_DOUBT: Duration = Duration::from_secs(45);
/// A backend that has never answered is more often mistyped than down.
const UNPROVEN_PATIENCE: Duration = Duration::from_secs(45);

/// How one item has fared.
#[derive(Clone, Copy, Default)]
pub(super) struct History {
    passes: u32,
    setbacks: usize,
    first_failed: Option<Instant>,
    was_sent: bool,
}

/// A pass that met a fault which may pass.
#[derive(Clone, Copy)]
pub(super) struct Setback {
    /// False if breakers or a budget turned it away, which tells us nothing of the item.
    pub(super) sent: bool,
    /// False if no connection was made.
    pub(super) connected: bool,
    pub(super) hint: Option<Duration>,
}

/// What the items that have failed since the last answer amount to.
#[derive(Clone, Copy)]
pub(super) enum Trouble {
    Slight,
    /// The batch is waiting for its end.
    Outage,
    /// Many fail, and the batch is not waiting for that to end.
    Lasting,
}

pub(super) struct Waiting<T> {
    /// By when each is due, and then by arrival.
    items: BTreeMap<(Instant, u64), T>,
    /// Items whose patience ran out before they were ever sent. An answer gives them another chance.
    aside: VecDeque<T>,
    arrivals: u64,
    further_passes: u32,
    patience: Duration,
    proven: bool,
    /// Setbacks since the last answer, and the time of the first.
    streak: Option<(usize, Instant)>,
    next_scout: Option<Instant>,
}

impl<T> Waiting<T> {
    pub(super) fn new(further_passes: u32, patience: Duration) -> Self {
        let items = BTreeMap::new();
        Self {
            items,
            aside: VecDeque::new(),
            arrivals: 0,
            further_passes,
            patience,
            proven: false,
            streak: None,
            next_scout: None,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.items.len()
    }

    pub(super) fn is_full(&self) -> bool {
        self.items.len() >= CAPACITY
    }

    pub(super) fn answered(&mut self, now: Instant) {
        (self.proven, self.streak, self.next_scout) = (true, None, None);
        self.take_aside().into_iter().for_each(|item| self.park(item, now));
    }

    /// For an item that [`judge`](Self::judge) has given up on. The outage may be only a run of bad items.
    pub(super) fn may_set_aside(&self, history: History) -> bool {
        !history.was_sent && self.further_passes > 0
    }

    /// Gives back the oldest, if there is no room for both.
    pub(super) fn set_aside(&mut self, item: T) -> Option<T> {
        self.aside.push_back(item);
        (self.aside.len() > CAPACITY).then(|| self.aside.pop_front())?
    }

    pub(super) fn take_aside(&mut self) -> VecDeque<T> {
        std::mem::take(&mut self.aside)
    }

    /// When the item should go again, if it should.
    pub(super) fn judge(
        &mut self,
        history: &mut History,
        setback: Setback,
        now: Instant,
    ) -> Option<Instant> {
        let (count, since) = self.streak.get_or_insert((0, now));
        (*count, history.setbacks) = (*count + 1, history.setbacks + 1);
        history.was_sent |= setback.sent;
        let others_fail_too = *count > history.setbacks;
        let (in_outage, since) = (*count >= OUTAGE && self.items.len() + 1 >= OUTAGE, *since);
        let first_failed = *history.first_failed.get_or_insert(now);
        let may_be_outage =
            (!setback.connected || others_fail_too) && now - since < BENEFIT_OF_DOUBT;
        let keeps_pass =
            in_outage || (may_be_outage && since <= first_failed && history.passes > 0);
        history.passes += u32::from(setback.sent && !keeps_pass);

        let usual = if setback.sent { BETWEEN_PASSES } else { BETWEEN_PASSES / 5 };
        let wait = setback.hint.unwrap_or(usual).max(usual);
        let patience =
            if self.proven { self.patience } else { self.patience.min(UNPROVEN_PATIENCE) };
        let waited = now - since.min(first_failed);
        if history.passes > self.further_passes
            || self.further_passes == 0
            || waited.saturating_add(wait) > patience
        {
            // The rest need not wait their turn to be told the same.
            self.next_scout = None;
            return None;
        }
        self.next_scout = in_outage.then_some(now + wait);
        Some(now + wait)
    }

    pub(super) fn park(&mut self, item: T, due: Instant) {
        self.arrivals += 1;
        self.items.insert((due, self.arrivals), item);
    }

    /// When [`pop`](Self::pop) may next give something. In an outage, one scout goes at a time.
    pub(super) fn next_due(&self, busy: bool) -> Option<Instant> {
        let ((due, _), _) = self.items.first_key_value()?;
        match self.next_scout {
            Some(_) if busy => None,
            Some(scout) => Some(scout.max(*due)),
            None => Some(*due),
        }
    }

    pub(super) fn trouble(&self) -> Trouble {
        match (self.next_scout, self.streak) {
            (Some(_), _) => Trouble::Outage,
            (None, Some((OUTAGE.., _))) => Trouble::Lasting,
            _ => Trouble::Slight,
        }
    }

    pub(super) fn pop(&mut self) -> Option<T> {
        self.items.pop_first().map(|(_, item)| item)
    }
}
