//! Checks the library's promises on random programs, on the paused clock.
//!
//! Each seed draws one program with its faults. A broken promise prints the seed and the program.

mod agents;
mod assemble;
mod backend;
mod checks;
mod draw;
mod foreign;
#[path = "../../../../../examples/own_layer/layer.rs"]
mod own_layer;
mod program;
mod simulate;
mod world;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
struct Args {
    /// The first program's seed. Each later program has the next number.
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many programs to run.
    #[arg(long, default_value_t = 10_000)]
    count: u64,
    /// Also prints what happened in a program that fails.
    #[arg(long)]
    trace: bool,
    /// Runs agents with checkpoints, in place of stacks of layers.
    #[arg(long)]
    agents: bool,
}

fn main() -> ExitCode {
    let Args { seed: first, count, trace, agents } = Args::parse();
    for seed in (0..count).map(|offset| first.wrapping_add(offset)) {
        let kept = if agents { check_agent(seed) } else { check_layers(seed, trace) };
        if let Err(report) = kept {
            println!("seed {seed}: {report}");
            return ExitCode::FAILURE;
        }
    }
    println!("{count} programs from seed {first} keep every promise");
    ExitCode::SUCCESS
}

fn check_layers(seed: u64, with_trace: bool) -> Result<(), String> {
    let program = draw::program(seed);
    simulate::check(&program).map(drop).map_err(|broken| {
        let trace = if with_trace { broken.trace.join("\n") } else { String::new() };
        format!("{}\n\n{program}\n{trace}", broken.promise)
    })
}

fn check_agent(seed: u64) -> Result<(), String> {
    let job = agents::Job::draw(seed);
    agents::check(&job).map(drop).map_err(|broken| format!("{broken}\n\n{job:?}"))
}

#[test]
fn a_slice_of_programs_keeps_every_promise_and_has_rivals_and_waits_among_them() {
    let (mut with_rivals, mut with_waits) = (0, 0);
    for seed in 0..2_000 {
        let program = draw::program(seed);
        let trace = simulate::check(&program)
            .unwrap_or_else(|it| panic!("seed {seed}: {}\n\n{program}", it.promise));
        let has = |event: &str| trace.iter().any(|line| line.contains(event));
        let has_fallback = program.to_string().contains("Fallback");
        with_rivals += u32::from(has("hedged") && !has_fallback);
        with_waits += u32::from(has("turned_away") && has("half_opened") && program.is_warm);
    }
    assert!(with_rivals >= 5 && with_waits >= 10, "{with_rivals} and {with_waits}");
}

#[test]
fn a_layer_that_gave_up_on_one_of_two_racing_attempts_is_not_started_again() {
    for seed in [83_979, 276_325] {
        let program = draw::program(seed);
        assert_eq!(simulate::check(&program).err().map(|it| it.promise), None, "{program}");
    }
}

#[test]
fn a_slice_of_agents_keeps_every_promise_and_has_effects() {
    let effects = (0..200)
        .chain([
            373, 779, 1_297, 1_615, 3_841, 9_208, 22_676, 24_241, 29_239, 60_085, 80_269, 254_322,
            283_849, 449_001, 542_483, 572_270, 700_651, 737_814, 779_131, 7_102_914,
        ])
        .map(|seed| {
            let job = agents::Job::draw(seed);
            agents::check(&job).unwrap_or_else(|it| panic!("{job:?}: {it}"))
        });
    assert!(effects.sum::<usize>() > 200);
}

#[test]
fn programs_that_have_shown_a_fault_keep_every_promise() {
    for (seed, fault) in [
        (610_375, "rivals that are refused at once spin"),
        (9_996_309, "a pool that gives way each time that it is asked again spins"),
        (10_219_578, "a breaker that sees only rivals lets none in after its outage"),
        (20_231_751, "calls that wait for a pool under a default spin"),
        (50_544_515, "a backend that gives way during a repair gets its rounds anew"),
    ] {
        assert_eq!(check_layers(seed, false), Ok(()), "{fault}");
    }
}

#[test]
fn doubt_about_a_task_that_was_left_behind_breaks_no_promise() {
    for seed in [20_452_566, 41_968_972, 61_051_489, 71_346_579] {
        assert_eq!(check_layers(seed, false), Ok(()), "{seed}");
    }
}
