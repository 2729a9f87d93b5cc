//! One workload, run with and without protection.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tower::{Layer, ServiceExt};
use tower_belay::{AdmissionPolicy, Effect, FallbackLayer, Hedge, Stack, TimeoutLayer};

use crate::backend::{Ask, Backend, Fault, LIMIT_SHARE, Service};

/// A looping caller's pause between calls.
const THINKING_SECONDS: f64 = 1.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Preset {
    Search,
    New,
    Llm,
}

impl Preset {
    pub(crate) fn timeout_seconds(self) -> f64 {
        match self {
            Self::Search => 10.0,
            Self::New => 30.0,
            Self::Llm => 120.0,
        }
    }

    fn stack(self) -> Stack<Ask, ()> {
        match self {
            Self::Search => Stack::search(Effect::Repeatable),
            Self::New => Stack::new(Effect::Repeatable),
            Self::Llm => Stack::llm(Effect::Repeatable).dedicated(),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Cell {
    pub(crate) preset: Preset,
    /// Calls a second, while all is well.
    pub(crate) rate: f64,
    pub(crate) answer_seconds: f64,
    /// A fixed number of callers each wait for one call before the next. Otherwise calls arrive at
    /// random, regardless of the others.
    pub(crate) looping: bool,
    pub(crate) has_backup: bool,
    pub(crate) fault: Fault,
    /// Hedging is on, and so are limits that the usual load fits within.
    pub(crate) prevents: bool,
}

pub(crate) struct Figures {
    /// In percent.
    pub(crate) answered: f64,
    /// To the busier backend.
    pub(crate) requests_a_call: f64,
    /// The primary's requests during its outages, in percent of the calls made then.
    pub(crate) sent_while_down: f64,
    /// The median time of the calls that were answered, and of those that failed.
    pub(crate) seconds_to_answer: f64,
    pub(crate) seconds_to_fail: f64,
}

#[derive(Default)]
struct Calls {
    made: AtomicU64,
    made_while_down: AtomicU64,
    /// How long each took: the failed, then the answered.
    seconds: Mutex<[Vec<f64>; 2]>,
}

impl Cell {
    pub(crate) fn run(self, protected: bool, seed: u64) -> Figures {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().expect("a runtime");
        runtime.block_on(self.simulate(protected, seed))
    }

    /// Long enough for 3,000 calls, for many times a call's longest wait, and for whole outages.
    fn lasts(self) -> Duration {
        let seconds = f64::max(3_000.0 / self.rate, 600.0);
        Duration::from_secs_f64(match self.fault {
            Fault::Down(_, period) | Fault::Hung(_, period) => (seconds / period).ceil() * period,
            _ => seconds,
        })
    }

    async fn simulate(self, protected: bool, seed: u64) -> Figures {
        let [primary, backup] = [self.fault, Fault::None]
            .map(|fault| Backend::new(fault, self.answer_seconds, self.rate, seed));
        let service = match protected {
            true => self.protect(&primary, &backup),
            // Even a bare client gives up in the end.
            false => {
                let timeout = Duration::from_secs_f64(self.preset.timeout_seconds());
                Service::new(TimeoutLayer::new(timeout).layer(primary.service()))
            }
        };
        let calls = Arc::new(Calls::default());
        let call = {
            let (calls, primary) = (calls.clone(), primary.clone());
            move |poisoned| {
                calls.made_while_down.fetch_add(primary.is_down().into(), Relaxed);
                let ask = Ask { id: calls.made.fetch_add(1, Relaxed), poisoned };
                let (calls, call) = (calls.clone(), service.clone().oneshot(ask));
                async move {
                    let (began, answered) = (Instant::now(), call.await.is_ok());
                    let seconds =
                        &mut calls.seconds.lock().expect("no panic")[usize::from(answered)];
                    seconds.push(began.elapsed().as_secs_f64());
                }
            }
        };
        self.load(call, seed).await;

        let (made, made_while_down) =
            (calls.made.load(Relaxed), calls.made_while_down.load(Relaxed));
        let [failed, answered] = &mut *calls.seconds.lock().expect("no panic");
        Figures {
            answered: 100.0 * answered.len() as f64 / made as f64,
            requests_a_call: primary.requests().0.max(backup.requests().0) as f64 / made as f64,
            sent_while_down: 100.0 * primary.requests().1 as f64 / made_while_down.max(1) as f64,
            seconds_to_answer: median(answered),
            seconds_to_fail: median(failed),
        }
    }

    fn protect(self, primary: &Backend, backup: &Backend) -> Service {
        let mut stack = self.preset.stack();
        let mut chain = FallbackLayer::new(Effect::Repeatable, "primary");
        if self.prevents {
            let share = if matches!(self.fault, Fault::Limit(_)) { LIMIT_SHARE } else { 2.0 };
            let limits =
                AdmissionPolicy::builder().requests_per_minute((60.0 * self.rate * share) as u64);
            let limits =
                limits.max_concurrent(10 + (self.rate * self.preset.timeout_seconds()) as u32);
            (stack, chain) =
                (stack.admission(limits.build().expect("valid")), chain.hedge(Hedge::Auto));
        }
        let primary = stack.named("primary").layer(primary.service());
        if self.has_backup {
            chain = chain.then("backup", stack.named("backup").layer(backup.service()));
        } else if !self.prevents {
            return Service::new(primary);
        }
        Service::new(chain.layer(primary).map_response(|outcome| outcome.value))
    }

    async fn load<F>(self, call: impl Fn(bool) -> F + Clone + Send + 'static, seed: u64)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (mut tasks, mut random) = (JoinSet::new(), SmallRng::seed_from_u64(seed));
        let (mut next, ends) = (Instant::now(), Instant::now() + self.lasts());
        if self.looping {
            let callers = (self.rate * (self.answer_seconds + THINKING_SECONDS)).ceil();
            let cycle = callers / self.rate;
            for caller in 0..callers as u64 {
                let (call, first) = (call.clone(), random.random_range(0.0..cycle));
                tasks.spawn(async move {
                    sleep(Duration::from_secs_f64(first)).await;
                    for turn in (0..).take_while(|_| Instant::now() < ends) {
                        // Where there are not ten callers, one call in ten is the poisoned one.
                        call(if callers >= 10.0 { caller } else { turn } % 10 == 9).await;
                        sleep(Duration::from_secs_f64(cycle - self.answer_seconds)).await;
                    }
                });
            }
        }
        while !self.looping && next < ends {
            sleep_until(next).await;
            tasks.spawn(call(random.random_bool(0.1)));
            next += Duration::from_secs_f64(-(1.0 - random.random::<f64>()).ln() / self.rate);
        }
        tasks.join_all().await;
    }
}

fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(0.0)
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { preset, rate, answer_seconds, fault, .. } = self;
        let load = if self.looping { "looping" } else { "arriving" };
        let chain = if self.has_backup { "backup" } else { "alone" };
        write!(f, "{fault:?} {chain} {load} {rate}/s {answer_seconds}s {preset:?}")
    }
}
