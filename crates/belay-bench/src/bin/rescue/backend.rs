//! A simulated model, whose faults depend on the time and on its load, and come in bursts.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep};
use tower::service_fn;
use tower::util::BoxCloneSyncService;
use tower_belay::admission::{Counted, RateLimit};

pub(crate) const TOKENS: u64 = 500;
const REFUSAL_TAKES: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Ask {
    pub(crate) id: u64,
    /// Every backend's content filter blocks it.
    pub(crate) filtered: bool,
    pub(crate) conversation: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Answer {
    /// The backend's position in the chain.
    pub(crate) by: usize,
    /// What its headers would say, if it is throttling.
    pub(crate) limit: Option<RateLimit>,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("{self:?}")]
pub(crate) enum Fault {
    /// With the wait that it asks for, in whole seconds.
    RateLimited(u64),
    BadJson,
    Filtered,
    ExpiredKey,
    Unavailable,
    /// It did the work, and the connection broke.
    ReplyLost,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Trouble {
    /// It takes only this many requests a second, with a second's worth in hand.
    Throttle(f64),
    /// This share of requests hangs.
    Hang(f64),
    Fail(f64, Fault),
}

pub(crate) type Service = BoxCloneSyncService<Ask, Answer, Fault>;

#[derive(Clone)]
pub(crate) struct Backend(Arc<Mutex<State>>);

pub(crate) struct State {
    episodes: Vec<(Range<f64>, Trouble)>,
    random: StdRng,
    started: Instant,
    allowance: f64,
    executed: HashSet<u64>,
    /// The time of each request, in seconds.
    pub(crate) requests: Vec<f64>,
    pub(crate) rejected: u64,
    pub(crate) lost: u64,
    pub(crate) tokens: u64,
    pub(crate) executed_again: u64,
}

impl Backend {
    pub(crate) fn new(seed: u64, episodes: Vec<(Range<f64>, Trouble)>) -> Self {
        let (executed, requests, rejected, lost, tokens, executed_again) = Default::default();
        let (random, started, allowance) = (StdRng::seed_from_u64(seed), Instant::now(), f64::MAX);
        let state = State {
            episodes,
            random,
            started,
            allowance,
            executed,
            requests,
            rejected,
            lost,
            tokens,
            executed_again,
        };
        Self(Arc::new(Mutex::new(state)))
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("nothing panics under this lock")
    }

    pub(crate) fn service(&self, position: usize) -> Service {
        let backend = self.clone();
        Service::new(service_fn(move |ask| {
            let (takes, result) = backend.state().handle(ask);
            async move {
                sleep(takes).await;
                result.map(|limit| Answer { by: position, limit })
            }
        }))
    }
}

impl State {
    fn handle(&mut self, ask: Ask) -> (Duration, Result<Option<RateLimit>, Fault>) {
        let now = self.started.elapsed().as_secs_f64();
        let idle = now - self.requests.last().copied().unwrap_or(0.0);
        self.requests.push(now);
        let (mut takes, mut result) =
            (Duration::from_secs_f64(self.random.random_range(0.5..1.5)), Ok(None));
        if ask.filtered {
            return (REFUSAL_TAKES, Err(Fault::Filtered));
        }
        for (_, trouble) in self.episodes.iter().filter(|(period, _)| period.contains(&now)) {
            match *trouble {
                Trouble::Throttle(rate) => {
                    self.allowance = (self.allowance + idle * rate).min(rate.max(1.0));
                    if self.allowance < 1.0 {
                        self.rejected += 1;
                        return (
                            REFUSAL_TAKES,
                            Err(Fault::RateLimited(((1.0 - self.allowance) / rate).ceil() as u64)),
                        );
                    }
                    self.allowance -= 1.0;
                    let full_in = Some(Duration::from_secs_f64(1.0 - self.allowance / rate));
                    let limit = RateLimit::new(
                        Counted::Requests,
                        rate as u64,
                        self.allowance as u64,
                        full_in,
                    );
                    result = result.and(Ok(limit));
                }
                Trouble::Hang(share) if self.random.random_bool(share) => {
                    (takes, result) = (Duration::from_secs(600), Err(Fault::ReplyLost));
                }
                Trouble::Fail(share, fault) if self.random.random_bool(share) => match fault {
                    Fault::BadJson | Fault::ReplyLost => result = Err(fault),
                    _ => return (REFUSAL_TAKES, Err(fault)),
                },
                Trouble::Hang(_) | Trouble::Fail(..) => {}
            }
        }
        self.tokens += TOKENS;
        self.lost += u64::from(result == Err(Fault::ReplyLost));
        self.executed_again += u64::from(!self.executed.insert(ask.id));
        (takes, result)
    }
}

/// Scatters bursts over `seconds`, until `share` of the time is expected to fail.
pub(crate) fn bursts(
    random: &mut StdRng,
    seconds: f64,
    share: f64,
    lasting: Range<f64>,
    failing: f64,
    trouble: Trouble,
) -> Vec<(Range<f64>, Trouble)> {
    let (mut left, mut episodes) = (seconds * share / failing, Vec::new());
    while left > 0.0 {
        let length = random.random_range(lasting.clone()).min(left);
        let start = random.random_range(0.0..seconds - length);
        episodes.push((start..start + length, trouble));
        left -= length;
    }
    episodes
}
