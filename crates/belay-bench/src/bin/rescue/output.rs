//! A hundred calls at once on one budget, with each of the limits on output that real agents send.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt, service_fn};
use tower_belay::spend::OutputLimit;
use tower_belay::{Effect, Failure, Meter, Run, Stack, Usage};

const CALLS: u64 = 100;
const INPUT: u64 = 200;
const LONGEST: u64 = 2_000;
/// What the calls use in all, on average.
const NEED: u64 = CALLS * (INPUT + LONGEST / 2);

#[derive(Clone, Copy)]
struct Ask {
    max_tokens: Option<u64>,
    /// What the model would write.
    length: u64,
    asked: Instant,
}

pub(crate) fn table(seeds: u64) -> anyhow::Result<()> {
    println!(
        "| budget | `max_tokens` | answered whole | cut | waited | % overspent | % used before a refusal |"
    );
    println!("|---|---|--:|--:|--:|--:|--:|");
    for (size, budget) in
        [("a quarter of their need", NEED / 4), ("100 times their need", NEED * 100)]
    {
        for max_tokens in [None, Some(128_000), Some(LONGEST)] {
            let trials = (0..seeds).map(|seed| {
                let runtime = tokio::runtime::Builder::new_current_thread()
                    .enable_time()
                    .start_paused(true)
                    .build()?;
                runtime.block_on(trial(budget, max_tokens, seed))
            });
            let trials = trials.collect::<anyhow::Result<Vec<_>>>()?;
            let cell = |(at, worse): (usize, fn(f64, f64) -> f64)| {
                let figures = || trials.iter().map(|it| it[at]);
                match figures().reduce(worse).filter(|it| it.is_finite()) {
                    Some(worst) => {
                        format!(" {:.0} ({worst:.0}) |", figures().sum::<f64>() / seeds as f64)
                    }
                    None => " none refused |".into(),
                }
            };
            let cells: String = [f64::min, f64::max, f64::max, f64::max, f64::min]
                .into_iter()
                .enumerate()
                .map(cell)
                .collect();
            println!(
                "| {size} | {} |{cells}",
                max_tokens.map_or("none".into(), |it| it.to_string())
            );
        }
    }
    Ok(())
}

async fn trial(budget: u64, max_tokens: Option<u64>, seed: u64) -> anyhow::Result<[f64; 5]> {
    let [billed, waited] = [(); 2].map(|()| Arc::new(AtomicU64::new(0)));
    let counts = (billed.clone(), waited.clone());
    let model = service_fn(move |ask: Ask| {
        let output = ask.length.min(ask.max_tokens.unwrap_or(u64::MAX));
        counts.0.fetch_add(INPUT + output, Relaxed);
        counts.1.fetch_add((!ask.asked.elapsed().is_zero()).into(), Relaxed);
        async move {
            sleep(Duration::from_millis(20 * output)).await;
            Ok::<_, Failure>(Usage::new(INPUT, output))
        }
    });
    let meter = Meter::tokens(
        |ask: &Ask| Usage::new(INPUT, ask.max_tokens.unwrap_or(1_024)),
        |it: &Usage| Some(*it),
    )
    .limit_output(
        |ask| Some(OutputLimit::new(ask.max_tokens)),
        |ask, tokens| ask.max_tokens = Some(tokens),
    );
    let model = Stack::llm(Effect::Repeatable).meter(meter).named("model").layer(model);

    let call = async |length| {
        let answer = model.clone().oneshot(Ask { max_tokens, length, asked: Instant::now() }).await;
        answer.map(|it| it.output() == length).map_err(|_| billed.load(Relaxed))
    };
    let (mut random, run) =
        (StdRng::seed_from_u64(seed), Run::builder().max_tokens(budget).build()?);
    let results =
        run.scope(join_all((0..CALLS).map(|_| call(random.random_range(1..=LONGEST))))).await;
    let count = |is_whole| results.iter().filter(|it| **it == Ok(is_whole)).count() as f64;
    let percent = |tokens: u64| tokens as f64 * 100.0 / budget as f64;
    let first_refusal = results.iter().filter_map(|it| it.err()).min();
    let overspent = percent(billed.load(Relaxed).saturating_sub(budget));
    Ok([
        count(true),
        count(false),
        waited.load(Relaxed) as f64,
        overspent,
        first_refusal.map_or(f64::INFINITY, percent),
    ])
}
