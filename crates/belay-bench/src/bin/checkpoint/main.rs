//! What a checkpointed step costs as the journal grows, and how much memory a streamed batch takes.

mod jobs;

use std::fs;

use anyhow::{Context, ensure};
use futures_util::stream;
use tokio::time::Instant;
use tower_belay::{Effect, Run};
use tower_belay_agent::Batch;
use tower_belay_agent::checkpoint::{Checkpoint, SqliteStore};

const ITEMS: u64 = 100_000;
const WINDOW: u64 = 5_000;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let (folder, run) = (tempfile::tempdir()?, Run::builder().build()?);
    let store = SqliteStore::open(folder.path().join("bench.db")).await?;
    let checkpoint = Checkpoint::open(store, "bench", &run).await?;

    let (mut window_began, mut micros) = (Instant::now(), Vec::new());
    let batch =
        Batch::new(Effect::Repeatable).concurrency(8).checkpoint(&checkpoint).forget_items();
    let batch = batch.on_progress(|progress| {
        if progress.counts.total.is_multiple_of(WINDOW) {
            micros.push(window_began.elapsed().as_secs_f64() * 1e6 / WINDOW as f64);
            window_began = Instant::now();
        }
    });
    // Ids in no order, as URLs are, so that writes land all over the index.
    let inputs = (0..ITEMS).map(|n| (format!("{:016x}", n.wrapping_mul(0x9e37_79b9_7f4a_7c15)), n));
    let report =
        batch.run(stream::iter(inputs), async |_| Ok("summary ".repeat(40).into())).await?;
    ensure!(
        report.counts.succeeded == ITEMS,
        "{}",
        report as tower_belay_agent::batch::BatchReport<String>
    );

    let [early, late] = [10_000, ITEMS].map(|steps| micros[(steps / WINDOW - 1) as usize]);
    println!(
        "step at 10,000:  {early:.0} µs\nstep at 100,000: {late:.0} µs ({:.2} times)",
        late / early
    );
    let status = fs::read_to_string("/proc/self/status").context("peak memory needs Linux")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no VmHWM")?;
    println!("peak memory:     {}", peak.trim());
    jobs::turns(folder.path()).await?;
    jobs::looking_for_work(folder.path()).await
}
