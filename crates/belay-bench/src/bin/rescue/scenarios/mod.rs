//! Each scenario: its backends, its load, and the figure that its target is about.

mod load;

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep};
use tower::{BoxError, ServiceExt};
use tower_belay::{Effect, Failure, Outcome, Run};
use tower_belay_agent::Batch;

use crate::backend::{Answer, Ask, Backend, Fault, Trouble, bursts};
use crate::contenders::{COOLDOWN, Contender, Job, Prevention, Protected, boxed};

pub(crate) const OUTAGE: Range<f64> = 120.0..720.0;
const ALWAYS: Range<f64> = 0.0..f64::MAX;
const DOWN: Trouble = Trouble::Fail(1.0, Fault::Unavailable);

pub(crate) struct Call {
    /// In seconds from the start.
    pub(crate) ended: f64,
    pub(crate) took: f64,
    pub(crate) answered_by: Option<usize>,
    in_doubt: bool,
}

/// One contender's run of one scenario.
pub(crate) struct Trial {
    contender: Contender,
    prevention: Prevention,
    random: StdRng,
    started: Instant,
    pub(crate) backends: Vec<Backend>,
    pub(crate) calls: Arc<Mutex<Vec<Call>>>,
}

/// Figures that only this scenario has, by name.
pub(crate) type Figures = Vec<(&'static str, f64)>;

impl Trial {
    pub(crate) fn new(contender: Contender, prevention: Prevention, seed: u64) -> Self {
        Self {
            contender,
            prevention,
            random: StdRng::seed_from_u64(seed),
            started: Instant::now(),
            backends: Vec::new(),
            calls: Arc::default(),
        }
    }

    fn protect(&mut self, job: Job, episodes: Vec<Vec<(Range<f64>, Trouble)>>) -> Protected {
        self.backends =
            episodes.into_iter().map(|it| Backend::new(self.random.random(), it)).collect();
        self.contender.protect(
            job,
            self.prevention,
            (0..).zip(&self.backends).map(|(n, it)| boxed(it.service(n))).collect(),
        )
    }

    fn call(
        &self,
        service: &Protected,
        id: u64,
        filtered: bool,
    ) -> impl Future<Output = ()> + use<> {
        self.record(service.clone().oneshot(Ask { id, filtered, conversation: 0 }))
    }

    fn record<F: Future<Output = Result<Answer, BoxError>>>(
        &self,
        call: F,
    ) -> impl Future<Output = ()> + use<F> {
        let (calls, started) = (self.calls.clone(), self.started);
        async move {
            let (began, result) = (Instant::now(), call.await);
            let in_doubt = result
                .as_ref()
                .is_err_and(|error| error.downcast_ref().is_some_and(Failure::is_in_doubt));
            let (ended, took) = (started.elapsed().as_secs_f64(), began.elapsed().as_secs_f64());
            calls.lock().expect("no panic").push(Call {
                ended,
                took,
                answered_by: result.ok().map(|answer| answer.by),
                in_doubt,
            });
        }
    }

    fn count(&self, wanted: impl Fn(&Call) -> bool) -> f64 {
        self.calls.lock().expect("no panic").iter().filter(|call| wanted(call)).count() as f64
    }

    /// Ten calls a second for an hour, over three backends that each fail 12.3% of first attempts.
    pub(crate) async fn mixed(&mut self) -> Figures {
        const HOUR: f64 = 3_600.0;
        // Raised a little, because bursts that overlap fail a request only once.
        let share = |part: f64| 0.123 * part * 1.04;
        let episodes = (0..3).map(|position| {
            let random = &mut self.random;
            let expiry = (f64::from(position) + random.random_range(0.0..0.9)) * HOUR / 3.0;
            [
                bursts(random, HOUR, share(0.42), 3.0..15.0, 0.77, Trouble::Throttle(2.0)),
                bursts(
                    random,
                    HOUR,
                    share(0.23),
                    10.0..40.0,
                    0.4,
                    Trouble::Fail(0.4, Fault::BadJson),
                ),
                bursts(random, HOUR, share(0.18), 5.0..20.0, 0.6, Trouble::Hang(0.6)),
                bursts(random, HOUR, share(0.03), 1.0..4.0, 1.0, DOWN),
                vec![(expiry..expiry + HOUR * share(0.05), Trouble::Fail(1.0, Fault::ExpiredKey))],
            ]
            .concat()
        });
        let episodes = episodes.collect();
        let (service, mut calls, mut filtered) =
            (self.protect(Job::Interactive, episodes), Vec::new(), 0.0);
        for id in 0..36_000 {
            let is_filtered = self.random.random_bool(0.123 * 0.09);
            filtered += f64::from(is_filtered);
            calls.push(tokio::spawn(self.call(&service, id, is_filtered)));
            sleep(Duration::from_millis(100)).await;
        }
        join_all(calls).await;
        let failed = (self.count(|it| it.answered_by.is_none()) - filtered) / 360.0;
        vec![("points failed above the filtered share", failed)]
    }

    /// Twenty agents, each pausing a second between calls, with the primary dead for ten minutes.
    pub(crate) async fn dead_primary(&mut self) -> Figures {
        let outage = OUTAGE.start..OUTAGE.end + self.random.random_range(0.0..30.0);
        let service = self.protect(Job::Interactive, vec![vec![(outage.clone(), DOWN)], vec![]]);
        let agent = async |agent: u64| {
            for turn in (0..).take_while(|_| self.started.elapsed().as_secs() < 900) {
                self.call(&service, turn * 20 + agent, false).await;
                sleep(Duration::from_secs(1)).await;
            }
        };
        join_all((0..20).map(agent)).await;

        let (requests, after_trip) =
            (self.backends[0].state().requests.clone(), outage.start + 10.0..outage.end);
        let cooldowns = (after_trip.end - after_trip.start) / COOLDOWN.as_secs_f64();
        let back = requests
            .iter()
            .find(|time| **time >= outage.end)
            .map_or(f64::NAN, |time| time - outage.end);
        let probes = requests.iter().filter(|time| after_trip.contains(time)).count() as f64;
        vec![("requests to it each cooldown", probes / cooldowns), ("s to return", back)]
    }

    /// Fifty agents make ten calls each, to a backend that takes five a second.
    pub(crate) async fn stampede(&mut self) -> Figures {
        let service = self.protect(Job::Patient, vec![vec![(ALWAYS, Trouble::Throttle(5.0))]]);
        let agent = async |agent: u64| {
            for turn in 0..10 {
                self.call(&service, turn * 50 + agent, false).await;
            }
        };
        join_all((0..50).map(agent)).await;
        vec![
            ("rejected", self.backends[0].state().rejected as f64),
            ("s in all", self.started.elapsed().as_secs_f64()),
        ]
    }

    pub(crate) async fn nested(&mut self) -> Figures {
        let innermost = self.protect(Job::Interactive, vec![vec![(ALWAYS, DOWN)]]);
        let service = (0..2).fold(innermost, |inner, _| {
            self.contender.protect(Job::Interactive, self.prevention, vec![inner])
        });
        self.call(&service, 0, false).await;
        Vec::new()
    }

    /// A call each second, to a tool that loses half its replies a fifth of the time.
    pub(crate) async fn lost_replies(&mut self) -> Figures {
        let losses = bursts(
            &mut self.random,
            2_000.0,
            0.11,
            2.0..10.0,
            0.5,
            Trouble::Fail(0.5, Fault::ReplyLost),
        );
        let service = self.protect(Job::SideEffect, vec![losses]);
        let paced = async |id| {
            sleep(Duration::from_secs(id)).await;
            self.call(&service, id, false).await;
        };
        join_all((0..2_000).map(paced)).await;
        let (state, unknown) = (self.backends[0].state(), self.count(|it| it.in_doubt));
        vec![
            ("duplicate effects", state.executed_again as f64),
            ("replies lost", state.lost as f64),
            ("reported as unknown", unknown),
        ]
    }

    /// Only tower-belay has a budget, so the others are given the usual check before each call.
    pub(crate) async fn one_budget(&mut self) -> Figures {
        const LIMIT: u64 = 10_000;
        let (service, run) = (
            self.protect(Job::Interactive, vec![vec![]]),
            Run::builder().max_tokens(LIMIT).build().expect("valid"),
        );
        let checked = async |id| {
            let reported =
                self.count(|it| it.answered_by.is_some()) as u64 * crate::backend::TOKENS;
            if reported < LIMIT {
                self.call(&service, id, false).await;
            }
        };
        run.scope(join_all((0..100).map(checked))).await;
        let used = self.backends[0].state().tokens;
        let unused_percent = LIMIT.saturating_sub(used) as f64 * 100.0 / LIMIT as f64;
        vec![
            ("tokens overspent", used.saturating_sub(LIMIT) as f64),
            ("% of the budget unused", unused_percent),
        ]
    }

    /// Two hundred documents, eight at a time, with throttling and two minutes when nothing answers.
    pub(crate) async fn night(&mut self) -> Figures {
        let start = self.random.random_range(5.0..25.0);
        let episodes = vec![(start..start + 120.0, DOWN), (ALWAYS, Trouble::Throttle(4.0))];
        let service = self.protect(Job::Patient, vec![episodes.clone(), episodes]);
        if self.contender != Contender::Belay {
            stream::iter(0..200).for_each_concurrent(8, |id| self.call(&service, id, false)).await;
            return vec![("s in all", self.started.elapsed().as_secs_f64())];
        }
        let began = Mutex::new([None; 200]);
        let work = async |id: u64| {
            began.lock().expect("no panic")[id as usize].get_or_insert_with(Instant::now);
            Ok(Outcome::from(
                service.clone().oneshot(Ask { id, filtered: false, conversation: 0 }).await?.by,
            ))
        };
        let batch = Batch::new(Effect::Repeatable).concurrency(8).on_progress(|progress| {
            let Some(item) = progress.ended else { return };
            let began =
                began.lock().expect("no panic")[item.id().parse::<usize>().expect("a number")];
            let (ended, took) = (
                self.started.elapsed().as_secs_f64(),
                began.map_or(0.0, |it: Instant| it.elapsed().as_secs_f64()),
            );
            self.calls.lock().expect("no panic").push(Call {
                ended,
                took,
                answered_by: item.value().copied(),
                in_doubt: false,
            });
        });
        batch.run(stream::iter((0..200).map(|id| (id, id))), work).await.expect("valid settings");
        vec![("s in all", self.started.elapsed().as_secs_f64())]
    }
}
