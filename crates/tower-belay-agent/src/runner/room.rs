//! What a job may spend on its next turn, so that enough is left for a last answer.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use tower_belay::{Budget, Failure, Limit, Run};

use super::limits::{left_in, limited};
use crate::util::lock;

/// Errs on the side of more tokens.
const BYTES_PER_TOKEN: u64 = 3;
/// In tokens: the least that is kept back for the last answer, and the least with which a model is asked.
const LAST_ANSWER: u64 = 500;
const SHORTEST_REPLY: u64 = 100;
/// At least this share of a job's time is kept back, and at most this share of its tokens for the last output.
const SHARE: u64 = 10;
const PAID: [Limit; 2] = [Limit::Tokens, Limit::Money];

pub(super) struct Room {
    run: Run,
    id: u64,
    /// The most time, and about the most output, that one reply has taken.
    slowest: Duration,
    longest: u64,
    slowest_tools: Duration,
}

/// What each job of this process needs of a budget, such as a tenant's, for its turn and its last answer.
#[derive(Default)]
struct Needs(Mutex<HashMap<(u64, Limit), u64>>);

impl Room {
    pub(super) fn new(run: Run) -> Self {
        Self {
            run,
            id: rand::random(),
            slowest: Duration::ZERO,
            longest: 0,
            slowest_tools: Duration::ZERO,
        }
    }

    pub(super) fn spent_tokens(&self) -> u64 {
        self.run.budget().spent(Limit::Tokens)
    }

    pub(super) fn note_reply(&mut self, took: Duration, tokens: u64, request_bytes: usize) {
        let output = tokens.saturating_sub(request_bytes as u64 / BYTES_PER_TOKEN);
        (self.slowest, self.longest) = (self.slowest.max(took), self.longest.max(output));
    }

    pub(super) fn note_tools(&mut self, took: Duration) {
        self.slowest_tools = self.slowest_tools.max(took);
    }

    /// What `tokens` come to. Money goes by the job's price so far, doubled since output costs more.
    fn cost(&self, what: Limit, tokens: u64) -> u64 {
        let spent = |what| u128::from(self.run.budget().spent(what));
        let money = || 2 * u128::from(tokens) * spent(Limit::Money) / spent(Limit::Tokens).max(1);
        if what == Limit::Money { money().try_into().unwrap_or(u64::MAX) } else { tokens }
    }

    /// Notes that the job `needs` so much. It gives what is left beside the other jobs' needs, and how many jobs there are.
    fn claim(&self, budget: &Budget, what: Limit, needs: u64) -> Option<(u64, u64)> {
        let (left, all) = (left_in(budget, what)?, budget.state::<Needs>());
        let mut all = lock(&all.0);
        all.insert((self.id, what), needs);
        let others = all.iter().filter(|((id, limit), _)| *id != self.id && *limit == what);
        Some(
            others.fold((left, 1), |(left, jobs), (_, needs)| {
                (left.saturating_sub(*needs), jobs + 1)
            }),
        )
    }

    /// A run for a request of so many `bytes`, which leaves enough for a last one. Or else the limit that is too near.
    pub(super) fn for_a_turn(&self, bytes: usize) -> Result<Run, Limit> {
        if self.time_for_tools().is_some_and(|it| u128::from(it) <= self.slowest_tools.as_millis())
        {
            return Err(Limit::Time);
        }
        let most = self.run.budget().limit(Limit::Tokens).map_or(u64::MAX, |it| it / SHARE);
        let (input, last) =
            (bytes as u64 / BYTES_PER_TOKEN, self.longest.min(most).max(LAST_ANSWER));
        let mut limits = Run::builder();
        for what in PAID {
            let least = self.cost(what, input + SHORTEST_REPLY);
            let needs = least.saturating_add(self.cost(what, input + last));
            // What the model writes is paid for again, as input to the last request.
            let claims = self.run.budgets().filter_map(|it| self.claim(it, what, needs));
            if let Some(spare) =
                claims.map(|(left, jobs)| Some(left.checked_sub(needs)? / jobs / 2)).min()
            {
                limits = limited(limits, what, spare.ok_or(what)?.saturating_add(least));
            }
        }
        Ok(limits.build().expect("no limit is zero"))
    }

    /// The limit that a `turn` from [`for_a_turn`](Self::for_a_turn) has about used up.
    pub(super) fn used_up(turn: &Run) -> Option<Limit> {
        let budget = turn.budget();
        PAID.into_iter()
            .find(|it| budget.limit(*it).is_some_and(|most| budget.spent(*it) >= most / 2))
    }

    /// A run for a turn's calls, which ends in time for a last answer. Cutting an effect short would leave it in doubt.
    pub(super) fn for_tools(&self, has_effect: bool) -> Run {
        let limits = self
            .time_for_tools()
            .filter(|_| !has_effect)
            .into_iter()
            .fold(Run::builder(), |it, time| limited(it, Limit::Time, time));
        limits.build().expect("no limit is zero")
    }

    pub(super) fn has_time_for(&self, wait: Duration) -> bool {
        self.time_for_tools().is_none_or(|it| u128::from(it) > wait.as_millis())
    }

    fn time_for_tools(&self) -> Option<u64> {
        let budget = self.run.budget();
        let kept = (budget.limit(Limit::Time)? / SHARE).max(2 * self.slowest.as_millis() as u64);
        Some(left_in(budget, Limit::Time)?.saturating_sub(kept))
    }

    /// A run for the last request, which leaves the other jobs of a budget theirs.
    pub(super) fn for_a_last_answer(&self, bytes: usize) -> Run {
        let mut limits = Run::builder();
        for what in PAID {
            let needs = self.cost(what, bytes as u64 / BYTES_PER_TOKEN + LAST_ANSWER);
            let claims = self.run.budgets().filter_map(|it| self.claim(it, what, needs));
            if let Some(spare) = claims.map(|(left, jobs)| left.saturating_sub(needs) / jobs).min()
            {
                limits = limited(limits, what, spare.saturating_add(needs));
            }
        }
        limits.build().expect("no limit is zero")
    }

    /// A refusal by the last request's run has figures that the user never set.
    pub(super) fn explain(&self, failure: Failure) -> Failure {
        let Some(what) = failure.limit().filter(|it| PAID.contains(it)) else { return failure };
        let limited = self.run.budgets().filter_map(|it| Some((it.spent(what), it.limit(what)?)));
        let tightest = limited.min_by_key(|(spent, limit)| limit.saturating_sub(*spent));
        let Some((spent, limit)) = tightest else { return failure };
        failure.with_message(format!(
            "{what}: {spent} of {limit} spent, and a last answer does not fit"
        ))
    }

    pub(super) fn fits_a_last_answer(&self, bytes: usize) -> bool {
        PAID.into_iter().all(|what| {
            let needs = self.cost(what, bytes as u64 / BYTES_PER_TOKEN + LAST_ANSWER);
            self.run
                .budgets()
                .filter_map(|it| self.claim(it, what, needs))
                .all(|(left, _)| left >= needs)
        })
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        for budget in self.run.budgets() {
            lock(&budget.state::<Needs>().0).retain(|(id, _), _| *id != self.id);
        }
    }
}
