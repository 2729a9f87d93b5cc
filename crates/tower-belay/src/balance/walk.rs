//! One attempt's way through a pool's members.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tower::{BoxError, Service};

use super::Pool;
use crate::call::event::What;
use crate::call::{
    Alternative, Attempt, Attempts, Failed, Holdup, Overdue, Readiness, Reason, Setback, Terms,
    Turn, backend_id,
};
use crate::failure::{Category, Delivery, Failure, Kind, Kinds, Stop};
use crate::util::lock;

/// A request that fails everywhere must not cost as much as the pool is large.
const MOST_FAILED_SENDS: usize = 3;
/// What leaving a prompt cache behind is taken to cost.
const COST_OF_MOVING: Duration = Duration::from_secs(2);

pub(super) async fn walk<S, Req>(
    pool: Arc<Pool<S, Req>>,
    request: Req,
    attempts: Attempts,
) -> Result<S::Response, Failure>
where
    S: Service<Req, Error: Into<BoxError>> + Clone,
    Req: Clone,
{
    let mut walk = Walk::new(pool.order(&request, attempts.effect()), attempts);
    while let Some((member, terms)) = walk.next() {
        let (name, service) = &pool.members[member];
        let mut turn = pin!(Turn::new(lock(service).clone(), request.clone(), Readiness::Unknown));
        turn.as_mut().plan(backend_id(member, name), terms, None);
        let attempt = poll_fn(|cx| {
            let poll = turn.as_mut().poll(&mut walk.attempts, cx);
            walk.attempts
                .take_overdue()
                .map(|it| it.on_member(member))
                .into_iter()
                .for_each(Overdue::pass_up);
            poll
        });
        let Failed { failure, remark } = match attempt.await {
            Ok(response) => return Ok(response),
            Err(failed) => failed,
        };
        let failure = failure.at(name);
        if walk.failed(member, Failed { failure: failure.clone(), remark }) {
            pool.layer.events.emit(What::Spilled, |event| {
                (event.backend, event.failure) = (Some(&**name), Some(&failure));
            });
        }
    }
    Err(walk.give_up())
}

/// The failures that are a member's, and not the request's.
fn about_a_member() -> Kinds {
    Kinds::from([Category::Transient, Category::Fatal]).with(Kind::CircuitOpen)
}

struct Walk {
    attempts: Attempts,
    outer: Terms,
    home: Option<usize>,
    /// Last first.
    untried: Vec<usize>,
    failures: Vec<(usize, Failed)>,
    /// Members are now asked as if the pool had no others.
    is_second_pass: bool,
    /// The latest failure goes to the caller, whatever the others were.
    is_final: bool,
}

impl Walk {
    fn new(mut order: Vec<usize>, attempts: Attempts) -> Self {
        let (home, outer) = (order.first().copied(), Terms::current());
        // Unless it is known where the attempt that this one races is, that is probably at home.
        let raced = outer.overdue_member.map(usize::from).or(home).filter(|_| outer.is_rival);
        order.sort_by_key(|member| Some(*member) == raced);
        order.reverse();
        Self {
            attempts,
            outer,
            home,
            untried: order,
            failures: Vec::new(),
            is_second_pass: false,
            is_final: false,
        }
    }

    fn next(&mut self) -> Option<(usize, Terms)> {
        if self.untried.is_empty() && !self.is_second_pass {
            (self.untried, self.is_second_pass) = (self.worth_insisting_on(), true);
        }
        let member = self.untried.pop().filter(|_| !self.is_final)?;
        let is_only_one = self.untried.is_empty() && self.failures.is_empty();
        let others =
            if self.is_second_pass || is_only_one { Kinds::NONE } else { about_a_member() };
        let mut alternative = Alternative::new(others, COST_OF_MOVING).or(self.outer.alternative);
        // A call that was throttled may not undercut its own hint.
        alternative.is_equal = others != Kinds::NONE || self.outer.was_rejected;
        Some((member, Terms { alternative, ..self.outer }))
    }

    fn has_backup(&self) -> bool {
        self.outer.alternative.patience(Kind::CircuitOpen).is_some()
    }

    /// The members that turned the call away only because it had others to try, best last.
    fn worth_insisting_on(&self) -> Vec<usize> {
        let may_spill = self.outer.alternative.patience_for_room().is_some();
        let gave_way =
            self.failures.iter().filter(|(_, it)| it.remark.gave_way && !self.has_backup());
        // A member that is only short of room is a better hope than one that is slow or down.
        let has_hope =
            self.failures.iter().any(|(_, it)| it.remark.holds.iter().any(Holdup::is_promising));
        let is_worth_it = |Failed { failure, remark }: &Failed| match failure.kind() {
            _ if remark.is_full() => !may_spill,
            Kind::CircuitOpen => !has_hope && failure.attempts() == 0,
            _ => failure.attempts() == 0,
        };
        let mut members: Vec<_> = gave_way.filter(|(_, it)| is_worth_it(it)).collect();
        members.sort_by_key(|(member, Failed { failure, remark })| {
            let moving = if Some(*member) == self.home { Duration::ZERO } else { COST_OF_MOVING };
            (!remark.is_full(), failure.retry_after().unwrap_or_default().saturating_add(moving))
        });
        members.into_iter().rev().map(|(member, _)| *member).collect()
    }

    /// Says whether the call moves on to a member that it has not yet asked.
    fn failed(&mut self, member: usize, failed: Failed) -> bool {
        let failure = &failed.failure;
        let is_barred = matches!(failure.stop(), Some(Stop::OutcomeUnknown | Stop::NotReplayable));
        let may_move = about_a_member().contains(failure.kind()) && !is_barred;
        self.is_final =
            self.attempts.is_exposed() || !(may_move || failed.remark.key_is_elsewhere());
        if let Some(at) = self.failures.iter().position(|(earlier, _)| *earlier == member) {
            let (_, earlier) = self.failures.remove(at);
            if earlier.failure.attempts() > 0 {
                self.attempts.move_on(earlier.failure);
            }
        }
        self.failures.push((member, failed));
        let was_costly = |failure: &Failure| {
            failure.facts().likely_delivery != Delivery::NotSent
                && failure.kind() != Kind::RateLimited
                && (failure.category() != Category::Fatal || failure.facts().only_this_request)
        };
        if self.failures.iter().filter(|(_, it)| was_costly(&it.failure)).count()
            >= MOST_FAILED_SENDS
        {
            (self.untried, self.is_second_pass) = (Vec::new(), true);
        }
        !(self.is_final || self.is_second_pass || self.untried.is_empty())
    }

    /// The failure that gives the layers above the best chance of an answer, with the others behind it.
    fn give_up(mut self) -> Failure {
        let hope = |(_, Failed { failure, remark }): &(usize, Failed)| {
            let rank = match failure.category() {
                _ if remark.is_full() && remark.gave_way => 0,
                _ if failure.kind() == Kind::RateLimited && failure.stop().is_none() => 1,
                Category::Transient => 2,
                Category::Local => 3,
                _ => 4,
            };
            (rank, failure.retry_after())
        };
        let positions = 0..self.failures.len();
        let best = if self.is_final {
            positions.last()
        } else {
            positions.min_by_key(|at| hope(&self.failures[*at]))
        };
        let Some(best) = best else {
            let unserved = Failure::new(Kind::InvalidRequest).with_delivery(Delivery::NotSent);
            return unserved.with_message("no member of the pool can serve this request");
        };
        let (member, mut last) = self.failures.remove(best);
        // One member's open breaker is no reason to stop retrying the pool.
        if !self.failures.is_empty() && !self.has_backup() {
            last.remark.setback.take_if(|it| matches!(it, Setback::Tripped));
        }
        let waits_here = self.has_backup() && !self.outer.alternative.takes(last.failure.kind());
        for (_, Failed { failure, remark }) in self.failures {
            // A refusal is no attempt, so what the call has used is for the member that was asked to say.
            if last.failure.attempts() == 0 && failure.attempts() > 0 {
                let setback = remark.setback.filter(|it| *it != Setback::Tripped);
                last.remark.setback = last.remark.setback.or(setback);
            }
            last.remark.holds.extend(remark.holds);
            self.attempts.move_on(failure);
        }
        // While one member will have room, the call is not a probe for another, so it must not wake for that.
        // Nor is it one if it waits here although it has a backup, as no member is then insisted on.
        if waits_here || last.remark.holds.iter().any(Holdup::is_promising) {
            last.remark.holds.retain(|it| it.reason != Reason::Outage);
        }
        // A retry with the same key would go home, where that key is known.
        let key = self.attempts.effect().key();
        let is_retried = key.is_some() && key.as_deref() == Attempt::current().idempotency_key();
        match is_retried && Some(member) == self.home {
            true => self.attempts.hand_back(last),
            false => self.attempts.give_up(last),
        }
    }
}
