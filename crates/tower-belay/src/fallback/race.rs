//! One hedged call: its stopwatches, and the second attempt on a backend that is alone.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::Instant;

use super::hedge::Hedging;
use crate::Failure;
use crate::context::ambient;
use crate::util::after;

/// How soon a call that found the allowance spent looks again.
const SHORTEST_RECHECK: Duration = Duration::from_millis(100);

pub(super) struct Race<T> {
    hedging: Hedging,
    /// The backends at work, by position, and when they started.
    running: Vec<(usize, Instant)>,
    /// When the next backup has to start, whatever the allowance says.
    last_chance: Option<Instant>,
    twin: Option<Pin<Box<T>>>,
    /// By a twin, or by its own retry. A twin on top of either would only multiply the attempts.
    pub(super) is_asked_again: bool,
    /// How the primary's first turn ended, while its twin goes on.
    first_failure: Option<Failure>,
}

impl<T> Race<T> {
    pub(super) fn new(hedging: &Hedging) -> Box<Self> {
        hedging.count_call();
        let hedging = hedging.clone();
        Box::new(Self {
            hedging,
            running: Vec::new(),
            last_chance: None,
            twin: None,
            is_asked_again: false,
            first_failure: None,
        })
    }

    /// Gives the time at which the backend at `position` will have been too slow.
    pub(super) fn started(
        &mut self,
        position: usize,
        last_chance: Option<Instant>,
    ) -> Option<Instant> {
        let now = Instant::now();
        self.last_chance = last_chance;
        self.running.push((position, now));
        self.hedging.delay(position).map(|delay| after(now, delay))
    }

    pub(super) fn ended(&mut self, position: usize, answered: bool) {
        for (_, since) in
            self.running.extract_if(.., |(it, _)| *it == position).filter(|_| answered)
        {
            self.hedging.record(position, since.elapsed(), false);
        }
    }

    /// Takes one hedge from the allowance, or says when to ask again.
    pub(super) fn may_hedge(&self, position: usize) -> Result<(), Instant> {
        if self.hedging.try_spend() {
            return Ok(());
        }
        let delay = self.hedging.delay(position).unwrap_or_default().max(SHORTEST_RECHECK);
        let again = after(Instant::now(), delay);
        Err(self.last_chance.map_or(again, |at| at.min(again)))
    }

    pub(super) fn is_urgent(&self) -> bool {
        self.last_chance.is_some_and(|at| at <= Instant::now())
    }

    pub(super) fn start_twin(&mut self, turn: T) {
        (self.twin, self.is_asked_again) = (Some(Box::pin(turn)), true);
    }

    /// The result of the primary and its twin together: the first answer, or else the primary's failure.
    pub(super) fn poll_primary<Res>(
        &mut self,
        first: Pin<&mut T>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Res, Failure>>
    where
        T: Future<Output = Result<Res, Failure>>,
    {
        if self.first_failure.is_none() {
            match ambient::lend(|it| &it.has_retried, &mut self.is_asked_again, || first.poll(cx)) {
                Poll::Ready(Ok(answer)) => {
                    self.twin = None;
                    return Poll::Ready(Ok(answer));
                }
                Poll::Ready(Err(failure)) => self.first_failure = Some(failure),
                Poll::Pending => {}
            }
        }
        if let Some(twin) = &mut self.twin {
            let result = std::task::ready!(twin.as_mut().poll(cx));
            self.twin = None;
            if result.is_ok() {
                return Poll::Ready(result);
            }
        }
        self.first_failure.take().map_or(Poll::Pending, |failure| Poll::Ready(Err(failure)))
    }
}

impl<T> Drop for Race<T> {
    fn drop(&mut self) {
        for (position, since) in &self.running {
            self.hedging.record(*position, since.elapsed(), true);
        }
    }
}
