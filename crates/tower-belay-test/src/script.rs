use std::fmt;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep};
use tower::Service;
use tower_belay::Failure;

use crate::{in_turn, lock};

/// What a [`Script`] does with one call.
#[derive(Clone, Debug)]
pub struct Step<Res> {
    delay: Duration,
    end: End<Res>,
}

#[derive(Clone, Debug)]
enum End<Res> {
    Return(Result<Res, Failure>),
    Hang,
    Panic,
}

impl<Res> Step<Res> {
    /// Succeeds.
    pub fn ok(response: Res) -> Self {
        Self { delay: Duration::ZERO, end: End::Return(Ok(response)) }
    }

    /// Fails with a [`Kind`](tower_belay::Kind) or a whole [`Failure`].
    pub fn fail(failure: impl Into<Failure>) -> Self {
        Self { delay: Duration::ZERO, end: End::Return(Err(failure.into())) }
    }

    /// Never finishes.
    pub fn hang() -> Self {
        Self { delay: Duration::ZERO, end: End::Hang }
    }

    /// Panics when polled.
    pub fn panic() -> Self {
        Self { delay: Duration::ZERO, end: End::Panic }
    }

    /// Takes this long first.
    #[must_use]
    pub fn after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }
}

/// A service that follows a script and records its calls. Clones share both.
///
/// It panics if it is called without having been polled ready, as a real service may.
pub struct Script<Req, Res> {
    state: Arc<Mutex<State<Req, Res>>>,
    ready: bool,
}

struct State<Req, Res> {
    next: Box<dyn FnMut(&Req) -> Step<Res> + Send>,
    started: Instant,
    calls: Vec<(Duration, Req)>,
    /// Each unfinished call holds a clone.
    in_flight: Arc<()>,
}

impl<Req, Res> Script<Req, Res> {
    /// Takes `steps` in turn, and repeats the last for ever.
    ///
    /// # Panics
    ///
    /// If there are no steps.
    pub fn new(steps: impl IntoIterator<Item = Step<Res>>) -> Self
    where
        Res: Clone + Send + 'static,
    {
        let mut next = in_turn(steps.into_iter().collect());
        Self::from_fn(move |_| next())
    }

    /// Chooses each step from the request.
    pub fn from_fn(next: impl FnMut(&Req) -> Step<Res> + Send + 'static) -> Self {
        let state = State {
            next: Box::new(next),
            started: Instant::now(),
            calls: Vec::new(),
            in_flight: Arc::default(),
        };
        Self { state: Arc::new(Mutex::new(state)), ready: false }
    }

    /// Replaces the rest of the script, to start or end an outage.
    pub fn switch_to(&self, steps: impl IntoIterator<Item = Step<Res>>)
    where
        Res: Clone + Send + 'static,
    {
        let mut next = in_turn(steps.into_iter().collect());
        lock(&self.state).next = Box::new(move |_| next());
    }

    /// How many calls it has had.
    pub fn calls(&self) -> usize {
        lock(&self.state).calls.len()
    }

    /// How many calls have neither finished nor been dropped.
    pub fn in_flight(&self) -> usize {
        Arc::strong_count(&lock(&self.state).in_flight) - 1
    }

    /// When each call came, counted from the script's creation.
    pub fn times(&self) -> Vec<Duration> {
        lock(&self.state).calls.iter().map(|(time, _)| *time).collect()
    }

    /// The request of each call.
    pub fn requests(&self) -> Vec<Req>
    where
        Req: Clone,
    {
        lock(&self.state).calls.iter().map(|(_, request)| request.clone()).collect()
    }
}

impl<Req, Res: Send + 'static> Service<Req> for Script<Req, Res> {
    type Response = Res;
    type Error = Failure;
    type Future = BoxFuture<'static, Result<Res, Failure>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        self.ready = true;
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Req) -> Self::Future {
        assert!(std::mem::take(&mut self.ready), "called an instance that was not polled ready");
        let mut state = lock(&self.state);
        let (step, time) = ((state.next)(&request), state.started.elapsed());
        state.calls.push((time, request));

        let in_flight = state.in_flight.clone();
        Box::pin(async move {
            let _in_flight = in_flight;
            if !step.delay.is_zero() {
                sleep(step.delay).await;
            }
            match step.end {
                End::Return(result) => result,
                End::Hang => std::future::pending().await,
                End::Panic => panic!("the script said to panic"),
            }
        })
    }
}

impl<Req, Res> Clone for Script<Req, Res> {
    fn clone(&self) -> Self {
        Self { state: self.state.clone(), ready: false }
    }
}

impl<Req, Res> fmt::Debug for Script<Req, Res> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Script").field("calls", &self.calls()).finish_non_exhaustive()
    }
}
