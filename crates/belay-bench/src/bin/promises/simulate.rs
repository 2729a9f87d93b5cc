//! Runs a program's callers, and then checks what is left.

use std::future::poll_fn;
use std::mem::take;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{sleep, timeout};
use tower::ServiceExt;

use crate::assemble::Assembler;
use crate::backend::LONGEST_OUTPUT;
use crate::backend::read_to_end;
use crate::checks;
use crate::program::{Caller, Limits, Program, Stay};
use crate::world::{Account, Boxed, Request, World, millis};

/// Longer than all that any program can wait for.
const AN_AGE: Duration = Duration::from_hours(24 * 30);

const ANSWERS_TO_LEARN_FROM: u32 = 20;

pub(crate) struct Broken {
    pub(crate) promise: String,
    pub(crate) trace: Vec<String>,
}

/// Gives what happened, line by line.
pub(crate) fn check(program: &Program) -> Result<Vec<String>, Broken> {
    let (trace, by_hand) = (run(program, false)?, run(program, true)?);
    let Some(at) = (0..=trace.len()).find(|at| trace.get(*at) != by_hand.get(*at)) else {
        return Ok(trace);
    };
    let (expected, got) = (trace.get(at), by_hand.get(at));
    Err(Broken {
        promise: format!("a stack built by hand gave {got:?}, and `Stack` gave {expected:?}"),
        trace,
    })
}

fn run(program: &Program, by_hand: bool) -> Result<Vec<String>, Broken> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().expect("a runtime");
    let world = runtime.block_on(async { World::new() });
    let ran = catch_unwind(AssertUnwindSafe(|| runtime.block_on(play(program, by_hand, &world))));
    let mut state = world.state();
    let trace = take(&mut state.trace);
    // These hold the world, through their listeners.
    let held = (take(&mut state.gates), take(&mut state.accounts), take(&mut state.second_chances));
    let broken = state.broken.take().or(ran.is_err().then(|| "something panicked".to_owned()));
    drop((state, held));
    match broken {
        Some(promise) => Err(Broken { promise, trace }),
        None => Ok(trace),
    }
}

async fn play(program: &Program, by_hand: bool, world: &World) {
    let assembler = Assembler { world, seed: program.seed, class: program.service.class, by_hand };
    let service = assembler.node(&program.service.root);
    if program.is_warm {
        warm_up(&service, world).await;
    }
    let tenant = world.open_account(program.tenant, None);
    let callers = program.callers.iter().map(|it| call_as(it, &tenant, &service, world));
    let callers = timeout(AN_AGE, futures_util::future::join_all(callers)).await;
    world.require(callers.is_ok(), "a call never ended");

    sleep(AN_AGE).await;
    checks::at_rest(world);

    // A probe's slot, or a place in a line, that was never given back would show here.
    world.state().is_healed = true;
    world.require(
        is_answered(&service, world).await,
        "a call failed long after every backend had recovered",
    );
}

async fn warm_up(service: &Boxed, world: &World) {
    world.state().is_healed = true;
    for _ in 0..ANSWERS_TO_LEARN_FROM {
        world.require(is_answered(service, world).await, "a call failed on healthy backends");
        sleep(Duration::from_mins(1)).await;
    }
    let mut state = world.state();
    (state.is_healed, state.all_is_certain) = (false, true);
}

async fn is_answered(service: &Boxed, world: &World) -> bool {
    let account = world.open_account(Limits::default(), None);
    let call = account.run.scope(service.clone().oneshot(request(world, vec![account.clone()])));
    timeout(AN_AGE, call).await.is_ok_and(|result| result.is_ok())
}

async fn call_as(caller: &Caller, tenant: &Arc<Account>, service: &Boxed, world: &World) {
    sleep(millis(caller.starts)).await;
    let account = world.open_account(caller.limits, (!caller.is_scoped).then_some(&tenant.run));
    let calls = async {
        for stay in &caller.calls {
            let call =
                service.clone().oneshot(request(world, vec![tenant.clone(), account.clone()]));
            let call = async {
                match call.await {
                    Ok(response) => read_to_end(response).await,
                    Err(error) => world.log(format_args!("the caller gets: {error}")),
                }
            };
            wait_for(call, *stay, world).await;
        }
    };
    let calls = async { account.run.scope(calls).await };
    if caller.is_scoped { tenant.run.scope(calls).await } else { calls.await }
}

fn request(world: &World, runs: Vec<Arc<Account>>) -> Request {
    // Each step appends a digit that is not 0.
    let effect = world.new_id() * 10;
    let limits =
        [None, Some(None), None, Some(Some(128_000)), None, Some(Some(LONGEST_OUTPUT)), None];
    let max_output = limits[effect as usize % limits.len()];
    Request { effect, key: effect, runs, witnesses: Vec::new(), is_metered: false, max_output }
}

async fn wait_for(call: impl Future<Output = ()>, stay: Stay, world: &World) {
    let (mut call, mut polls) = (pin!(call), 0);
    let call = poll_fn(|cx| {
        world.step();
        polls += 1;
        match call.as_mut().poll(cx) {
            Poll::Pending if matches!(stay, Stay::Polls(most) if polls >= most) => Poll::Ready(()),
            poll => poll,
        }
    });
    match stay {
        Stay::For(patience) => timeout(millis(patience), call).map(drop).await,
        Stay::ToTheEnd | Stay::Polls(_) => call.await,
    }
}
