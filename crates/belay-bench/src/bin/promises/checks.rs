//! The promises, as probes that sit between the layers and change nothing.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use tower::Service;
use tower_belay::{Category, Delivery, Failure, Kind, Limit};

use crate::program::Class;
use crate::world::{Boxed, OnDrop, Request, World, around};

/// What is known about a layer that can repeat a call.
#[derive(Clone, Copy)]
pub(crate) struct Repeater {
    pub(crate) class: Class,
    /// Unlike a repair, it has been told what repeating means.
    pub(crate) declares: bool,
    /// It may leave a keyed request's doubt to a retry above it.
    pub(crate) is_balance: bool,
    pub(crate) has_healthy_backend: bool,
    /// Nothing inside it has an effect.
    pub(crate) is_harmless: bool,
}

/// Follows one call through one layer that can repeat it.
pub(crate) struct Witness {
    layer: Repeater,
    effect: u64,
    doubts_before: u32,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    any_effect_ran: bool,
    own_effect_ran: bool,
    sends: [u32; 3],
    was_told_to_stop: bool,
    /// Whether the caller learnt that the effect is done or in doubt. `None` if it left.
    was_told: Option<bool>,
}

impl Witness {
    fn seen(&self) -> std::sync::MutexGuard<'_, Seen> {
        self.seen.lock().expect("no holder panics")
    }
}

/// Goes around a layer that can repeat a call.
pub(crate) fn witness(inner: Boxed, layer: Repeater, world: &World) -> Boxed {
    let world = world.clone();
    around(inner, move |inner, mut request| {
        let (effect, doubts_before) = (request.effect, world.state().doubts);
        let witness = Arc::new(Witness { layer, effect, doubts_before, seen: Mutex::default() });
        world.state().witnesses.push(witness.clone());
        request.witnesses.push(witness.clone());
        request.is_metered = false;
        let (call, world) = (inner.call(request), world.clone());
        Box::pin(async move {
            let _cancelled = OnDrop(|| {
                let is_harmless = layer.is_harmless || witness.seen().was_told.is_some();
                world.state().all_is_certain &= is_harmless;
            });
            let result = call.await.map_err(Failure::from);
            let is_told = match &result {
                Ok(response) => !response.is_default,
                Err(failure) => {
                    failure.is_in_doubt()
                        || (layer.is_balance && failure.delivery() == Delivery::PossiblyExecuted)
                }
            };
            let ran = {
                let mut seen = witness.seen();
                seen.was_told = Some(is_told);
                seen.any_effect_ran
            };
            let is_default = result.as_ref().is_ok_and(|it| it.is_default);
            // To the layers around it, a default is an answer like any other: the effect is done.
            world.state().all_is_certain &= !is_default || layer.class == Class::Repeatable;
            // A default from a chain further in stands for that chain's call alone.
            let is_its_own = !is_default || layer.class != Class::Repeatable;
            world.require(is_told || !ran || !layer.declares || !is_its_own, UNREPORTED);
            if let (Err(failure), true) = (&result, layer.has_healthy_backend) {
                world.require(may_end_beside_a_healthy_backend(failure, layer, &world), UNUSED);
            }
            Ok(result?)
        })
    })
}

const UNREPORTED: &str = "an effect ran, and was reported neither as done nor as in doubt";
const UNUSED: &str = "a call failed beside a healthy backend that it could have used";

fn may_end_beside_a_healthy_backend(failure: &Failure, layer: Repeater, world: &World) -> bool {
    let would_move_on = matches!(failure.category(), Category::Transient | Category::Fatal)
        || failure.kind() == Kind::CircuitOpen;
    // A chain that a bad request has ended reports an earlier throttle, if there was one.
    let is_bad = failure.earlier().iter().any(|it| it.kind() == Kind::InvalidRequest);
    let timed_out =
        [failure].into_iter().chain(failure.earlier()).any(|it| it.kind() == Kind::Timeout);
    let may_be_in_doubt = !layer.is_harmless && (timed_out || !world.state().all_is_certain);
    !would_move_on
        || is_bad
        || (may_be_in_doubt && failure.delivery() == Delivery::PossiblyExecuted)
}

/// Goes around each backend of a layer that can repeat a call.
pub(crate) fn bound(
    inner: Boxed,
    branch: usize,
    most: u32,
    obeys_stop: bool,
    world: &World,
) -> Boxed {
    let world = world.clone();
    around(inner, move |inner, request| {
        world.step();
        let witness = request.witnesses.last().expect("a witness is above").clone();
        let is_stopped = obeys_stop && witness.seen().was_told_to_stop;
        world.require(!is_stopped, "a layer retried what a layer below had given up on");
        let (call, world) = (inner.call(request), world.clone());
        Box::pin(async move {
            let result = call.await.map_err(Failure::from);
            let sends = {
                let (mut seen, failure) = (witness.seen(), result.as_ref().err());
                seen.was_told_to_stop =
                    failure.is_some_and(|it| it.stop().is_some() && it.attempts() > 0);
                seen.sends[branch] += u32::from(failure.is_none_or(|it| it.attempts() > 0));
                seen.sends[branch]
            };
            world.require(sends <= most, "a layer made more attempts than it may");
            Ok(result?)
        })
    })
}

/// Goes inside a limit on concurrency.
pub(crate) fn concurrency(inner: Boxed, most: u32, world: &World) -> Boxed {
    let (world, in_flight) = (world.clone(), Arc::new(AtomicU32::new(0)));
    around(inner, move |inner, request| {
        world.require(in_flight.fetch_add(1, Relaxed) < most, "a limit on concurrency was passed");
        let in_flight = in_flight.clone();
        let leaves = OnDrop(move || _ = in_flight.fetch_sub(1, Relaxed));
        let call = inner.call(request);
        Box::pin(async move { (call.await, leaves).0 })
    })
}

/// Goes inside a meter.
pub(crate) fn metered(inner: Boxed) -> Boxed {
    around(inner, |inner, request| inner.call(Request { is_metered: true, ..request }))
}

/// Goes inside a layer that counts calls.
pub(crate) fn counted(inner: Boxed, world: &World) -> Boxed {
    let world = world.clone();
    around(inner, move |inner, request| {
        for account in &request.runs {
            let before = account.calls.fetch_add(1, Relaxed);
            world.require(
                account.limits.calls.is_none_or(|most| before < most),
                "a limit on calls was passed",
            );
        }
        inner.call(request)
    })
}

pub(crate) fn effect_runs(
    world: &World,
    request: &Request,
    class: Class,
    at: &(u64, Option<String>),
) {
    for witness in &request.witnesses {
        let mut seen = witness.seen();
        seen.any_effect_ran = true;
        seen.own_effect_ran |= witness.effect == request.effect;
    }
    let earlier = world.state().effects.insert(request.effect, at.clone());
    world.state().all_is_certain = false;
    if class == Class::Once {
        return world.require(earlier.is_none(), "a `Once` effect ran twice");
    }
    world.require(at.1.is_some(), "a keyed request reached its backend without its key");
    if let Some(earlier) = earlier {
        world.require(earlier.1 == at.1, "a keyed effect ran under two keys");
        world.require(earlier.0 == at.0, "a keyed effect ran on two backends");
    }
}

pub(crate) fn tokens_are_used(world: &World, request: &Request, tokens: u64) {
    for account in &request.runs {
        let used = account.tokens.fetch_add(tokens, Relaxed) + tokens;
        world.require(
            account.limits.tokens.is_none_or(|most| used <= most),
            "a limit on tokens was passed",
        );
    }
}

/// For when every call, and every task that one left behind, has ended.
pub(crate) fn at_rest(world: &World) {
    let (accounts, gates, witnesses, doubts) = {
        let state = world.state();
        (state.accounts.clone(), state.gates.clone(), state.witnesses.clone(), state.doubts)
    };
    for account in accounts {
        let budget = account.run.budget();
        let reserved = budget.reserved(Limit::Tokens) + budget.reserved(Limit::Calls);
        world.require(reserved == 0, "a reservation did not come back");
        world.require(
            budget.spent(Limit::Tokens) >= account.tokens.load(Relaxed),
            "tokens were used, and not charged",
        );
        world.require(
            budget.spent(Limit::Calls) >= account.calls.load(Relaxed),
            "a call was made, and not counted",
        );
    }
    let is_open = world.state().second_chances.iter().any(|layer| layer.open() > 0);
    world.require(!is_open, "a layer never heard that a response had ended");
    for gate in gates {
        world.require(gate.in_flight() + gate.queued() == 0, "a permit did not come back");
    }
    for witness in witnesses.iter().filter(|it| it.layer.declares) {
        let (ran, was_told) = {
            let seen = witness.seen();
            (seen.own_effect_ran, seen.was_told)
        };
        world.require(!ran || was_told.unwrap_or(doubts > witness.doubts_before), UNREPORTED);
    }
}
