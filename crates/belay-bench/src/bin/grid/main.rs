//! The presets against no protection, over a grid of simulated workloads. Run it with `--release`.

mod backend;
mod cell;

use std::process::ExitCode;
use std::sync::Mutex;

use clap::Parser;
use tower_belay::Kind;

use crate::backend::{Fault, Hint};
use crate::cell::{Cell, Figures, Preset};

const MOST_POINTS_LOST: f64 = 2.0;
const MOST_REQUESTS_A_CALL: f64 = 1.25;
/// From this many calls a second, a caller is busy.
const BUSY: f64 = 10.0;

const TEN_MINUTES_DOWN: Fault = Fault::Down(600.0, 900.0);
const FAULTS: [(&str, Fault); 14] = [
    ("5% of attempts fail", Fault::Errors(0.05)),
    ("20% of attempts fail", Fault::Errors(0.2)),
    ("5% of attempts hang", Fault::Hangs(0.05)),
    ("down for 5 s of each minute", Fault::Down(5.0, 60.0)),
    ("hangs for 5 s of each minute", Fault::Hung(5.0, 60.0)),
    ("down for 10 minutes of 15", TEN_MINUTES_DOWN),
    ("down half of the time, in stretches", Fault::Flapping),
    ("a tenth of the traffic draws a 500", Fault::Poisoned(Kind::ServerError)),
    ("a tenth of the traffic draws a 403", Fault::Poisoned(Kind::Auth)),
    ("a limit at 80% of demand, no hint", Fault::Limit(Hint::Absent)),
    ("the same, exact hints", Fault::Limit(Hint::Exact)),
    ("the same, hints in whole seconds", Fault::Limit(Hint::WholeSeconds)),
    ("the same, by the minute", Fault::Limit(Hint::Window)),
    ("5% of attempts draw a hinted 429", Fault::StrayThrottles(0.05)),
];

#[derive(Parser)]
struct Args {
    /// Seeds the arrivals and the faults.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Switches on hedging, pacing and a limit on concurrency.
    #[arg(long)]
    prevent: bool,
    /// Runs only the cells whose description has all these words, and prints each one.
    words: Vec<String>,
}

struct Comparison {
    cell: Cell,
    bare: Figures,
    ours: Figures,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let wanted = |cell: &Cell| args.words.iter().all(|word| cell.to_string().contains(word));
    let results = compare(grid(args.prevent).into_iter().filter(wanted).collect(), args.seed);
    let missed = results.iter().filter(|it| !it.meets_targets()).count();
    for result in results.iter().filter(|it| !args.words.is_empty() || !it.meets_targets()) {
        println!("{}", result.describe());
    }
    summarise(&results);
    println!("\n{missed} of {} cells miss a target.", results.len());
    ExitCode::from(u8::from(missed > 0))
}

fn grid(prevents: bool) -> Vec<Cell> {
    let mut cells = Vec::new();
    for (_, fault) in FAULTS {
        for preset in [Preset::Search, Preset::New, Preset::Llm] {
            let in_time = |seconds: &f64| seconds * 1.25 < preset.timeout_seconds();
            for answer_seconds in [0.1, 1.0, 7.0, 30.0].into_iter().filter(in_time) {
                for rate in [0.2, 2.0, 10.0, 100.0] {
                    cells.extend([(false, false), (false, true), (true, false), (true, true)].map(
                        |(has_backup, looping)| Cell {
                            preset,
                            rate,
                            answer_seconds,
                            looping,
                            has_backup,
                            fault,
                            prevents,
                        },
                    ));
                }
            }
        }
    }
    cells
}

fn compare(cells: Vec<Cell>, seed: u64) -> Vec<Comparison> {
    let (cells, results) = (Mutex::new(cells.into_iter().enumerate()), Mutex::new(Vec::new()));
    let next = || cells.lock().expect("no panic").next();
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some((index, cell)) = next() {
                    let [bare, ours] = [false, true].map(|protected| cell.run(protected, seed));
                    results
                        .lock()
                        .expect("no panic")
                        .push((index, Comparison { cell, bare, ours }));
                }
            });
        }
    });
    let mut results = results.into_inner().expect("no panic");
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

impl Comparison {
    fn gain(&self) -> f64 {
        self.ours.answered - self.bare.answered
    }

    fn is_busy(&self) -> bool {
        self.cell.rate >= BUSY
    }

    fn meets_targets(&self) -> bool {
        let Self { cell, ours, .. } = self;
        let spares_the_dead = match cell.has_backup {
            true => ours.sent_while_down < 1.0,
            false => ours.sent_while_down < 10.0 && ours.seconds_to_fail <= 2.0,
        };
        let is_gentle = ours.requests_a_call <= MOST_REQUESTS_A_CALL
            && (cell.fault != TEN_MINUTES_DOWN || spares_the_dead);
        self.gain() >= -MOST_POINTS_LOST && (is_gentle || !self.is_busy())
    }

    fn describe(&self) -> String {
        let Self { cell, bare, ours } = self;
        format!(
            "{cell}: {:.1}% against {:.1}%, {:.2} requests a call, {:.1}% sent while down, \
             answers in {:.1} s, failures in {:.1} s",
            ours.answered,
            bare.answered,
            ours.requests_a_call,
            ours.sent_while_down,
            ours.seconds_to_answer,
            ours.seconds_to_fail,
        )
    }
}

fn summarise(results: &[Comparison]) {
    let mean = |values: Vec<f64>| values.iter().sum::<f64>() / values.len() as f64;
    let most = |values: Vec<f64>| values.into_iter().fold(f64::NAN, f64::max);
    let pick = |fault, wanted: &dyn Fn(&Comparison) -> bool, figure: fn(&Comparison) -> f64| {
        results.iter().filter(|it| it.cell.fault == fault && wanted(it)).map(figure).collect()
    };
    println!(
        "\n| The primary | no protection | alone | with a backup | worst cell, in points | \
         most requests a call when busy |\n|---|--:|--:|--:|--:|--:|"
    );
    for (name, fault) in FAULTS {
        println!(
            "| {name} | {:.1}% | {:.1}% | {:.1}% | {:+.1} | {:.2} |",
            mean(pick(fault, &|_| true, |it| it.bare.answered)),
            mean(pick(fault, &|it| !it.cell.has_backup, |it| it.ours.answered)),
            mean(pick(fault, &|it| it.cell.has_backup, |it| it.ours.answered)),
            -most(pick(fault, &|_| true, |it| -it.gain())),
            most(pick(fault, &Comparison::is_busy, |it| it.ours.requests_a_call)),
        );
    }
    let dead = |has_backup, figure| {
        most(pick(TEN_MINUTES_DOWN, &|it| it.is_busy() && it.cell.has_backup == has_backup, figure))
    };
    println!(
        "\nDead for ten minutes, a backend gets at most {:.1}% of a busy caller's calls if it is \
         alone, and {:.1}% beside a backup. Alone, the median failure takes at most {:.1} s.",
        dead(false, |it| it.ours.sent_while_down),
        dead(true, |it| it.ours.sent_while_down),
        dead(false, |it| it.ours.seconds_to_fail),
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slice_of_the_grid_meets_its_targets() {
        let in_slice = |cell: &Cell| {
            let is_even = FAULTS.iter().step_by(2).any(|(_, fault)| *fault == cell.fault);
            let (preset, answer_seconds, rate) = match (cell.looping, cell.has_backup) {
                (false, false) => (Preset::Llm, 7.0, BUSY),
                (true, false) if is_even => (Preset::Search, 1.0, 2.0),
                (false, true) if !is_even => (Preset::New, 0.1, 2.0),
                _ => return false,
            };
            (cell.preset, cell.answer_seconds, cell.rate) == (preset, answer_seconds, rate)
        };
        let results = compare(grid(false).into_iter().filter(in_slice).collect(), 7);
        assert_eq!(results.len(), 2 * FAULTS.len());
        for result in results {
            assert!(result.meets_targets(), "{}", result.describe());
            let retries_help = matches!(result.cell.fault, Fault::Errors(_) | Fault::Hangs(_));
            let halves_the_losses = result.gain() > (100.0 - result.bare.answered) / 2.0;
            assert!(halves_the_losses || !retries_help, "{}", result.describe());
        }
    }
}
