//! What really happens in a program, kept apart from what the library believes.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::Instant;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Service};
use tower_belay::admission::AdmissionHandle;
use tower_belay::event::What;
use tower_belay::{Events, Run, Settlement};

use crate::checks::Witness;
use crate::own_layer::SecondChanceLayer;
use crate::program::Limits;

/// More than any program needs, at one instant of the paused clock.
const MOST_STEPS_AT_ONCE: u32 = 20_000;

pub(crate) type Boxed = BoxCloneSyncService<Request, Response, BoxError>;
pub(crate) type Reply = BoxFuture<'static, Result<Response, BoxError>>;

#[derive(Clone)]
pub(crate) struct Request {
    /// Names what the request is for, however often and wherever it is sent.
    pub(crate) effect: u64,
    pub(crate) key: u64,
    /// Every run that the request is made in.
    pub(crate) runs: Vec<Arc<Account>>,
    /// The calls that it is a part of, outermost first.
    pub(crate) witnesses: Vec<Arc<Witness>>,
    /// A meter has reserved for this very attempt.
    pub(crate) is_metered: bool,
    /// For a request that has output, its limit on that, if any. A budget may lower it.
    pub(crate) max_output: Option<Option<u64>>,
}

#[derive(Default)]
pub(crate) struct Response {
    pub(crate) stream: Option<Settlement>,
    pub(crate) tokens: u64,
    pub(crate) output: u64,
    pub(crate) is_malformed: bool,
    pub(crate) is_default: bool,
}

/// A run, and what has truly been used in it.
pub(crate) struct Account {
    pub(crate) run: Run,
    pub(crate) limits: Limits,
    pub(crate) tokens: AtomicU64,
    pub(crate) calls: AtomicU64,
}

#[derive(Clone)]
pub(crate) struct World(Arc<Mutex<State>>);

pub(crate) struct State {
    started: Instant,
    /// The latest instant at which anything moved, and how much has moved at it.
    busy: (Instant, u32),
    ids: u64,
    pub(crate) broken: Option<String>,
    pub(crate) trace: Vec<String>,
    /// The backend and the key with which each effect first ran.
    pub(crate) effects: HashMap<u64, (u64, Option<String>)>,
    pub(crate) doubts: u32,
    /// No request with an effect has yet been left without a clear refusal.
    pub(crate) all_is_certain: bool,
    /// The effects whose request a backend has not replied to yet.
    pub(crate) awaiting_reply: std::collections::HashSet<u64>,
    pub(crate) is_healed: bool,
    pub(crate) accounts: Vec<Arc<Account>>,
    pub(crate) gates: Vec<AdmissionHandle>,
    pub(crate) witnesses: Vec<Arc<Witness>>,
    pub(crate) second_chances: Vec<SecondChanceLayer<Request>>,
}

impl World {
    pub(crate) fn new() -> Self {
        Self(Arc::new(Mutex::new(State {
            started: Instant::now(),
            busy: (Instant::now(), 0),
            ids: 0,
            broken: None,
            trace: Vec::new(),
            effects: HashMap::new(),
            doubts: 0,
            all_is_certain: true,
            awaiting_reply: Default::default(),
            is_healed: false,
            accounts: Vec::new(),
            gates: Vec::new(),
            witnesses: Vec::new(),
            second_chances: Vec::new(),
        })))
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn new_id(&self) -> u64 {
        let mut state = self.state();
        state.ids += 1;
        state.ids
    }

    pub(crate) fn require(&self, holds: bool, promise: &str) {
        if !holds {
            self.log(format_args!("BROKEN: {promise}"));
            self.state().broken.get_or_insert_with(|| promise.to_owned());
        }
    }

    pub(crate) fn log(&self, line: std::fmt::Arguments<'_>) {
        let mut state = self.state();
        let line = format!("{:>8} {line}", state.started.elapsed().as_millis());
        state.trace.push(line);
    }

    /// Counts a poll or a call. Only a panic can get out of a loop that never yields.
    pub(crate) fn step(&self) {
        let (now, mut state) = (Instant::now(), self.state());
        state.busy = (now, if state.busy.0 == now { state.busy.1 + 1 } else { 0 });
        if state.busy.1 > MOST_STEPS_AT_ONCE {
            state.broken.get_or_insert_with(|| "a call spins without time passing".to_owned());
            drop(state);
            std::panic::resume_unwind(Box::new(()));
        }
    }

    pub(crate) fn events(&self) -> Events {
        let world = self.clone();
        Events::new().listen(move |event| {
            if event.what() == What::Warning {
                return;
            }
            world.state().doubts += u32::from(event.what() == What::InDoubt);
            let (backend, kind) = (event.backend().unwrap_or("-"), event.kind());
            world.log(format_args!("{} {backend} {kind:?} {:?}", event.what(), event.attempt()));
        })
    }

    pub(crate) fn open_account(&self, limits: Limits, within: Option<&Run>) -> Arc<Account> {
        let mut run = Run::builder();
        run = limits.tokens.into_iter().fold(run, |run, most| run.max_tokens(most));
        run = limits.calls.into_iter().fold(run, |run, most| run.max_calls(most));
        run = limits.time.into_iter().fold(run, |run, most| run.max_time(millis(most)));
        run = within.into_iter().fold(run, |run, outer| run.within(outer.budget()));
        if limits.is_periodic {
            run = run.every(Duration::from_hours(100_000));
        }
        let run = run.build().expect("the limits are valid");
        let account = Arc::new(Account { run, limits, tokens: 0.into(), calls: 0.into() });
        self.state().accounts.push(account.clone());
        account
    }
}

pub(crate) fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// A layer that leaves readiness alone, and makes each call as `call` says.
pub(crate) fn around(
    inner: Boxed,
    call: impl Fn(&mut Boxed, Request) -> Reply + Send + Sync + 'static,
) -> Boxed {
    #[derive(Clone)]
    struct Around(Boxed, Arc<dyn Fn(&mut Boxed, Request) -> Reply + Send + Sync>);

    impl Service<Request> for Around {
        type Response = Response;
        type Error = BoxError;
        type Future = Reply;

        fn poll_ready(
            &mut self,
            cx: &mut std::task::Context<'_>,
        ) -> std::task::Poll<Result<(), BoxError>> {
            self.0.poll_ready(cx)
        }

        fn call(&mut self, request: Request) -> Reply {
            (self.1)(&mut self.0, request)
        }
    }

    Boxed::new(Around(inner, Arc::new(call)))
}

/// Calls a function when it is dropped.
pub(crate) struct OnDrop<F: FnMut()>(pub(crate) F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}
