//! What a successful call costs, beside the peers. Run it with `--release`.

mod edge;
mod stacks;

use std::hint::black_box;
use std::time::Duration;

use clap::Parser;
use serde_json::{Value, json};
use tokio::runtime::{Builder, Runtime};
use tokio::time::Instant;
use tower::ServiceExt;
use tower_belay::{Events, Run};
use tower_belay_monitor::Monitor;

use crate::stacks::{Contender, bare, belay, hand_built, tower_resilience};

const ROUNDS: usize = 31;
const ROUND_LASTS: Duration = Duration::from_millis(25);

#[derive(Parser)]
struct Args {
    /// Prints only the comparison, as one JSON object.
    #[arg(long)]
    json: bool,
}

fn main() -> anyhow::Result<()> {
    let (args, mut figures) = (Args::parse(), json!({}));
    let alone = Builder::new_current_thread().enable_time().build()?;
    let together = Builder::new_multi_thread().worker_threads(2).enable_time().build()?;
    for (name, runtime, tasks, yields) in [
        ("ready", &alone, 1, false),
        ("yield", &alone, 1, true),
        ("contended", &together, 64, true),
    ] {
        figures[name] = compare(Harness { runtime, tasks }, yields)?;
    }
    if args.json {
        println!("{figures}");
        return Ok(());
    }
    println!(
        "| ns a call | bare | tower-belay | tower-resilience | hand-built | times cheaper than tower-resilience | allocations |"
    );
    for name in ["ready", "yield", "contended"] {
        let keys =
            ["bare_ns", "belay_ns", "tower_resilience_ns", "hand_built_ns", "belay_allocations"];
        let [bare, ours, peer, hand, allocations] =
            keys.map(|key| figures[name][key].as_f64().unwrap_or(f64::NAN));
        println!(
            "| {name} | {bare:.0} | {ours:.0} | {peer:.0} | {hand:.0} | {:.1} | {allocations} |",
            (peer - bare) / (ours - bare)
        );
    }
    let monitor = alone.block_on(async { Monitor::builder().prometheus().start() })?;
    let harness = Harness { runtime: &alone, tasks: 1 };
    let [watched] = medians([&harness.round(belay(bare(false), &monitor.events("tool")))]);
    println!("with metrics on, ready: {watched:.0} ns a call");
    alone.block_on(edge::report())
}

fn compare(harness: Harness<'_>, yields: bool) -> anyhow::Result<Value> {
    let (inner, ours) = (bare(yields), belay(bare(yields), &Events::new()));
    let [bare_ns, belay_ns, peer_ns, hand_built_ns] = medians([
        &harness.round(inner.clone()),
        &harness.round(ours.clone()),
        &harness.round(tower_resilience(inner.clone())?),
        &harness.round(hand_built(inner)),
    ]);
    // The counter sees only its own thread, so the calls are made on this one.
    let run = Run::builder().build()?;
    let count = |calls| {
        allocation_counter::measure(|| {
            harness.runtime.block_on(run.scope(drive(ours.clone(), calls)))
        })
    };
    count(1);
    let allocations = count(10_001).count_total.saturating_sub(count(1).count_total) as f64 / 1e4;
    Ok(json!({
        "bare_ns": bare_ns, "belay_ns": belay_ns, "tower_resilience_ns": peer_ns,
        "hand_built_ns": hand_built_ns, "belay_allocations": allocations,
    }))
}

/// The contenders take turns, so that a noisy moment falls on all of them.
fn medians<const N: usize>(rounds: [&dyn Fn(u64) -> Duration; N]) -> [f64; N] {
    let mut samples = [const { Vec::new() }; N];
    // Counting allocations would slow only those who allocate.
    allocation_counter::opt_out(|| {
        let calls = rounds
            .map(|round| 64 * (1 + (ROUND_LASTS.div_duration_f64(round(12_800)) * 200.0) as u64));
        for _ in 0..ROUNDS {
            for ((round, calls), samples) in rounds.iter().zip(calls).zip(&mut samples) {
                samples.push(round(calls).as_secs_f64() * 1e9 / calls as f64);
            }
        }
    });
    samples.map(|mut samples| {
        samples.sort_by(f64::total_cmp);
        (samples[ROUNDS / 2] * 10.0).round() / 10.0
    })
}

#[derive(Clone, Copy)]
struct Harness<'a> {
    runtime: &'a Runtime,
    tasks: u64,
}

impl Harness<'_> {
    /// Times a number of calls, shared between the tasks. Each task is an agent, in a run of its own.
    fn round(self, service: impl Contender) -> impl Fn(u64) -> Duration {
        move |calls| {
            self.runtime.block_on(async {
                let start = Instant::now();
                let agent = |_| {
                    let run = Run::builder().max_calls(u64::MAX).build().expect("a valid limit");
                    tokio::spawn(run.scope(drive(service.clone(), calls / self.tasks)))
                };
                for task in (0..self.tasks).map(agent).collect::<Vec<_>>() {
                    task.await.expect("every call succeeds");
                }
                start.elapsed()
            })
        }
    }
}

async fn drive(mut service: impl Contender, calls: u64) {
    for number in 0..calls {
        let call = service.ready().await.expect("it is ready").call(black_box(number));
        black_box(call.await.expect("it succeeds"));
    }
}
