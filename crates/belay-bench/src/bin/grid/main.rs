//! The presets beside no protection, the official SDKs' policy and tower-resilience, over simulated
//! workloads that are drawn from a seed. Run it with `--release`.

mod contenders;
#[path = "../../pace.rs"]
mod pace;
mod server;
mod trial;
mod workload;

use std::collections::BTreeMap;
use std::ops::Range;
use std::process::ExitCode;
use std::sync::Mutex;

use clap::Parser;

use crate::contenders::Contender;
use crate::trial::Figures;
use crate::workload::{Callers, Workload};

const MOST_POINTS_LOST: f64 = 1.0;
/// A contender that sends more requests a call than this is not a fair mark.
const GENTLE: f64 = 1.25;
const MOST_HEALTHY_REQUESTS: f64 = 1.02;
const LEAST_FROM_A_HEALTHY_PRIMARY: f64 = 98.0;
/// The peer's runs mostly sleep, so many can go at once.
const THREADS_WITH_PEER: usize = 48;

#[derive(Parser)]
struct Args {
    /// The first workload's seed.
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many workloads to draw.
    #[arg(long, default_value_t = 2_000)]
    count: u64,
    /// Also runs tower-resilience, which takes several minutes more.
    #[arg(long)]
    peer: bool,
    /// Draws workloads for the tools' presets, in place of the model's.
    #[arg(long)]
    tools: bool,
}

struct Comparison {
    workload: Workload,
    bare: Figures,
    sdk: Figures,
    peer: Option<Figures>,
    ours: Figures,
}

fn main() -> ExitCode {
    let Args { seed, count, peer, tools } = Args::parse();
    let results = compare(seed..seed.saturating_add(count), !tools, peer);
    let short: Vec<_> = results.iter().filter(|it| it.shortfall().is_some()).collect();
    for result in results.iter().filter(|it| count == 1 || it.shortfall().is_some()) {
        println!("{}\n", result.describe());
    }
    summarise(&results);
    println!("\n{} of {} workloads fall short.", short.len(), results.len());
    ExitCode::from(u8::from(!short.is_empty()))
}

fn compare(seeds: Range<u64>, is_model: bool, with_peer: bool) -> Vec<Comparison> {
    let (seeds, cores) =
        (Mutex::new(seeds), std::thread::available_parallelism().map_or(1, usize::from));
    let next = || seeds.lock().expect("no panic").next();
    let work = || {
        Vec::from_iter(
            std::iter::from_fn(next)
                .map(|seed| Comparison::new(Workload::draw(seed, is_model), with_peer)),
        )
    };
    let mut results: Vec<_> = std::thread::scope(|scope| {
        let threads = if with_peer { THREADS_WITH_PEER } else { cores };
        let threads: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        threads.into_iter().flat_map(|it| it.join().expect("no panic")).collect()
    });
    results.sort_by_key(|it| it.workload.seed);
    results
}

impl Comparison {
    fn new(workload: Workload, with_peer: bool) -> Self {
        let run = |contender| trial::run(&workload, contender);
        let [bare, sdk, ours] = [Contender::Unprotected, Contender::Sdk, Contender::Belay].map(run);
        Self { peer: with_peer.then(|| run(Contender::Peer)), workload, bare, sdk, ours }
    }

    /// In points, over the better of no protection and a gentle SDK.
    fn lead(&self) -> f64 {
        let sdk = if self.sdk.requests <= GENTLE { self.sdk.answered } else { 0.0 };
        self.ours.answered - self.bare.answered.max(sdk)
    }

    fn shortfall(&self) -> Option<&'static str> {
        let (is_healthy, ours) = (self.workload.is_healthy(), self.ours);
        let left_primary =
            !self.workload.is_pool && ours.from_primary < LEAST_FROM_A_HEALTHY_PRIMARY;
        match () {
            () if self.lead() < -MOST_POINTS_LOST => Some("answers too few"),
            () if is_healthy && ours.requests > MOST_HEALTHY_REQUESTS => {
                Some("sends too many rivals")
            }
            () if is_healthy && left_primary => Some("leaves a healthy primary"),
            () => None,
        }
    }

    fn describe(&self) -> String {
        let Self { workload, bare, sdk, ours, .. } = self;
        let verdict = self.shortfall().unwrap_or("holds");
        format!(
            "{verdict} ({:+.1}): {workload:.2?}\n bare {bare:.2?}\n sdk  {sdk:.2?}\n ours {ours:.2?}",
            self.lead()
        )
    }
}

/// The mean, the least and the most.
fn spread(results: &[&Comparison], figure: impl Fn(&Comparison) -> f64) -> [f64; 3] {
    let values = || results.iter().map(|it| figure(it));
    let mean = values().sum::<f64>() / results.len() as f64;
    [mean, values().fold(f64::NAN, f64::min), values().fold(f64::NAN, f64::max)]
}

fn table(results: Vec<&Comparison>) {
    let mut families: BTreeMap<_, Vec<_>> = BTreeMap::new();
    results.iter().for_each(|it| families.entry(it.workload.family()).or_default().push(*it));
    println!(
        "| The primary's fault | workloads | no protection | SDK | tower-resilience | tower-belay | \
         least lead |\n|---|--:|--:|--:|--:|--:|--:|"
    );
    let all = ("all", results);
    for (family, results) in families.into_iter().chain([all]) {
        let cell = |of: fn(&Comparison) -> Option<Figures>| {
            let mean = |figure: fn(Figures) -> f64| {
                spread(&results, |it| of(it).map_or(f64::NAN, figure))[0]
            };
            let text = || format!("{:.1}% ({:.2})", mean(|it| it.answered), mean(|it| it.requests));
            results.first().and_then(|it| of(it)).map_or("not run".into(), |_| text())
        };
        let cells = [
            cell(|it| Some(it.bare)),
            cell(|it| Some(it.sdk)),
            cell(|it| it.peer),
            cell(|it| Some(it.ours)),
        ];
        let [_, least, _] = spread(&results, Comparison::lead);
        println!("| {family} | {} | {} | {least:+.1} |", results.len(), cells.join(" | "));
    }
}

fn summarise(results: &[Comparison]) {
    table(results.iter().collect());
    println!("\nOnly the workloads of jobs, as the share of jobs that were finished:\n");
    table(results.iter().filter(|it| matches!(it.workload.callers, Callers::Jobs(_))).collect());

    let p99 = |of: fn(&Comparison) -> Figures| {
        let mut times: Vec<_> = results.iter().map(|it| of(it).p99).collect();
        times.sort_by(f64::total_cmp);
        times.get(times.len() / 2).copied().unwrap_or_default()
    };
    println!(
        "\nThe median workload's p99 is {:.0} s, and {:.0} s with the SDK.",
        p99(|it| it.ours),
        p99(|it| it.sdk)
    );

    let mut healthy: Vec<_> = results.iter().filter(|it| it.workload.is_healthy()).collect();
    let added = |figure: fn(&Figures) -> f64| {
        let [mean, _, most] =
            spread(&healthy, |it| 100.0 * (figure(&it.ours) / figure(&it.bare) - 1.0));
        format!("{mean:.2}% (at most {most:.2}%)")
    };
    println!(
        "On healthy traffic, rivals add {} to requests and {} to tokens.",
        added(|it| it.requests),
        added(|it| it.tokens)
    );
    healthy.retain(|it| !it.workload.is_pool && it.workload.servers.len() > 1);
    let [mean, least, _] = spread(&healthy, |it| it.ours.from_primary);
    println!(
        "A healthy primary beside a backup answers {mean:.2}% of calls (at least {least:.2}%)."
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_workloads_hold_and_protection_halves_their_losses() {
        let results = compare(0..12, true, false);
        for result in &results {
            assert_eq!(result.shortfall(), None, "{}", result.describe());
        }
        let lost = |of: fn(&Comparison) -> Figures| {
            results.iter().map(|it| 100.0 - of(it).answered).sum::<f64>()
        };
        assert!(lost(|it| it.ours) < lost(|it| it.bare) / 2.0);
    }
}
