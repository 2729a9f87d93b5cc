//! The layers through their public API, on tokio's paused clock.
#![allow(clippy::unwrap_used)]

mod adaptive;
mod admission;
mod backups;
mod breaker;
mod budget;
mod classify;
mod contract;
mod cost;
mod effects;
mod events;
mod fallback;
mod gaps;
mod hedging;
mod layout;
mod nesting;
mod order;
mod outages;
mod overload;
mod pause;
mod pools;
mod repair;
mod repeats;
mod retry;
mod rivals;
mod runs;
mod spend;
mod streams;
mod timeout;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tower::{Service, ServiceExt};
use tower_belay::event::What;
use tower_belay::retry::{Backoff, Jitter, RetryPolicyBuilder};
use tower_belay::{BreakerPolicy, Effect, Events, Failure, Kind, RetryPolicy, Stack};
use tower_belay_test::{Script, Step};

/// Most tests call with a number and get one back.
type Numbers = Script<u32, u32>;

const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn healthy() -> Numbers {
    Script::new([Step::ok(1)])
}

fn failing(failure: impl Into<Failure>) -> Numbers {
    Script::new([Step::fail(failure)])
}

fn throttle(wait: Duration) -> Failure {
    Failure::new(Kind::RateLimited).with_retry_after(wait)
}

/// Waits of exactly 1, 2, 4 ... seconds.
fn steady() -> RetryPolicyBuilder {
    RetryPolicy::builder().backoff(Backoff::default().jitter(Jitter::None))
}

/// The classic breaker, which counts every attempt.
fn opens_after(failures: u32) -> BreakerPolicy {
    BreakerPolicy::builder().failures_in_a_row(failures).build().unwrap()
}

/// Makes calls at a steady rate, each with its own number. Gives each one's result and duration.
async fn arriving<S>(
    service: &S,
    a_second: u32,
    lasting: Duration,
) -> Vec<(Result<S::Response, Failure>, Duration)>
where
    S: Service<u32, Error = Failure, Response: Send, Future: Send> + Clone + Send + 'static,
{
    let (mut calls, mut ticks) = (Vec::new(), tokio::time::interval(secs(1) / a_second));
    for number in 0..a_second * lasting.as_secs() as u32 {
        let (began, call) = (ticks.tick().await, service.clone().oneshot(number));
        calls.push(tokio::spawn(async move { (call.await, began.elapsed()) }));
    }
    futures_util::future::try_join_all(calls).await.unwrap()
}

/// The calls that failed, from the one numbered `first` on.
fn lost_from<T>(first: usize, results: &[(Result<T, Failure>, Duration)]) -> Vec<String> {
    let failures = results.iter().enumerate().skip(first);
    failures
        .filter_map(|(number, (it, took))| {
            Some(format!("{number}, {took:?}: {}", it.as_ref().err()?))
        })
        .collect()
}

fn answered<T>(results: &[(Result<T, Failure>, Duration)]) -> usize {
    results.iter().filter(|(result, _)| result.is_ok()).count()
}

/// Takes `answer` at any time outside `outage`, which is in seconds, and `fault` within it.
fn down_during(outage: std::ops::Range<u64>, fault: Step<u32>, answer: Step<u32>) -> Numbers {
    let start = tokio::time::Instant::now();
    Script::from_fn(move |_| {
        if outage.contains(&start.elapsed().as_secs()) { fault.clone() } else { answer.clone() }
    })
}

type Model = tower_belay::stack::Protected<Numbers, u32, u32>;

/// Answers in 4 s.
fn usual() -> Step<u32> {
    Step::ok(1).after(secs(4))
}

/// A backend in `stack`, which has seen it give `answers` usual ones, one after another.
async fn taught(stack: &Stack<u32, u32>, answers: usize) -> (Model, Numbers) {
    let backend = Script::new([usual()]);
    let model = tower::Layer::layer(&stack.named("model"), backend.clone());
    for _ in 0..answers {
        call(&model).await.unwrap();
    }
    (model, backend)
}

fn llm() -> Stack<u32, u32> {
    Stack::llm(Effect::Repeatable).retry(RetryPolicy::builder().seed(1).build().unwrap())
}

/// The seconds that `work` takes, to a tenth, and its result.
async fn timed<T>(work: impl Future<Output = T>) -> (f32, T) {
    let (start, result) = (tokio::time::Instant::now(), work.await);
    ((start.elapsed().as_secs_f32() * 10.0).round() / 10.0, result)
}

fn call<S: Service<u32> + Clone>(service: &S) -> tower::util::Oneshot<S, u32> {
    service.clone().oneshot(0)
}

async fn failure_of<S: Service<u32, Error = Failure> + Clone>(service: &S) -> Failure {
    call(service).await.err().expect("the call should fail")
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<What>>>);

impl Log {
    fn events(&self) -> Events {
        let log = self.clone();
        Events::new().listen(move |event| log.0.lock().unwrap().push(event.what()))
    }

    fn count(&self, what: What) -> usize {
        self.0.lock().unwrap().iter().filter(|seen| **seen == what).count()
    }
}
