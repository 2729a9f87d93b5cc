//! One node's prepaid share of one limit, as a plain state machine that is told the time.

use std::time::Duration;

use tokio::time::Instant;

/// How long the word that Redis is away, or the budget is spent, stands before a call asks again.
const REFUSAL_STANDS: Duration = Duration::from_secs(1);
/// A chunk that lasts less than this is followed by a larger one.
const CHUNK_LASTS: Duration = Duration::from_secs(30);
const IDLE_RETURN: Duration = Duration::from_secs(60);
/// Once the budget is nearly gone, another node may be waiting for what an idle one holds.
const IDLE_RETURN_WHEN_SCARCE: Duration = Duration::from_secs(2);
/// Lua counts in floating point.
pub(super) const LARGEST: u64 = 1 << 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    Spent,
    /// This node's own calls in flight hold what it needs.
    Reserved,
    Unavailable,
}

/// What to tell Redis.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ask {
    pub(super) holder: u64,
    pub(super) sequence: u64,
    pub(super) period: u64,
    pub(super) keep: u64,
    pub(super) need: u64,
    pub(super) want: u64,
    is_low: bool,
    sent: Instant,
}

/// The period's end on Redis's clock, the milliseconds until then, this holder's amount, and everyone's.
pub(super) type Grant = (u64, u64, u64, u64);

pub(super) struct Lease {
    limit: u64,
    largest_chunk: u64,
    fails_open: bool,
    holder: u64,
    sequence: u64,
    period: Option<(u64, Instant)>,
    /// Everything that Redis has granted in this period, spent or not.
    held: u64,
    spent: u64,
    reserved: u64,
    others: u64,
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
        let (holder, period, chunk, refused) = (rand::random(), None, None, None);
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

    /// Other nodes' leases count as spent.
    pub(super) fn spent_by_all(&self) -> u64 {
        self.others.saturating_add(self.spent)
    }

    /// `None` means that Redis must be asked first.
    pub(super) fn reserve(&mut self, amount: u64, now: Instant) -> Option<Result<(), Refusal>> {
        self.roll_over(now);
        let short = self.claimed().saturating_add(amount).saturating_sub(self.held);
        let refusal = self.refusal(short, now);
        // While Redis is away, only the background task waits for it.
        let unmetered = self.fails_open && refusal == Some(Refusal::Unavailable);
        match refusal {
            _ if amount == 0 || short == 0 || unmetered => {
                (self.reserved, self.usual, self.used) =
                    (self.reserved.saturating_add(amount), amount, now);
                Some(Ok(()))
            }
            Some(Refusal::Spent) if self.spent.saturating_add(amount) <= self.held => {
                Some(Err(Refusal::Reserved))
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

    pub(super) fn settle(&mut self, reserved: u64, used: u64) {
        (self.reserved, self.spent) =
            (self.reserved.saturating_sub(reserved), self.spent.saturating_add(used));
    }

    /// Whether to fetch more now, so that calls need not wait when the lease runs out.
    pub(super) fn is_low(&self) -> bool {
        let scarce = self.refused.is_some() || self.others.saturating_add(self.held) >= self.limit;
        self.waiting > 0 || (!scarce && self.chunk.is_some_and(|(size, _)| self.spare() < size / 4))
    }

    /// How long the task may sleep. A heartbeat also restores the record after Redis has lost it.
    pub(super) fn heartbeat(&self) -> Duration {
        match self.refused {
            Some((_, Refusal::Unavailable, _)) => Duration::from_millis(500),
            _ if self.spare() > 0 => Duration::from_secs(3),
            _ => Duration::from_secs(60),
        }
    }

    /// What is given back is out of reach from here on, whether or not Redis hears of it.
    pub(super) fn ask(&mut self, leaving: bool, now: Instant) -> Ask {
        self.roll_over(now);
        let scarce = self.others.saturating_add(self.held) > self.limit / 10 * 9;
        let idle = now - self.used >= if scarce { IDLE_RETURN_WHEN_SCARCE } else { IDLE_RETURN };
        let connected = !matches!(self.refused, Some((_, Refusal::Unavailable, _)));
        if leaving || (idle && connected) {
            (self.held, self.chunk, self.waiting) = (self.held.min(self.claimed()), None, 0);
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
            holder: self.holder,
            sequence: self.sequence,
            period: self.period.map_or(0, |(id, _)| id),
            keep: self.held.max(self.claimed()).min(2 * LARGEST),
            need: need.min(2 * LARGEST),
            want: want.max(least).min(self.largest_chunk),
            is_low: self.is_low(),
            sent: now,
        }
    }

    pub(super) fn granted(&mut self, ask: Ask, (period, left, held, total): Grant, now: Instant) {
        (self.waiting, self.refused) = (0, None);
        if ask.holder != self.holder {
            return;
        }
        if ask.period != 0 && ask.period != period {
            return self.start_afresh();
        }
        // Counted from when we asked, so that the lease ends no later here than there.
        self.period = (period != 0).then(|| (period, ask.sent + Duration::from_millis(left)));
        (self.held, self.others) = (held, total.saturating_sub(held));
        match held.saturating_sub(ask.keep) {
            0 if ask.need > 0 => self.refused = Some((ask.need, Refusal::Spent, now)),
            // Asking again at once would get the same answer.
            0 if ask.is_low => self.chunk = None,
            0 => {}
            extra => self.chunk = Some((extra, now)),
        }
    }

    pub(super) fn unanswered(&mut self, now: Instant) {
        (self.waiting, self.refused) = (0, Some((0, Refusal::Unavailable, now)));
    }

    fn roll_over(&mut self, now: Instant) {
        if self.period.is_some_and(|(_, ends)| now >= ends) {
            self.start_afresh();
        }
    }

    /// Calls in flight stay reserved, so the new period pays for them too.
    fn start_afresh(&mut self) {
        (self.holder, self.period, self.chunk) = (rand::random(), None, None);
        (self.held, self.spent, self.others) = (0, 0, 0);
        self.refused.take_if(|(_, refusal, _)| *refusal != Refusal::Unavailable);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_that_can_have_no_more_stops_asking() {
        let now = Instant::now();
        let mut lease = Lease::new(15, 0, false, now);
        assert_eq!(lease.reserve(4, now), None);
        let first = lease.ask(false, now);
        lease.granted(first, (0, 0, 4, 4), now);
        assert_eq!(lease.reserve(4, now), Some(Ok(())));

        let second = lease.ask(false, now);
        lease.granted(second, (0, 0, 4, 4), now);
        assert!(!lease.is_low());
    }
}
