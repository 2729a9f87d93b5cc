//! One contender's run through one workload, on the paused clock.

use std::ops::Range;
use std::time::Duration;

use rand::RngExt;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tower::ServiceExt;
use tower_belay::{Failure, Kind, Run};

use crate::contenders::{Client, Contender};
use crate::pace::keep_pace_with_the_real_clock;
use crate::server::{Server, luck, seconds};
use crate::workload::{Callers, Workload};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Figures {
    /// The percentage of calls that were answered, or of jobs that were finished.
    pub(crate) answered: f64,
    /// The seconds that the 99th percentile of the answered calls took.
    pub(crate) p99: f64,
    /// For each call.
    pub(crate) requests: f64,
    pub(crate) tokens: f64,
    /// The percentage of the answers that came from the first server.
    pub(crate) from_primary: f64,
}

pub(crate) fn run(workload: &Workload, contender: Contender) -> Figures {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().expect("a runtime");
    runtime.block_on(simulate(workload, contender))
}

async fn simulate(workload: &Workload, contender: Contender) -> Figures {
    if contender == Contender::Peer {
        tokio::spawn(keep_pace_with_the_real_clock());
    }
    let (servers, began) = (Server::all_of(workload), Instant::now());
    let (client, mut callers) = (contender.client(workload, &servers), JoinSet::new());
    let (is_job, (starts, each)) =
        (matches!(workload.callers, Callers::Jobs(_)), schedule(workload));
    for (caller, start) in (0..).zip(starts) {
        sleep_until(began + seconds(start)).await;
        let calls = caller * each..(caller + 1) * each;
        callers.spawn(call_in_turn(client.clone(), calls, workload.deadline.map(seconds), is_job));
    }
    let callers = callers.join_all().await;

    let calls = callers.iter().map(Vec::len).sum::<usize>() as f64;
    let mut times: Vec<_> = callers.iter().flatten().flatten().copied().collect();
    times.sort();
    let finished = callers.iter().filter(|calls| calls.iter().all(Option::is_some)).count();
    let (done, of) = if is_job { (finished, callers.len() as f64) } else { (times.len(), calls) };
    let total = |figure: fn(&Server) -> f64| servers.iter().map(|it| figure(it)).sum::<f64>();
    let from_primary = servers[0].books().answers as f64;
    Figures {
        answered: 100.0 * done as f64 / of,
        p99: times.get(times.len() * 99 / 100).map_or(0.0, Duration::as_secs_f64),
        requests: total(|it| it.books().requests as f64) / calls,
        tokens: total(|it| it.books().tokens) / calls,
        from_primary: 100.0 * from_primary / times.len() as f64,
    }
}

/// When each caller starts, and how many calls each makes.
fn schedule(workload: &Workload) -> (Vec<f64>, u64) {
    let Workload { rate, lasts, seed, .. } = *workload;
    let (each, surge) = match workload.callers {
        Callers::Arriving => (1, 1.0),
        Callers::Surging(times) => (1, times),
        Callers::Jobs(calls) => (calls, 1.0),
        Callers::Batch => {
            let workers = (rate * workload.mean_time()).ceil();
            return (vec![0.0; workers as usize], (rate * lasts / workers).ceil() as u64);
        }
    };
    let mut luck = luck(seed << 3, u64::MAX, 0);
    let next = |now: &f64| {
        let rate = rate / each as f64 * if now % 300.0 >= 240.0 { surge } else { 1.0 };
        Some(now - (1.0 - luck.random::<f64>()).ln() / rate).filter(|next| *next < lasts)
    };
    (std::iter::successors(Some(0.0), next).collect(), each)
}

/// How long each call took, if it was answered.
async fn call_in_turn(
    client: Client,
    calls: Range<u64>,
    deadline: Option<Duration>,
    is_job: bool,
) -> Vec<Option<Duration>> {
    let mut times = Vec::new();
    for call in calls {
        let began = Instant::now();
        let answer = async {
            let (reply, settlement) = client.clone().oneshot(call).await?;
            reply.read().await;
            settlement.into_iter().for_each(|it| it.succeed(None));
            Ok::<_, Failure>(began.elapsed())
        };
        let result = match deadline {
            Some(limit) => {
                let run = Run::builder().max_time(limit).build().expect("valid settings");
                timeout(limit, run.scope(answer))
                    .await
                    .unwrap_or_else(|_| Err(Kind::Timeout.into()))
            }
            None => answer.await,
        };
        times.push(result.as_ref().ok().copied());
        match result {
            Ok(_) => {}
            Err(_) if is_job => break,
            Err(failure) => sleep(failure.retry_after().unwrap_or_default()).await,
        }
    }
    times
}
