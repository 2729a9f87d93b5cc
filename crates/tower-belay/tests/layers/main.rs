//! The layers through their public API, on tokio's paused clock.
#![allow(clippy::unwrap_used)]

mod breaker;
mod budget;
mod classify;
mod contract;
mod cost;
mod events;
mod fallback;
mod nesting;
mod pause;
mod repair;
mod retry;
mod streams;
mod timeout;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tower::{Service, ServiceExt};
use tower_belay::event::What;
use tower_belay::retry::{Backoff, Jitter, RetryPolicyBuilder};
use tower_belay::{Events, Failure, Kind, RetryPolicy};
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
