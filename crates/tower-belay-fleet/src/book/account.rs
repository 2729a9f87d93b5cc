//! One budget's spending, and how much of it the file covers. It is told the time, in Unix seconds.

use std::mem::take;
use std::task::Waker;

use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::file::Saved;
use crate::Period;

const DAY: u64 = 86_400;
/// The file runs ahead by one such part of a limit, so that few calls wait for it.
const PARTS: u64 = 100;
/// After this many seconds with no call, it stops running ahead.
const IDLE: u64 = 2;

#[derive(Default)]
pub(super) struct Account {
    sums: [Sum; 3],
    /// `None` for a budget that is in the file, and has not been built since.
    period: Option<(Period, Option<u64>)>,
    ends: Option<u64>,
    pub(super) waiters: Vec<Waker>,
}

/// Calls, tokens or money.
#[derive(Default)]
pub(super) struct Sum {
    pub(super) spent: u64,
    pub(super) reserved: u64,
    /// The part of that which is likely to be used. A crash ends a call as a timeout does.
    likely: u64,
    /// What the file says at the least.
    covered: u64,
    /// What the file should say while calls are being made, and when the latest was.
    target: u64,
    used_at: u64,
    /// The claims that have had to wait since the last save.
    waiting: u64,
}

#[derive(Debug, PartialEq)]
pub(super) enum Refusal {
    Short { limit: u64 },
    Unsaved,
}

impl From<Saved> for Account {
    fn from(Saved { ends, calls, tokens, money }: Saved) -> Self {
        let sums =
            [calls, tokens, money].map(|spent| Sum { spent, covered: spent, ..Sum::default() });
        Self { sums, ends, ..Self::default() }
    }
}

impl Account {
    /// What has been spent stays, even if the period is another.
    pub(super) fn set_period(&mut self, period: Period, origin: Option<u64>, now: u64) {
        self.at(now);
        self.period = Some((period, origin));
        let ends = end_of(period, origin, now);
        if self.ends != ends {
            self.start(ends);
        }
    }

    /// Takes in what a file says of a budget that has been in memory until now.
    pub(super) fn add(&mut self, saved: Saved, now: u64) {
        for (sum, earlier) in self.at(now).iter_mut().zip(Self::from(saved).at(now)) {
            sum.spent = sum.spent.saturating_add(earlier.spent);
        }
    }

    pub(super) fn at(&mut self, now: u64) -> &mut [Sum; 3] {
        if self.ends.is_some_and(|ends| ends <= now) {
            // Calls in flight will settle in the new period, so it holds their reservations.
            self.sums.iter_mut().for_each(|sum| sum.spent = 0);
            self.start(self.period.and_then(|(period, origin)| end_of(period, origin, now)));
        }
        &mut self.sums
    }

    /// The file's figures are for another period.
    fn start(&mut self, ends: Option<u64>) {
        self.ends = ends;
        self.sums.iter_mut().for_each(|sum| (sum.covered, sum.target) = (0, 0));
    }

    /// What to write. Until that is done, the file may say the old figures or the new.
    pub(super) fn begin_save(&mut self, runs_ahead: bool, now: u64) -> Saved {
        let [calls, tokens, money] = self.at(now).each_mut().map(|sum| {
            if !runs_ahead || now.abs_diff(sum.used_at) >= IDLE {
                sum.target = 0;
            }
            sum.waiting = 0;
            let amount = sum.claimed().max(sum.target);
            sum.covered = sum.covered.min(amount);
            amount
        });
        Saved { ends: self.ends, calls, tokens, money }
    }

    /// Gives the calls that were waiting for the file. `saved` is `None` if it could not be written.
    pub(super) fn saved(&mut self, saved: Option<&Saved>) -> Vec<Waker> {
        if let Some(saved) = saved.filter(|saved| saved.ends == self.ends) {
            let amounts = [saved.calls, saved.tokens, saved.money];
            self.sums.iter_mut().zip(amounts).for_each(|(sum, amount)| sum.covered = amount);
        }
        // Those that still have to wait will say so again.
        self.sums.iter_mut().for_each(|sum| sum.waiting = 0);
        take(&mut self.waiters)
    }
}

impl Sum {
    fn claimed(&self) -> u64 {
        self.spent.saturating_add(self.likely)
    }

    pub(super) fn reserve(
        &mut self,
        (amount, likely): (u64, u64),
        limit: Option<u64>,
        has_file: bool,
        now: u64,
    ) -> Result<(), Refusal> {
        if let Some(limit) = limit.filter(|_| amount > 0) {
            let total = self.claimed().saturating_add(likely);
            if self.spent.saturating_add(self.reserved).saturating_add(amount) > limit {
                return Err(Refusal::Short { limit });
            }
            if has_file {
                let (needed, ahead) = (total.saturating_add(self.waiting), limit / PARTS);
                if needed.saturating_add(ahead / 2) > self.target {
                    self.target = needed.saturating_add(ahead).min(limit);
                }
                self.used_at = now;
                if total > self.covered {
                    self.waiting = self.waiting.saturating_add(likely);
                    return Err(Refusal::Unsaved);
                }
            }
        }
        self.reserved = self.reserved.saturating_add(amount);
        self.likely = self.likely.saturating_add(likely);
        Ok(())
    }

    pub(super) fn settle(&mut self, (reserved, likely): (u64, u64), used: u64) {
        self.likely = self.likely.saturating_sub(likely);
        (self.reserved, self.spent) =
            (self.reserved.saturating_sub(reserved), self.spent.saturating_add(used));
    }

    /// Whether the file should be written now.
    pub(super) fn is_low(&self) -> bool {
        self.target > self.covered || (self.target > 0 && self.claimed() > self.covered)
    }
}

fn end_of(period: Period, origin: Option<u64>, now: u64) -> Option<u64> {
    let length = match (period, origin) {
        (Period::Forever, _) => return None,
        (Period::Month, None) => {
            let today =
                Timestamp::from_second(now.try_into().ok()?).ok()?.to_zoned(TimeZone::UTC).date();
            (u64::from((today.days_in_month() - today.day()).unsigned_abs()) + 1) * DAY
        }
        (Period::Month, Some(_)) => 30 * DAY,
        (Period::Day, _) => DAY,
        (Period::Every(length), _) => length.as_secs(),
    };
    let elapsed = match (period, origin) {
        (Period::Month, None) => now % DAY,
        _ => now.saturating_sub(origin.unwrap_or(0)) % length,
    };
    Some(now - elapsed + length)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// 2028-02-28, 23:59:50.
    const LATE: u64 = 1_835_395_190;

    #[test]
    fn periods_follow_the_calendar_unless_they_have_an_origin() {
        let left = |period, origin| end_of(period, origin, LATE).map(|ends| ends - LATE);
        assert_eq!(
            [Period::Day, Period::Month, Period::Forever].map(|it| left(it, None)),
            [Some(10), Some(DAY + 10), None]
        );
        assert_eq!(
            [Period::Day, Period::Month].map(|it| left(it, Some(LATE - 5))),
            [Some(DAY - 5), Some(30 * DAY - 5)]
        );
    }

    #[test]
    fn the_file_always_covers_what_was_let_through_and_runs_ahead_by_little() {
        let (mut account, mut file, mut let_through) = (Account::default(), 0, 0);
        account.set_period(Period::Forever, None, LATE);
        for amount in (1..60).cycle() {
            match account.at(LATE)[1].reserve((amount, amount), Some(10_000), true, LATE) {
                Ok(()) => {
                    assert!(let_through + amount <= file);
                    account.at(LATE)[1].settle((amount, amount), amount);
                    let_through += amount;
                }
                Err(Refusal::Unsaved) => {
                    let saved = account.begin_save(true, LATE);
                    file = saved.tokens;
                    account.saved(Some(&saved));
                    assert!(file <= (let_through + 160).min(10_000));
                }
                Err(_) => break,
            }
        }
        assert!(let_through > 9_940 && account.begin_save(false, LATE).tokens == let_through);
    }

    #[test]
    fn a_new_period_starts_afresh_and_is_not_covered_by_the_old_file() {
        let mut account =
            Account::from(Saved { ends: Some(LATE + 10), calls: 5, tokens: 0, money: 0 });
        account.set_period(Period::Day, None, LATE);
        assert_eq!(
            account.at(LATE + 9)[0].reserve((1, 1), Some(5), true, LATE),
            Err(Refusal::Short { limit: 5 })
        );
        assert_eq!(
            account.at(LATE + 10)[0].reserve((1, 1), Some(5), true, LATE),
            Err(Refusal::Unsaved)
        );
    }
}
