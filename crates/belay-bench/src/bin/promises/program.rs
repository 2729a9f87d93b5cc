//! A program, as plain data. All times are in milliseconds.

use std::fmt;

pub(crate) struct Program {
    pub(crate) seed: u64,
    pub(crate) service: Service,
    /// Every caller's run is within this one.
    pub(crate) tenant: Limits,
    pub(crate) callers: Vec<Caller>,
    /// Its backends have answered before, so they are waited for, and their usual times are known.
    pub(crate) is_warm: bool,
}

#[derive(Debug)]
pub(crate) struct Caller {
    pub(crate) starts: u64,
    pub(crate) limits: Limits,
    /// It enters the tenant's run by `scope`, and not by `within`.
    pub(crate) is_scoped: bool,
    pub(crate) calls: Vec<Stay>,
}

/// How long a caller waits for one call.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Stay {
    ToTheEnd,
    Polls(u32),
    For(u64),
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Limits {
    pub(crate) tokens: Option<u64>,
    pub(crate) calls: Option<u64>,
    pub(crate) time: Option<u64>,
    pub(crate) is_periodic: bool,
}

/// What repeating a service's request means. Every layer in the service declares the same.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Class {
    Repeatable,
    Once,
    Keyed,
    /// Its caller makes up a new key each time that it asks.
    RandomlyKeyed,
}

pub(crate) struct Service {
    pub(crate) class: Class,
    pub(crate) root: Node,
}

pub(crate) enum Node {
    Backend(Faults),
    /// A backend that always answers at once.
    Healthy,
    /// Has its service's own effect, takes its steps, and then ends as `Faults` says.
    Handler(Faults, Pace, Vec<Step>),
    Layer(Layer, Box<Node>),
    Fallback(Chain, Vec<Node>),
    Balance {
        affinity: bool,
        members: Vec<Node>,
    },
    Pool(StackSettings, Vec<Node>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Pace {
    InTurn,
    Together,
}

/// A handler's call to another service.
pub(crate) struct Step {
    pub(crate) service: Service,
    pub(crate) run: Option<Limits>,
    pub(crate) ignores_failure: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Layer {
    Classify,
    Timeout(u64),
    Spend,
    Breaker(BreakerSettings),
    Admission(AdmissionSettings),
    Retry {
        attempts: u32,
    },
    Repair,
    Budget,
    Stack(StackSettings),
    /// The example of another author's layer.
    SecondChance,
    Foreign(Foreign),
}

/// Other people's layers.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Foreign {
    Awaits,
    Buffer,
    CarriedSpawn,
    CachesFailures,
    ThroughAnyhow,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct BreakerSettings {
    pub(crate) adaptive: bool,
    /// It starts rivals, and holds calls for longer.
    pub(crate) is_model: bool,
    pub(crate) failures_in_a_row: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct AdmissionSettings {
    pub(crate) max_concurrent: u32,
    pub(crate) requests_per_minute: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct StackSettings {
    pub(crate) timeout: Option<u64>,
    pub(crate) breaker: Option<BreakerSettings>,
    pub(crate) admission: Option<AdmissionSettings>,
    /// If not, failures in an outage use no attempt.
    pub(crate) sets_attempts: bool,
    pub(crate) metered: bool,
    pub(crate) repairs: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Chain {
    pub(crate) hedge_after: Option<u64>,
    pub(crate) time_limit: Option<u64>,
    pub(crate) has_default: bool,
}

/// A backend meets these in turn, and then starts again.
#[derive(Clone, Debug)]
pub(crate) struct Faults {
    pub(crate) latency: u64,
    pub(crate) streams: bool,
    pub(crate) script: Vec<Fault>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    None,
    Unreachable,
    Overloaded,
    Throttled {
        hint: u64,
    },
    BadKey,
    BadRequest,
    /// This one and those below come after the backend has acted.
    Crashes,
    Malformed,
    Hangs,
    /// Somebody else's client follows a redirect, and reports only that it could not connect.
    RefusedAfterRedirect,
}

impl Fault {
    pub(crate) fn acts(self) -> bool {
        use Fault::*;
        matches!(self, None | Crashes | Malformed | Hangs | RefusedAfterRedirect)
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "tenant: {:?}, warm: {}", self.tenant, self.is_warm)?;
        self.callers.iter().try_for_each(|caller| writeln!(f, "{caller:?}"))?;
        writeln!(f, "{:?} service", self.service.class)?;
        self.service.root.print(f, 2)
    }
}

impl Node {
    fn print(&self, f: &mut fmt::Formatter<'_>, indent: usize) -> fmt::Result {
        write!(f, "{:indent$}", "")?;
        let branches = match self {
            Self::Backend(faults) => return writeln!(f, "Backend {faults:?}"),
            Self::Healthy => return writeln!(f, "Healthy"),
            Self::Handler(faults, pace, steps) => {
                writeln!(f, "Handler {pace:?} {faults:?}")?;
                return steps.iter().try_for_each(|Step { service, run, ignores_failure }| {
                    let (class, ignored) = (service.class, ignores_failure);
                    writeln!(f, "{:indent$}- {class:?}, run: {run:?}, ignored: {ignored}", "")?;
                    service.root.print(f, indent + 4)
                });
            }
            Self::Layer(layer, inner) => {
                return writeln!(f, "{layer:?}").and_then(|()| inner.print(f, indent));
            }
            Self::Fallback(chain, backends) => writeln!(f, "Fallback {chain:?}").map(|()| backends),
            Self::Balance { affinity, members } => {
                writeln!(f, "Balance, affinity: {affinity}").map(|()| members)
            }
            Self::Pool(stack, members) => writeln!(f, "Pool {stack:?}").map(|()| members),
        };
        branches?.iter().try_for_each(|branch| {
            writeln!(f, "{:indent$}-", "")?;
            branch.print(f, indent + 4)
        })
    }
}
