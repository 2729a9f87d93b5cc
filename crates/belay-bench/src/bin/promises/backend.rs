//! The leaves of a program: backends that meet their faults, and handlers that call other services.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures_util::future::try_join_all;
use tokio::time::sleep;
use tower::{BoxError, ServiceExt, service_fn};
use tower_belay::{Attempt, Delivery, Failure, Kind, Settlement, Usage};

use crate::checks;
use crate::program::{Class, Fault, Faults, Limits, Pace};
use crate::world::{Boxed, OnDrop, Request, Response, World, millis};

/// The input that every attempt reserves. None uses more, so no budget may be overspent.
pub(crate) const MOST_TOKENS: u64 = 100;
/// What a backend writes for a request that has output, unless its limit is lower.
pub(crate) const LONGEST_OUTPUT: u64 = 450;

pub(crate) struct Backend {
    pub(crate) world: World,
    pub(crate) class: Class,
    pub(crate) faults: Faults,
    pub(crate) pace: Pace,
    pub(crate) steps: Vec<Call>,
}

/// A handler's step, with its service built.
pub(crate) struct Call {
    pub(crate) service: Boxed,
    pub(crate) class: Class,
    pub(crate) run: Option<Limits>,
    pub(crate) ignores_failure: bool,
}

impl Backend {
    pub(crate) fn into_service(self) -> Boxed {
        let (id, backend, turn) =
            (self.world.new_id(), Arc::new(self), Arc::new(AtomicUsize::new(0)));
        Boxed::new(service_fn(move |request| {
            let (backend, turn) = (backend.clone(), turn.clone());
            async move { backend.serve(id, turn.fetch_add(1, Relaxed), &request).await }
        }))
    }

    async fn serve(&self, id: u64, turn: usize, request: &Request) -> Result<Response, BoxError> {
        let (world, Faults { latency, streams, script }) = (&self.world, &self.faults);
        let is_healed = world.state().is_healed;
        let (fault, latency) =
            if is_healed { (Fault::None, 0) } else { (script[turn % script.len()], *latency) };
        world.step();
        world.log(format_args!("backend {id} gets effect {}: {fault:?}", request.effect));

        // A handler's scripted fault comes after its effect, whichever fault it is.
        let acts = fault.acts() || !self.steps.is_empty();
        let tokens = if turn.is_multiple_of(2) { MOST_TOKENS } else { MOST_TOKENS / 3 };
        let output =
            request.max_output.map_or(0, |most| most.unwrap_or(u64::MAX).min(LONGEST_OUTPUT));
        if acts && self.class != Class::Repeatable {
            let key = Attempt::current().idempotency_key().map(str::to_owned);
            checks::effect_runs(world, request, self.class, &(id, key));
        }
        let is_billed = matches!(fault, Fault::None | Fault::Malformed | Fault::Hangs);
        if is_billed && request.is_metered && self.steps.is_empty() {
            checks::tokens_are_used(world, request, tokens + output);
        }

        let has_replied = std::sync::atomic::AtomicBool::new(false);
        let is_alone = world.state().awaiting_reply.insert(request.effect);
        world.state().all_is_certain &= is_alone;
        let _cut_off = OnDrop(|| {
            let state = &mut *world.state();
            state.awaiting_reply.remove(&request.effect);
            state.all_is_certain &= has_replied.load(Relaxed);
        });
        let result = async {
            self.take_steps(request).await?;
            if latency > 0 {
                sleep(millis(latency)).await;
            }
            end_with(fault).await
        };
        let result = result.await;
        has_replied.store(true, Relaxed);
        match result {
            Ok(()) => {
                let (stream, is_malformed) =
                    ((*streams && !is_healed).then(Settlement::defer), turn % 7 == 6);
                Ok(Response {
                    stream,
                    tokens,
                    output,
                    is_malformed: is_malformed && !is_healed,
                    is_default: false,
                })
            }
            // As the manual asks of a backend that does more after its effect.
            Err(error) if !self.steps.is_empty() && self.class != Class::Repeatable => {
                Err(Failure::from(error).with_delivery(Delivery::PossiblyExecuted).into())
            }
            Err(error) => Err(error),
        }
    }

    async fn take_steps(&self, request: &Request) -> Result<(), BoxError> {
        let steps = (1..).zip(&self.steps).map(|(number, it)| self.take_step(it, number, request));
        match self.pace {
            Pace::Together => try_join_all(steps).await.map(drop),
            Pace::InTurn => {
                for step in steps {
                    step.await?;
                }
                Ok(())
            }
        }
    }

    async fn take_step(&self, step: &Call, number: u64, outer: &Request) -> Result<(), BoxError> {
        let effect = outer.effect * 10 + number;
        let key =
            if step.class == Class::RandomlyKeyed { self.world.new_id() << 32 } else { effect };
        let mut request = Request { effect, key, is_metered: false, ..outer.clone() };
        let account = step
            .run
            .filter(|_| !self.world.state().is_healed)
            .map(|limits| self.world.open_account(limits, None));
        request.runs.extend(account.clone());
        let call = step.service.clone().oneshot(request);
        let result = match account {
            Some(account) => account.run.scope(call).await,
            None => call.await,
        };
        match result {
            Ok(response) => read_to_end(response).await,
            Err(_) if step.ignores_failure => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

async fn end_with(fault: Fault) -> Result<(), BoxError> {
    let failure = match fault {
        Fault::None => return Ok(()),
        Fault::Unreachable => Failure::new(Kind::Unreachable).with_delivery(Delivery::NotSent),
        Fault::Overloaded => Kind::Overloaded.into(),
        Fault::Throttled { hint } => Failure::new(Kind::RateLimited).with_retry_after(millis(hint)),
        Fault::BadKey => Kind::Auth.into(),
        Fault::BadRequest => Kind::InvalidRequest.into(),
        Fault::Crashes => Kind::ServerError.into(),
        Fault::Malformed => Kind::Malformed.into(),
        Fault::Hangs => {
            sleep(millis(300_000)).await;
            Kind::Unreachable.into()
        }
        Fault::RefusedAfterRedirect => {
            return Err(io::Error::from(io::ErrorKind::ConnectionRefused).into());
        }
    };
    Err(failure.into())
}

/// A stream takes a while, and may then be cut.
pub(crate) async fn read_to_end(response: Response) {
    let Some(stream) = response.stream else { return };
    stream.start_reading();
    sleep(millis(200)).await;
    match response.tokens {
        MOST_TOKENS => stream.fail(&Kind::Unreachable.into()),
        tokens => stream.succeed(Some(Usage::new(tokens, response.output))),
    }
}
