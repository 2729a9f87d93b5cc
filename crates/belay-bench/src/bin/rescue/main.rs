//! How many calls each contender saves from the same seeded, simulated faults. Run it with `--release`.

mod backend;
mod chart;
mod contenders;
mod output;
#[path = "../../pace.rs"]
mod pace;
mod peer;
mod scenarios;

use std::path::PathBuf;

use clap::Parser;

use crate::contenders::{Contender, Prevention};
use crate::pace::keep_pace_with_the_real_clock;
use crate::scenarios::{Figures, Trial};

#[derive(Parser)]
struct Args {
    /// How many seeds to run each scenario on.
    #[arg(long, default_value = "20")]
    seeds: std::num::NonZeroU64,
    /// Also draws the dead primary's outage, as SVG.
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Runs only the scenarios whose title has this text.
    #[arg(default_value = "")]
    only: String,
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let seeds = args.seeds.get();
    println!(
        "The faults are simulated. Figures are means over {seeds} seeds, with the worst seed in brackets."
    );
    table("Mixed faults", &args, Prevention::None, &Trial::mixed)?;
    table("Mixed faults, with hedging", &args, Prevention::Hedging, &Trial::mixed)?;
    table("A dead primary", &args, Prevention::None, &Trial::dead_primary)?;
    table("A stampede on a rate limit", &args, Prevention::None, &Trial::stampede)?;
    table(
        "The stampede, with the limit configured",
        &args,
        Prevention::Pacing(5),
        &Trial::stampede,
    )?;
    table(
        "The stampede, with the limit learnt",
        &args,
        Prevention::LearntPacing,
        &Trial::stampede,
    )?;
    table("Three keys", &args, Prevention::Pool(5), &Trial::three_keys)?;
    table("A batch beside a person", &args, Prevention::Concurrency(8), &Trial::flood)?;
    table("Three nested stacks", &args, Prevention::None, &Trial::nested)?;
    table("Lost replies", &args, Prevention::None, &Trial::lost_replies)?;
    table("Lost replies, with hedging", &args, Prevention::Hedging, &Trial::lost_replies)?;
    table("One token budget", &args, Prevention::None, &Trial::one_budget)?;
    const OUTPUT: &str = "Limits on output";
    if OUTPUT.contains(&args.only) {
        println!("\n### {OUTPUT}\n");
        output::table(seeds)?;
    }
    table("A night's batch", &args, Prevention::None, &Trial::night)?;

    if let Some(file) = args.chart {
        let trial = |it: Contender| {
            anyhow::Ok((it.name(), run(it, Prevention::None, 0, &Trial::dead_primary)?.0))
        };
        std::fs::write(
            file,
            chart::draw(&[trial(Contender::Unprotected)?, trial(Contender::Belay)?]),
        )?;
    }
    Ok(())
}

fn run(
    contender: Contender,
    prevention: Prevention,
    seed: u64,
    scenario: &impl AsyncFn(&mut Trial) -> Figures,
) -> anyhow::Result<(Trial, Figures)> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build()?;
    Ok(runtime.block_on(async {
        if contender == Contender::Peer {
            tokio::spawn(keep_pace_with_the_real_clock());
        }
        let mut trial = Trial::new(contender, prevention, seed);
        let figures = scenario(&mut trial).await;
        (trial, figures)
    }))
}

fn table(
    title: &str,
    args: &Args,
    prevention: Prevention,
    scenario: &impl AsyncFn(&mut Trial) -> Figures,
) -> anyhow::Result<()> {
    if !title.contains(&args.only) {
        return Ok(());
    }
    let seeds = args.seeds.get();
    println!("\n### {title}\n");
    for contender in Contender::ALL {
        let runs = (0..seeds).map(|seed| {
            run(contender, prevention, seed, scenario).map(|(trial, own)| (common(&trial), own))
        });
        let runs = runs.collect::<anyhow::Result<Vec<_>>>()?;
        let mean = |figure: &dyn Fn(&([f64; 5], Figures)) -> f64| {
            runs.iter().map(figure).sum::<f64>() / seeds as f64
        };
        let [answered, requests, p50, p99, tokens] =
            std::array::from_fn(|at| mean(&|run| run.0[at]));

        let own = &runs[0].1;
        if contender == Contender::Unprotected {
            let names: String = own.iter().map(|(name, _)| format!(" {name} |")).collect();
            println!(
                "| | answered | requests a call | p50 s | p99 s | tokens |{names}\n|---|{}",
                "--:|".repeat(5 + own.len())
            );
        }
        let cell = |at: usize| {
            let worst = runs.iter().map(|run| run.1[at].1).fold(f64::MIN, f64::max);
            let digits = if worst >= 10.0 || worst == 0.0 { 0 } else { 3 };
            format!(" {:.digits$} ({worst:.digits$}) |", mean(&|run| run.1[at].1))
        };
        let cells: String = (0..own.len()).map(cell).collect();
        println!(
            "| {} | {answered:.2}% | {requests:.2} | {p50:.1} | {p99:.1} | {tokens:.0} |{cells}",
            contender.name()
        );
    }
    Ok(())
}

/// The percentage answered, requests for each call, the median and 99th percentile time, and tokens.
fn common(trial: &Trial) -> [f64; 5] {
    let calls = trial.calls.lock().expect("no panic");
    let mut times: Vec<_> = calls.iter().map(|call| call.took).collect();
    times.sort_by(f64::total_cmp);
    let (count, answered) =
        (calls.len() as f64, calls.iter().filter(|call| call.answered_by.is_some()).count());
    let requests: usize = trial.backends.iter().map(|it| it.state().requests.len()).sum();
    let tokens: u64 = trial.backends.iter().map(|it| it.state().tokens).sum();
    [
        answered as f64 * 100.0 / count,
        requests as f64 / count,
        times[times.len() / 2],
        times[times.len() * 99 / 100],
        tokens as f64,
    ]
}
