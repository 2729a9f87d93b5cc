use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use super::BreakerPolicy;
use super::attempt::Caller;
use super::circuit::Circuit;
use super::record::Record;
use crate::call::event::{Event, What};
use crate::call::{Events, Line, WarnOnce};
use crate::failure::Failure;
use crate::keyed::Keyed;

named_enum! {
    /// Whether a breaker lets calls through.
    State {
        /// It does.
        Closed = "closed",
        /// It lets one probe through at a time.
        HalfOpen = "half_open",
        /// It turns calls away until its cooldown is over. If an adaptive breaker's backend is only
        /// slow or unreliable, calls that have no backup still go through.
        Open = "open",
    }
}

/// Reads, forces and resets a breaker. Clones control the same breaker.
///
/// For a keyed breaker, [`key`](Self::key) and [`keys`](Self::keys) give each key's own handle.
#[derive(Clone)]
pub struct BreakerHandle {
    pub(super) shared: Arc<Shared>,
    keyed: Option<Arc<KeyedCircuit>>,
}

#[derive(Clone)]
pub(super) struct Shared {
    pub(super) name: Arc<str>,
    pub(super) policy: BreakerPolicy,
    pub(super) events: Events,
    /// The only circuit of a plain breaker. For a keyed one, the operator's master switch.
    pub(super) circuit: Arc<Circuit>,
    pub(super) keyed: Option<Arc<Keyed<KeyedCircuit>>>,
    pub(super) of_order: WarnOnce,
}

pub(super) struct KeyedCircuit {
    key: String,
    circuit: Circuit,
}

impl BreakerHandle {
    pub(crate) fn new(name: Arc<str>) -> Self {
        let events = Events::new().backend(name.clone());
        let policy = BreakerPolicy::default();
        let shared = Shared {
            name,
            policy,
            events,
            circuit: Arc::default(),
            keyed: None,
            of_order: WarnOnce::default(),
        };
        Self { shared: Arc::new(shared), keyed: None }
    }

    pub(crate) fn with_policy(self, policy: BreakerPolicy) -> Self {
        self.edit(|shared| shared.policy = policy)
    }

    pub(crate) fn with_events(self, events: Events) -> Self {
        self.edit(|shared| shared.events = events.backend(shared.name.clone()))
    }

    pub(crate) fn with_keys(self, capacity: usize) -> Self {
        self.edit(|shared| shared.keyed = Some(Arc::new(Keyed::new(capacity))))
    }

    pub(crate) fn continuing(self, earlier: &Self) -> Self {
        self.edit(|shared| {
            shared.circuit = earlier.shared.circuit.clone();
            shared.keyed =
                shared.keyed.take().map(|own| earlier.shared.keyed.clone().unwrap_or(own));
        })
    }

    fn edit(mut self, change: impl FnOnce(&mut Shared)) -> Self {
        change(Arc::make_mut(&mut self.shared));
        self
    }

    /// For a key's handle, that of the switch over all the keys.
    #[inline]
    pub(super) fn master(&self) -> Option<Self> {
        let is_guarded = self.keyed.is_some() && !self.shared.circuit.admits_freely();
        is_guarded.then(|| Self { shared: self.shared.clone(), keyed: None })
    }

    /// The backend's name.
    pub fn name(&self) -> &str {
        &self.shared.name
    }

    /// The state now. An open breaker turns half-open at the first call after its cooldown.
    pub fn state(&self) -> State {
        self.circuit().update(|record| record.state())
    }

    /// How long until a call is let through again, during a cooldown or a pause.
    pub fn retry_after(&self) -> Option<Duration> {
        self.circuit().update(|record| self.wait(record, Instant::now()))
    }

    fn wait(&self, record: &Record, now: Instant) -> Option<Duration> {
        Some(record.obstacle(Caller::ANYONE, None, now, &self.shared.policy)?.ends()? - now)
    }

    /// Says that these adaptive breakers guard equal backends, so that a member is slow if it is
    /// much slower than the fastest. [`Stack::pool`](crate::Stack::pool) does this.
    pub fn pool(members: &[Self]) {
        let pool = Arc::new(Mutex::new(vec![[None; 2]; members.len()]));
        for (position, member) in members.iter().enumerate() {
            member.circuit().update(|record| record.timing.pool = Some((position, pool.clone())));
        }
    }

    pub(crate) fn line(&self) -> &Line {
        &self.circuit().line
    }

    /// Turns every call away, and sends no probes, until [`reset`](Self::reset).
    pub fn force_open(&self) {
        self.change(None, |record, _| record.force_open());
    }

    /// Closes the breaker, ends any pause and forgets its history, and that of all its keys.
    pub fn reset(&self) {
        self.change(None, |record, _| record.reset());
        self.keys().iter().for_each(|(_, handle)| handle.reset());
    }

    /// The breaker that calls with this key go through.
    pub fn key(&self, key: &str) -> Self {
        let keyed = self.shared.keyed.as_ref().map(|circuits| {
            let create = || Arc::new(KeyedCircuit { key: key.into(), circuit: Circuit::default() });
            let worth = |it: &KeyedCircuit| {
                it.circuit.update(|record| record.worth(Instant::now(), &self.shared.policy))
            };
            // With every place held by an open breaker, a new key goes unguarded: it may be well.
            circuits.get(key, worth, create).unwrap_or_else(create)
        });
        Self { shared: self.shared.clone(), keyed }
    }

    /// Every key that the breaker remembers, in no order, with its handle.
    pub fn keys(&self) -> Vec<(String, Self)> {
        let circuits = self.shared.keyed.iter().filter(|_| self.keyed.is_none());
        circuits
            .flat_map(|circuits| circuits.values())
            .map(|it| (it.key.clone(), Self { shared: self.shared.clone(), keyed: Some(it) }))
            .collect()
    }

    #[inline]
    pub(super) fn circuit(&self) -> &Circuit {
        self.keyed.as_ref().map_or(&self.shared.circuit, |keyed| &keyed.circuit)
    }

    /// Changes the record, then reports any transition, outside the lock.
    pub(super) fn change<R>(
        &self,
        cause: Option<&Failure>,
        change: impl FnOnce(&mut Record, Instant) -> R,
    ) -> R {
        let now = Instant::now();
        let look = |it: &Record| (it.state(), it.is_paused(now));
        let (before, was_free, result, after, wait) = self.circuit().update(|record| {
            let (before, was_free) = (look(record), record.admits_freely());
            (before, was_free, change(record, now), look(record), self.wait(record, now))
        });
        if !was_free {
            self.line().nudge(now);
        }
        let (what, wait) = match (before, after) {
            ((State::Open, _), (State::Open, _)) => return result,
            ((State::HalfOpen, _), (State::Open, _)) => (What::Reopened, wait),
            (_, (State::Open, _)) => (What::Opened, wait),
            ((from, _), (State::HalfOpen, _)) if from != State::HalfOpen => {
                (What::HalfOpened, None)
            }
            ((from, _), (State::Closed, _)) if from != State::Closed => (What::Closed, None),
            ((_, false), (_, true)) => (What::Paused, wait),
            _ => return result,
        };
        self.emit(what, |event| (event.failure, event.wait) = (cause, wait));
        result
    }

    #[inline]
    pub(super) fn emit<'a>(&'a self, what: What, describe: impl FnOnce(&mut Event<'a>)) {
        self.shared.events.emit(what, |event| {
            event.key = self.keyed.as_ref().map(|keyed| &*keyed.key);
            describe(event);
        });
    }
}

impl fmt::Debug for BreakerHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BreakerHandle").field("name", &self.name()).finish_non_exhaustive()
    }
}
