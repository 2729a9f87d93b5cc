//! A simulated backend with one kind of fault.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep};
use tower::service_fn;
use tower::util::BoxCloneSyncService;
use tower_belay::{Failure, Kind};

const REFUSAL_TAKES: Duration = Duration::from_millis(50);
const HANG_TAKES: Duration = Duration::from_secs(600);

/// A rate limit, as a share of the demand.
pub(crate) const LIMIT_SHARE: f64 = 0.8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    None,
    /// This share of attempts fails at once.
    Errors(f64),
    Hangs(f64),
    /// This share of attempts gets a 429 with a hint, however few are sent.
    StrayThrottles(f64),
    /// Down for the first number of seconds in each second number of them.
    Down(f64, f64),
    /// The same, but it hangs.
    Hung(f64, f64),
    /// Down half of the time, in stretches of 5 to 90 s.
    Flapping,
    /// A tenth of the traffic always draws this.
    Poisoned(Kind),
    /// It takes 80% of the demand.
    Limit(Hint),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Hint {
    /// The allowance refills steadily, and holds a second's worth.
    Absent,
    Exact,
    WholeSeconds,
    /// The allowance is for each minute, and the hint is the time to the next.
    Window,
}

#[derive(Clone, Copy)]
pub(crate) struct Ask {
    pub(crate) id: u64,
    pub(crate) poisoned: bool,
}

pub(crate) type Service = BoxCloneSyncService<Ask, (), Failure>;

#[derive(Clone)]
pub(crate) struct Backend(Arc<Mutex<State>>);

struct State {
    fault: Fault,
    seed: u64,
    answer_seconds: f64,
    capacity: f64,
    started: Instant,
    /// What is left of the allowance, and when that was.
    allowance: (f64, f64),
    /// The end of the current stretch, and whether it is down in it.
    stretch: (f64, bool, SmallRng),
    attempts: Vec<u8>,
    requests: u64,
    requests_while_down: u64,
}

impl Backend {
    pub(crate) fn new(fault: Fault, answer_seconds: f64, demand: f64, seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State {
            fault,
            seed,
            answer_seconds,
            capacity: demand * LIMIT_SHARE,
            started: Instant::now(),
            allowance: (0.0, -60.0),
            stretch: (0.0, true, SmallRng::seed_from_u64(seed)),
            attempts: Vec::new(),
            requests: 0,
            requests_while_down: 0,
        })))
    }

    /// All its requests, and those that came during an outage.
    pub(crate) fn requests(&self) -> (u64, u64) {
        let state = self.0.lock().expect("nothing panics under this lock");
        (state.requests, state.requests_while_down)
    }

    pub(crate) fn is_down(&self) -> bool {
        self.0.lock().expect("nothing panics under this lock").is_down()
    }

    pub(crate) fn service(&self) -> Service {
        let state = self.0.clone();
        Service::new(service_fn(move |ask| {
            let (takes, result) = state.lock().expect("nothing panics under this lock").handle(ask);
            async move {
                sleep(takes).await;
                result
            }
        }))
    }
}

impl State {
    fn handle(&mut self, ask: Ask) -> (Duration, Result<(), Failure>) {
        let is_down = self.is_down();
        self.requests += 1;
        self.requests_while_down += u64::from(is_down);
        let mut random = self.luck_of(ask);
        let failure = match self.fault {
            Fault::Hung(..) if is_down => return (HANG_TAKES, Err(Kind::Unreachable.into())),
            Fault::Hangs(share) if random.random_bool(share) => {
                return (HANG_TAKES, Err(Kind::Unreachable.into()));
            }
            Fault::Errors(share) if random.random_bool(share) => Some(Kind::ServerError.into()),
            Fault::StrayThrottles(share) if random.random_bool(share) => Some(throttle(Some(2.0))),
            Fault::Poisoned(kind) if ask.poisoned => Some(kind.into()),
            Fault::Limit(hint) => self.spend_allowance(hint),
            _ => is_down.then(|| Kind::Overloaded.into()),
        };
        let answer_takes = self.answer_seconds * random.random_range(0.75..1.25);
        failure
            .map_or((Duration::from_secs_f64(answer_takes), Ok(())), |it| (REFUSAL_TAKES, Err(it)))
    }

    /// A call's first attempt has the same luck with and without protection.
    fn luck_of(&mut self, ask: Ask) -> SmallRng {
        let index = ask.id as usize;
        self.attempts.resize(self.attempts.len().max(index + 1), 0);
        self.attempts[index] += 1;
        SmallRng::seed_from_u64(self.seed << 40 ^ ask.id << 8 ^ u64::from(self.attempts[index]))
    }

    fn is_down(&mut self) -> bool {
        let now = self.started.elapsed().as_secs_f64();
        match self.fault {
            // Each outage is in the middle of its period.
            Fault::Down(lasts, period) | Fault::Hung(lasts, period) => {
                (now % period - period / 2.0).abs() < lasts / 2.0
            }
            Fault::Flapping => {
                let (ends, is_down, random) = &mut self.stretch;
                while *ends <= now {
                    (*ends, *is_down) = (*ends + random.random_range(5.0..90.0), !*is_down);
                }
                *is_down
            }
            _ => false,
        }
    }

    fn spend_allowance(&mut self, hint: Hint) -> Option<Failure> {
        let (now, (left, then)) = (self.started.elapsed().as_secs_f64(), self.allowance);
        let left = match hint {
            Hint::Window if (now / 60.0).floor() > (then / 60.0).floor() => self.capacity * 60.0,
            Hint::Window => left,
            _ => (left + (now - then) * self.capacity).min(self.capacity.max(1.0)),
        };
        self.allowance = (if left >= 1.0 { left - 1.0 } else { left }, now);
        let refill = (1.0 - left) / self.capacity;
        (left < 1.0).then(|| {
            throttle(match hint {
                Hint::Absent => None,
                Hint::Exact => Some(refill),
                Hint::WholeSeconds => Some(refill.ceil()),
                Hint::Window => Some(60.0 - now % 60.0),
            })
        })
    }
}

fn throttle(hint: Option<f64>) -> Failure {
    hint.map(Duration::from_secs_f64)
        .into_iter()
        .fold(Kind::RateLimited.into(), Failure::with_retry_after)
}
