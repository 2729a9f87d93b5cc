//! Kills a real process at seeded points, and resumes it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tower_belay_agent::Batch;
use tower_belay_agent::checkpoint::CheckpointError;

use crate::batch::numbers;
use crate::checkpoint::open;
use crate::*;

const FOLDER: &str = "BELAY_CRASH_FOLDER";
const ITEMS: u64 = 600;
const CONCURRENCY: usize = 4;
const KILLS: usize = 12;

fn effect(number: &u64) -> Effect {
    if number.is_multiple_of(2) { Effect::Once } else { Effect::Repeatable }
}

/// Each item's effect is a line in a file.
async fn work_in(folder: &Path, announce: bool) -> tower_belay_agent::batch::BatchReport<u64> {
    let checkpoint =
        open(&folder.join("a.db"), &unlimited()).await.expect("the last owner is dead");
    let effects =
        File::options().create(true).append(true).open(folder.join("effects")).expect("a file");
    let work = async |number: u64| {
        (&effects).write_all(format!("{number}\n").as_bytes())?;
        if announce {
            println!("effect");
        }
        Ok(number.into())
    };
    let batch =
        Batch::new(effect).concurrency(CONCURRENCY).checkpoint(&checkpoint).leave_unfinished();
    let report = batch.run(numbers(ITEMS), work).await.expect("valid settings");
    if announce {
        std::future::pending::<()>().await;
    }
    report
}

fn spawn(folder: &Path) -> Child {
    let mut command = Command::new(std::env::current_exe().expect("this program"));
    command.args(["--exact", "--nocapture", "crash::a_killed_process_resumes"]);
    command.env(FOLDER, folder).stdout(Stdio::piped()).spawn().expect("a child")
}

/// The test runs itself as the child.
#[tokio::test]
async fn a_killed_process_resumes() {
    if let Some(folder) = std::env::var_os(FOLDER) {
        work_in(folder.as_ref(), true).await;
    }
    let (folder, mut random) = (tempfile::tempdir().unwrap(), StdRng::seed_from_u64(16));
    for round in 0..KILLS {
        let mut child = spawn(folder.path());
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
        let effects = if round < 3 { 0 } else { random.random_range(1..15) };
        lines.by_ref().filter(|line| line.ends_with("effect")).take(effects).for_each(drop);
        std::thread::sleep(Duration::from_micros(
            random.random_range(0..if round < 3 { 15_000 } else { 500 }),
        ));
        child.kill().unwrap();
        child.wait().unwrap();
    }

    let report = work_in(folder.path(), false).await;
    let effects = fs::read_to_string(folder.path().join("effects")).unwrap();
    for (number, item) in (0..).zip(&report.items) {
        let times = effects.lines().filter(|line| *line == item.id()).count();
        match (effect(&number), item.status()) {
            (Effect::Once, Status::InDoubt) => assert!(times <= 1),
            (Effect::Once, status) => assert_eq!((status, times), (Status::Succeeded, 1)),
            (_, status) => {
                assert!(status == Status::Succeeded && item.value() == Some(&number) && times >= 1);
            }
        }
    }
    let harmed = effects.lines().count() as u64 + 2 * report.counts.in_doubt - ITEMS;
    assert!(report.counts.total == ITEMS && report.counts.resumed > 0);
    assert!(harmed <= (2 * KILLS * CONCURRENCY) as u64, "{harmed}");
}

#[tokio::test]
async fn a_live_owner_keeps_others_out_and_a_killed_one_does_not() {
    let folder = tempfile::tempdir().unwrap();
    let (mut child, path) = (spawn(folder.path()), folder.path().join("a.db"));
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
    lines.find(|line| line.ends_with("effect")).unwrap();

    let while_alive = open(&path, &unlimited()).await;
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(matches!(while_alive, Err(CheckpointError::Busy(_))), "{while_alive:?}");
    open(&path, &unlimited()).await.unwrap();
}
