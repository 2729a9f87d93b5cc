//! One attempt's way through a pool's members.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tower::{BoxError, Service};

use super::{COST_OF_MOVING, Pool};
use crate::context::{AttemptContext, Effects};
use crate::event::What;
use crate::failure::{Assessment, History};
use crate::sending::Sending;
use crate::util::lock;
use crate::{Category, Delivery, Effect, Failure, Kind, Stop};

/// A request that fails everywhere must not cost as much as the pool is large.
const MOST_FAILED_SENDS: usize = 3;

pub(super) async fn walk<S, Req>(
    pool: Arc<Pool<S, Req>>,
    request: Req,
) -> Result<S::Response, Failure>
where
    S: Service<Req, Error: Into<BoxError>> + Clone,
    Req: Clone,
{
    let (outer, effect) = (AttemptContext::current(), pool.layer.effect.get(&request));
    let mut walk = Walk::new(pool.order(&request, &effect), outer, effect);
    while let Some((member, attempt)) = walk.next() {
        let (name, service) = &pool.members[member];
        let (mut service, mut sending) =
            (lock(service).clone(), pin!(Sending::when_ready(request.clone())));
        let failure =
            match poll_fn(|cx| attempt.enter(|| sending.as_mut().poll(&mut service, cx))).await {
                Ok(response) => return Ok(response),
                Err(failure) => Effects::account_for(failure, &walk.effect).at(name),
            };
        if walk.failed(member, failure.clone()) {
            pool.layer.events.emit(What::Spilled, |event| {
                (event.backend, event.failure) = (Some(&**name), Some(&failure));
            });
        }
    }
    Err(walk.give_up())
}

struct Walk {
    outer: AttemptContext,
    effect: Effect,
    home: Option<usize>,
    /// Last first.
    untried: Vec<usize>,
    failures: Vec<(usize, Failure)>,
    /// Members are now asked as if the call had nowhere else to go.
    is_second_pass: bool,
    /// The latest failure goes to the caller, whatever the others were.
    is_final: bool,
}

impl Walk {
    fn new(mut order: Vec<usize>, outer: AttemptContext, effect: Effect) -> Self {
        let home = order.first().copied();
        if outer.previous > 0 && matches!(effect, Effect::Keyed(_)) {
            order.truncate(1);
        }
        // The attempt that this one races is probably at home.
        if outer.is_hedge && order.len() > 1 {
            order.rotate_left(1);
        }
        order.reverse();
        Self {
            outer,
            effect,
            home,
            untried: order,
            failures: Vec::new(),
            is_second_pass: false,
            is_final: false,
        }
    }

    fn next(&mut self) -> Option<(usize, AttemptContext)> {
        if self.untried.is_empty() && !self.is_second_pass {
            (self.untried, self.is_second_pass) = (self.worth_insisting_on(), true);
        }
        let member = self.untried.pop().filter(|_| !self.is_final)?;
        let is_only_one = self.untried.is_empty() && self.failures.is_empty();
        Some((
            member,
            AttemptContext {
                has_backup: self.outer.has_backup || !(self.is_second_pass || is_only_one),
                follows_failure: self.outer.follows_failure || !self.failures.is_empty(),
                driven: true,
                in_pool: true,
                ..self.outer
            },
        ))
    }

    /// The members that turned the call away only because it had others to try, best last.
    fn worth_insisting_on(&self) -> Vec<usize> {
        let gave_way =
            self.failures.iter().filter(|(_, it)| it.facts().yielded && !self.outer.has_backup);
        let mut members: Vec<_> =
            gave_way.filter(|(_, it)| !(it.was_held_back() && self.outer.may_spill)).collect();
        // A member that is only paused is a better hope than one whose breaker is open.
        if self.failures.iter().any(|(_, it)| it.kind() == Kind::RateLimited) {
            members.retain(|(_, it)| it.was_held_back());
        }
        members.sort_by_key(|(member, failure)| {
            let moving = if Some(*member) == self.home { Duration::ZERO } else { COST_OF_MOVING };
            (
                !failure.was_held_back(),
                failure.retry_after().unwrap_or_default().saturating_add(moving),
            )
        });
        members.into_iter().rev().map(|(member, _)| *member).collect()
    }

    /// Says whether the call moves on to a member that it has not yet asked.
    fn failed(&mut self, member: usize, mut failure: Failure) -> bool {
        let is_about_member = matches!(failure.category(), Category::Transient | Category::Fatal)
            || failure.kind() == Kind::CircuitOpen;
        let may_move = self.effect.allows_other_backend(failure.delivery());
        // A retry would go home, where the key means nothing.
        if !may_move && (Some(member) != self.home || self.effect == Effect::Once) {
            failure = failure.with_stop(Stop::OutcomeUnknown);
        }
        self.is_final = !is_about_member
            || !may_move
            || failure.is_in_doubt()
            || failure.stop() == Some(Stop::NotReplayable);
        self.failures.retain(|(earlier, _)| *earlier != member);
        self.failures.push((member, failure));
        let was_costly = |failure: &Failure| {
            failure.delivery() != Delivery::NotSent && failure.kind() != Kind::RateLimited
        };
        if self.failures.iter().filter(|(_, it)| was_costly(it)).count() >= MOST_FAILED_SENDS {
            (self.untried, self.is_second_pass) = (Vec::new(), true);
        }
        !(self.is_final || self.is_second_pass || self.untried.is_empty())
    }

    /// The failure that gives the layers above the best chance of an answer, with the others behind it.
    fn give_up(mut self) -> Failure {
        let hope = |(_, failure): &(usize, Failure)| {
            let rank = match failure.category() {
                _ if failure.was_held_back() && failure.facts().yielded => 0,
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
        let (mut history, (_, last)) = (History::default(), self.failures.remove(best));
        let has_others = !self.failures.is_empty();
        self.failures.into_iter().for_each(|(_, failure)| history.push(failure));
        history.end_with(last).edit(|facts| {
            // One member's open breaker is no reason to stop retrying the pool.
            if has_others && facts.assessment == Some(Assessment::Tripped) && !self.outer.has_backup
            {
                facts.assessment = Some(Assessment::Blamed);
            }
        })
    }
}
