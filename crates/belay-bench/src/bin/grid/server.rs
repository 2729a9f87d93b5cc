//! A simulated server. A call's nth attempt has the same luck whichever contender sends it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};
use tower_belay::{Failure, Kind};

use crate::workload::{Answers, Fault, Hint, Workload};

const REFUSAL_TAKES: f64 = 0.05;
const HANG_TAKES: f64 = 3_600.0;
/// A request is billed for its prompt once it is accepted, and for its output as time goes by.
const PROMPT_TOKENS: f64 = 2_000.0;
const TOKENS_A_SECOND: f64 = 50.0;

pub(crate) struct Server {
    faults: Vec<Fault>,
    answers: Answers,
    /// The workload's, and the server's own.
    seeds: [u64; 2],
    started: Instant,
    slots: Arc<Semaphore>,
    books: Mutex<Books>,
    /// Each call's attempts, on any server.
    attempts: Arc<Mutex<HashMap<u64, u64>>>,
}

#[derive(Default)]
pub(crate) struct Books {
    pub(crate) requests: u64,
    pub(crate) answers: u64,
    pub(crate) tokens: f64,
    busy: usize,
    /// What has been used of a rate limit, and when.
    used: (f64, f64),
}

/// An accepted request. The server works on it until this is dropped.
pub(crate) struct Reply {
    server: Arc<Server>,
    accepted: Instant,
    /// What is left of a stream.
    rest: Duration,
}

pub(crate) fn seconds(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

impl Server {
    pub(crate) fn all_of(workload: &Workload) -> Vec<Arc<Self>> {
        let slots = |faults: &[Fault]| {
            let limit =
                |it: &Fault| if let Fault::Queues(most, ..) = it { Some(*most) } else { None };
            faults.iter().find_map(limit).unwrap_or(Semaphore::MAX_PERMITS)
        };
        let attempts = Arc::default();
        let server = |(number, faults): (u64, &Vec<Fault>)| Self {
            faults: faults.clone(),
            answers: workload.answers,
            seeds: [workload.seed << 3, workload.seed << 3 | number],
            started: Instant::now(),
            slots: Arc::new(Semaphore::new(slots(faults))),
            books: Mutex::default(),
            attempts: Arc::clone(&attempts),
        };
        (1..).zip(&workload.servers).map(server).map(Arc::new).collect()
    }

    pub(crate) fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock().expect("nothing panics under this lock")
    }

    /// Ends with the answer, or with the first content of a stream.
    pub(crate) async fn send(self: Arc<Self>, call: u64) -> Result<Reply, Failure> {
        let mut luck = self.luck_of(call);
        let takes = self.time_of(call, &mut luck);
        if let Some(failure) = self.refusal(call, &mut luck) {
            sleep(seconds(REFUSAL_TAKES)).await;
            return Err(failure);
        }
        let hangs = self.faults.iter().any(|fault| match *fault {
            Fault::Hangs(share) => luck.random_bool(share),
            Fault::Silent(episodes) => episodes.cover(self.now()),
            _ => false,
        });
        if hangs {
            sleep(seconds(HANG_TAKES)).await;
            return Err(Kind::Unreachable.into());
        }
        let gateway = self.faults.iter().find_map(|fault| match *fault {
            Fault::Queues(.., patience) => Some(seconds(patience)),
            _ => None,
        });
        let Some(patience) = gateway else { return Ok(self.work(takes).await) };
        let reply = timeout(patience, tokio::spawn(self.work(takes))).await;
        reply.ok().and_then(Result::ok).ok_or_else(|| Kind::ServerError.into())
    }

    async fn work(self: Arc<Self>, takes: f64) -> Reply {
        self.books().busy += 1;
        let mut reply =
            Reply { server: self.clone(), accepted: Instant::now(), rest: Duration::ZERO };
        let slot = self.slots.clone().acquire_owned().await;
        let takes = self.faults.iter().fold(takes, |takes, fault| match *fault {
            Fault::Slow(episodes, times) if episodes.cover(self.now()) => takes * times,
            Fault::Queues(_, episodes, _) if episodes.cover(self.now()) => takes * 5.0,
            _ => takes,
        });
        let silent = takes * self.answers.silent_part.unwrap_or(1.0);
        sleep(seconds(silent)).await;
        reply.rest = seconds(takes - silent);
        if !reply.rest.is_zero() {
            let rest = sleep(reply.rest);
            tokio::spawn(async move { (rest.await, drop(slot)) });
        }
        reply
    }

    fn now(&self) -> f64 {
        self.started.elapsed().as_secs_f64()
    }

    fn luck_of(&self, call: u64) -> SmallRng {
        self.books().requests += 1;
        let mut attempts = self.attempts.lock().expect("nothing panics under this lock");
        luck(self.seeds[0], call, *attempts.entry(call).and_modify(|it| *it += 1).or_insert(1))
    }

    fn time_of(&self, call: u64, attempt: &mut SmallRng) -> f64 {
        let Answers { median, spreads, long, longest, .. } = self.answers;
        let mut request = luck(self.seeds[0], call, 0);
        let usual = match request.random_bool(long) {
            true => request.random_range(120.0..600.0),
            false => median * (spreads[0] * normal(&mut request)).exp(),
        };
        (usual * (spreads[1] * normal(attempt)).exp()).min(longest)
    }

    fn refusal(&self, call: u64, attempt: &mut SmallRng) -> Option<Failure> {
        self.faults.iter().find_map(|fault| match *fault {
            Fault::Errors(share) if attempt.random_bool(share) => Some(Kind::ServerError.into()),
            Fault::Strays(share, hint) if attempt.random_bool(share) => Some(throttle(Some(hint))),
            Fault::Poisoned(share, kind) if luck(self.seeds[1], call, 0).random_bool(share) => {
                Some(kind.into())
            }
            Fault::Down(episodes) if episodes.cover(self.now()) => Some(Kind::ServerError.into()),
            Fault::AtOnce(most) if self.books().busy >= most => Some(Kind::Overloaded.into()),
            Fault::Limit(rate, depth, hint) => self.spend_allowance(rate, depth, hint),
            _ => None,
        })
    }

    fn spend_allowance(&self, rate: f64, depth: f64, hint: Hint) -> Option<Failure> {
        let (now, books) = (self.now(), &mut *self.books());
        let (used, then) = books.used;
        let (used, allowed) = match hint {
            Hint::NextMinute if now.div_euclid(60.0) > then.div_euclid(60.0) => (0.0, rate * 60.0),
            Hint::NextMinute => (used, rate * 60.0),
            _ => ((used - (now - then) * rate).max(0.0), rate * depth),
        };
        let wait = (used + 1.0 - allowed.max(1.0)) / rate;
        books.used = (if wait > 0.0 { used } else { used + 1.0 }, now);
        (wait > 0.0).then(|| {
            throttle(match hint {
                Hint::Absent => None,
                Hint::Exact => Some(wait),
                Hint::WholeSeconds => Some(wait.ceil()),
                Hint::NextMinute => Some(60.0 - now % 60.0),
            })
        })
    }
}

impl Reply {
    pub(crate) async fn read(self) {
        sleep(self.rest).await;
        self.server.books().answers += 1;
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        let mut books = self.server.books();
        books.busy -= 1;
        books.tokens += PROMPT_TOKENS + TOKENS_A_SECOND * self.accepted.elapsed().as_secs_f64();
    }
}

pub(crate) fn luck(seed: u64, call: u64, attempt: u64) -> SmallRng {
    SmallRng::seed_from_u64(seed.rotate_left(32) ^ call << 10 ^ attempt)
}

fn normal(luck: &mut SmallRng) -> f64 {
    (0..12).map(|_| luck.random::<f64>()).sum::<f64>() - 6.0
}

fn throttle(hint: Option<f64>) -> Failure {
    hint.map(seconds).into_iter().fold(Kind::RateLimited.into(), Failure::with_retry_after)
}
