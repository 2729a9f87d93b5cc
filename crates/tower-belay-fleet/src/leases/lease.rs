//! One node's prepaid share of one limit, as a plain state machine that is told the time.

use std::time::Duration;

use serde::Serialize;
use tokio::time::Instant;

/// How long the word that Redis is away, or the budget is spent, stands before a call asks again.
const REFUSAL_STANDS: Duration = Duration::from_secs(1);
/// A chunk that lasts less than this is followed by a larger one.
const CHUNK_LASTS: Duration = Duration::from_secs(30);
const IDLE_RETURN: Duration = Duration::from_secs(60);
/// How long a claim waits here for other nodes to give back what they have not spent.
const WAIT_FOR_OTHERS: Duration = Duration::from_secs(2);
/// The lease script takes back a silent holder's excess a little after this.
const SILENT: Duration = Duration::from_secs(8);
/// Lua counts in floating point.
pub(crate) const LARGEST: u64 = 1 << 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    /// What it needs is spent, or is held by calls in flight.
    Short,
    Unavailable,
}

/// What to tell Redis.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Ask {
    holder: String,
    sequence: u64,
    /// The period's end as the holder knows it, or 0.
    period: u64,
    /// Granted whatever the limit, granted if it fits, and granted if there is plenty.
    keep: u64,
    need: u64,
    want: u64,
    spent: u64,
    /// What it is likely to have used if it is never heard from again. The rest is then taken back.
    likely: u64,
    #[serde(flatten)]
    seen: Seen,
    #[serde(skip)]
    is_low: bool,
    #[serde(skip)]
    sent: Instant,
}

/// What Redis last said, to put back if it forgets.
#[derive(Clone, Copy, Debug, Default, Serialize)]
struct Seen {
    /// It changes when Redis has lost the budget.
    epoch: u64,
    seen_held: u64,
    seen_total: u64,
}

/// What Redis answers.
#[derive(Clone, Copy, Default)]
pub(super) struct Grant {
    /// The period's end on Redis's clock, and the milliseconds until then.
    period: u64,
    left: u64,
    /// This holder's amount, everyone's, and the part that other live holders have not spent.
    held: u64,
    total: u64,
    unspent: u64,
    epoch: u64,
    /// Another holder is short.
    is_wanted: bool,
    /// Redis may have lost something, and grants nothing until live holders have reported.
    is_settling: bool,
}

impl From<[u64; 8]> for Grant {
    fn from([period, left, held, total, unspent, epoch, wish, settling]: [u64; 8]) -> Self {
        Self {
            period,
            left,
            held,
            total,
            unspent,
            epoch,
            is_wanted: wish > 0,
            is_settling: settling > 0,
        }
    }
}

pub(super) struct Lease {
    limit: u64,
    largest_chunk: u64,
    fails_open: bool,
    holder: String,
    sequence: u64,
    period: Option<(u64, Instant)>,
    /// Everything that Redis has granted in this period, spent or not.
    held: u64,
    spent: u64,
    reserved: u64,
    /// The part of that which is likely to be used.
    likely: u64,
    /// What it last told Redis that it would keep if it went silent, and when.
    promised: Option<(u64, Instant)>,
    others: u64,
    others_unspent: u64,
    seen: Seen,
    is_wanted: bool,
    /// The first and the latest time that a need has gone unmet, since one was met.
    unmet: Option<(Instant, Instant)>,
    /// The largest claim that is waiting, and the latest of any.
    waiting: u64,
    usual: u64,
    chunk: Option<(u64, Instant)>,
    used: Instant,
    /// The smallest need that was refused, why, and when.
    refused: Option<(u64, Refusal, Instant)>,
}

impl Lease {
    pub(super) fn new(limit: u64, largest_chunk: u64, fails_open: bool, now: Instant) -> Self {
        let (held, spent, reserved, others, waiting, usual, sequence) = Default::default();
        let (holder, period, chunk, refused) = (new_holder(), None, None, None);
        let (others_unspent, seen, is_wanted, unmet, likely, promised) = Default::default();
        let used = now;
        Self {
            limit,
            largest_chunk,
            fails_open,
            holder,
            sequence,
            period,
            held,
            spent,
            reserved,
            others,
            others_unspent,
            seen,
            is_wanted,
            unmet,
            likely,
            promised,
            waiting,
            usual,
            chunk,
            used,
            refused,
        }
    }

    fn claimed(&self) -> u64 {
        self.spent.saturating_add(self.reserved)
    }

    fn spare(&self) -> u64 {
        self.held.saturating_sub(self.claimed())
    }

    /// The lease of a node that has gone silent counts as spent.
    pub(super) fn spent_by_all(&self) -> u64 {
        (self.others - self.others_unspent).saturating_add(self.spent)
    }

    pub(super) fn held_elsewhere(&self) -> u64 {
        self.others_unspent
    }

    pub(super) fn held_in_all(&self) -> u64 {
        self.others_unspent.saturating_add(self.reserved)
    }

    /// Another node is short, so this one keeps nothing spare.
    pub(super) fn note_wanted(&mut self) {
        self.is_wanted = true;
    }

    /// `None` means that Redis must be asked first.
    pub(super) fn reserve(
        &mut self,
        (amount, likely): (u64, u64),
        now: Instant,
    ) -> Option<Result<(), Refusal>> {
        self.roll_over(now);
        let short = self.claimed().saturating_add(amount).saturating_sub(self.held);
        let refusal = self.refusal(short, now);
        // While Redis is away, only the background task waits for it.
        let unmetered = self.fails_open && refusal == Some(Refusal::Unavailable);
        match refusal {
            _ if amount == 0 || short == 0 || unmetered => {
                (self.reserved, self.usual, self.used) =
                    (self.reserved.saturating_add(amount), amount, now);
                self.likely = self.likely.saturating_add(likely);
                Some(Ok(()))
            }
            Some(refusal) => Some(Err(refusal)),
            None => {
                (self.waiting, self.used) = (self.waiting.max(amount), now);
                None
            }
        }
    }

    fn refusal(&self, short: u64, now: Instant) -> Option<Refusal> {
        let (least, refusal, at) = self.refused?;
        (short >= least && (refusal == Refusal::Unavailable || now - at < REFUSAL_STANDS))
            .then_some(refusal)
    }

    pub(super) fn settle(&mut self, (reserved, likely): (u64, u64), used: u64) {
        self.likely = self.likely.saturating_sub(likely);
        (self.reserved, self.spent) =
            (self.reserved.saturating_sub(reserved), self.spent.saturating_add(used));
        if self.is_wanted {
            self.held = self.held.min(self.claimed());
        }
    }

    /// Whether to fetch more now, so that calls need not wait when the lease runs out.
    pub(super) fn is_low(&self) -> bool {
        let scarce = self.refused.is_some()
            || self.is_wanted
            || self.others.saturating_add(self.held) >= self.limit;
        self.waiting > 0 || (!scarce && self.chunk.is_some_and(|(size, _)| self.spare() < size / 4))
    }

    /// How long the task may sleep. A heartbeat also restores the record after Redis has lost it.
    pub(super) fn heartbeat(&self) -> Duration {
        match self.refused {
            Some((_, Refusal::Unavailable, _)) => Duration::from_millis(500),
            _ if self.held > self.spent || self.seen.seen_held != self.held.max(self.spent) => {
                Duration::from_secs(3)
            }
            _ => Duration::from_secs(60),
        }
    }

    /// What is given back is out of reach from here on, whether or not Redis hears of it.
    pub(super) fn ask(&mut self, leaving: bool, now: Instant) -> Ask {
        self.roll_over(now);
        let idle = now - self.used >= IDLE_RETURN;
        let connected = !matches!(self.refused, Some((_, Refusal::Unavailable, _)));
        if leaving || (idle && connected) {
            (self.held, self.chunk, self.waiting) = (self.held.min(self.claimed()), None, 0);
        }
        if self.is_wanted && connected {
            (self.held, self.chunk) = (self.held.min(self.claimed()), None);
        }
        let need = if self.waiting > 0 { self.waiting.saturating_sub(self.spare()) } else { 0 };
        let want = match self.chunk {
            _ if !self.is_low() => 0,
            Some((size, at)) if now - at < CHUNK_LASTS => size.saturating_mul(2),
            _ => 0,
        };
        let least = if self.is_low() { self.waiting.max(self.usual).saturating_mul(64) } else { 0 };
        self.sequence += 1;
        Ask {
            holder: self.holder.clone(),
            spent: self.spent.min(2 * LARGEST),
            likely: self
                .spent
                .saturating_add(self.likely)
                .saturating_add(self.largest_chunk / 4 * 5)
                .min(2 * LARGEST),
            seen: self.seen,
            sequence: self.sequence,
            period: self.period.map_or(0, |(id, _)| id),
            keep: self.held.max(self.claimed()).min(2 * LARGEST),
            need: need.min(2 * LARGEST),
            want: want.max(least).min(self.largest_chunk),
            is_low: self.is_low(),
            sent: now,
        }
    }

    /// It says whether the waiting claims should ask again after a pause, for other nodes to report.
    pub(super) fn granted(&mut self, ask: &Ask, grant: Grant, now: Instant) -> bool {
        let Grant { period, left, held, total, epoch, .. } = grant;
        (self.waiting, self.refused) = (0, None);
        if ask.holder != self.holder {
            return false;
        }
        if ask.period != 0 && ask.period != period {
            self.start_afresh();
            return false;
        }
        // Counted from when we asked, so that the lease ends no later here than there.
        self.period = (period != 0).then(|| (period, ask.sent + Duration::from_millis(left)));
        (self.held, self.others) = (held, total.saturating_sub(held));
        (self.others_unspent, self.is_wanted) = (grant.unspent.min(self.others), grant.is_wanted);
        self.promised = (held > ask.likely).then_some((ask.likely, ask.sent));
        self.seen = Seen { epoch, seen_held: held, seen_total: total };
        match held.saturating_sub(ask.keep) {
            0 if ask.need > 0 => return grant.is_settling || self.waits_for_others(ask.need, now),
            // Asking again at once would get the same answer.
            0 if ask.is_low => self.chunk = None,
            0 => {}
            extra => (self.chunk, self.unmet) = (Some((extra, now)), None),
        }
        false
    }

    fn waits_for_others(&mut self, need: u64, now: Instant) -> bool {
        let first = self
            .unmet
            .filter(|(_, latest)| now - *latest < WAIT_FOR_OTHERS * 2)
            .map_or(now, |it| it.0);
        let most =
            self.limit.saturating_sub(self.others - self.others_unspent).saturating_sub(self.held);
        let waits = need <= most && now - first < WAIT_FOR_OTHERS;
        self.unmet = (need <= most).then_some((first, now));
        self.refused = (!waits).then_some((need, Refusal::Short, now));
        waits
    }

    pub(super) fn unanswered(&mut self, now: Instant) {
        (self.waiting, self.refused) = (0, Some((0, Refusal::Unavailable, now)));
    }

    fn roll_over(&mut self, now: Instant) {
        if self.period.is_some_and(|(_, ends)| now >= ends) {
            self.start_afresh();
        }
        if let Some((most, _)) = self.promised.take_if(|(_, at)| now - *at >= SILENT) {
            self.held = self.held.min(most);
        }
    }

    /// Calls in flight stay reserved, so the new period pays for them too.
    fn start_afresh(&mut self) {
        (self.holder, self.period, self.chunk) = (new_holder(), None, None);
        (self.held, self.spent, self.others, self.others_unspent, self.seen) = Default::default();
        self.refused.take_if(|(_, refusal, _)| *refusal != Refusal::Unavailable);
    }
}

fn new_holder() -> String {
    format!("{:016x}", rand::random::<u64>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_that_can_have_no_more_stops_asking() {
        let now = Instant::now();
        let mut lease = Lease::new(15, 0, false, now);
        assert_eq!(lease.reserve((4, 4), now), None);
        let first = lease.ask(false, now);
        lease.granted(&first, Grant { held: 4, total: 4, ..Grant::default() }, now);
        assert_eq!(lease.reserve((4, 4), now), Some(Ok(())));

        let second = lease.ask(false, now);
        lease.granted(&second, Grant { held: 4, total: 4, ..Grant::default() }, now);
        assert!(!lease.is_low());
    }
}
