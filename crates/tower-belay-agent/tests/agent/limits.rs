//! A run's limits hold inside a step, inside another run, and across resumes.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::time::{Instant, advance};
use tower_belay_agent::Turn;
use tower_belay_agent::checkpoint::{
    Checkpoint, Key, MemoryStore, Ownership, Pending, Row, SqliteStore, Store, Write,
};

use crate::durable::store;
use crate::effects::{refund, shop};
use crate::*;

/// Opens the checkpoint for one turn.
async fn pay(
    toolbox: &Toolbox,
    store: &SqliteStore,
    run: &Run,
    turn: u32,
    dollars: u32,
) -> ToolResult {
    let checkpoint = Checkpoint::open(store.clone(), "run", run).await.expect("no other owner");
    match toolbox.turn_in(&checkpoint, &turn.to_string(), [refund("A", dollars)]).await {
        Ok(Turn::Done(mut results)) => results.remove(0),
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn reopening_with_the_same_run_counts_nothing_twice() {
    let ((toolbox, _), (store, _folder)) = (shop(Step::ok("paid"), |it| it), store().await);
    let (same, other) = (Run::agent().build().unwrap(), unlimited());
    for turn in 0..10 {
        pay(&toolbox, &store, if turn == 5 { &other } else { &same }, turn, turn).await;
    }
    assert_eq!([Limit::Calls, Limit::Repeats].map(|it| same.budget().spent(it)), [10, 0]);
}

#[tokio::test]
async fn the_checkpoints_run_and_the_one_around_it_are_both_charged() {
    let ((toolbox, _), (store, _folder)) = (shop(Step::ok("paid"), |it| it), store().await);
    let (own, outer) = (Run::builder().max_calls(1).max_tokens(25).build().unwrap(), unlimited());
    for (turn, limit) in [(0, None), (1, Some(Limit::Calls))] {
        assert_eq!(outer.scope(pay(&toolbox, &store, &own, turn, 5 + turn)).await.limit(), limit);
    }
    let checkpoint = Checkpoint::open(store, "run", &own).await.unwrap();
    for (name, fits) in [("a", true), ("b", false)] {
        assert_eq!(
            outer.scope(checkpoint.step(name, &(), Effect::Repeatable, spend(10))).await.is_ok(),
            fits
        );
    }
    assert_eq!([Limit::Calls, Limit::Tokens].map(|it| outer.budget().spent(it)), [1, 10]);
}

#[tokio::test]
async fn a_loop_is_found_across_resumes_and_failures_leave_one_more_try() {
    for (step, dollars, limit, calls) in [
        (Step::ok("paid"), 0, Limit::Repeats, 4),
        (Step::fail(Kind::InvalidRequest), 1, Limit::FailuresInARow, 8),
    ] {
        let ((toolbox, bank), (store, _folder)) = (shop(step, |it| it), store().await);
        let run = || Run::agent().build().unwrap();
        for turn in 0..7 {
            pay(&toolbox, &store, &run(), turn, turn * dollars).await;
        }
        let last = run();
        pay(&toolbox, &store, &last, 7, 7 * dollars).await;
        assert_eq!(
            (pay(&toolbox, &store, &last, 8, 8 * dollars).await.limit(), bank.calls()),
            (Some(limit), calls)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_time_that_a_run_has_worked_is_restored_and_the_time_between_is_not() {
    let (store, _folder) = store().await;
    for (name, left) in [("a", 60), ("b", 35), ("c", 10), ("d", 0)] {
        let run = Run::builder().max_time(secs(60)).build().unwrap();
        let inner = Run::builder().within(run.budget()).build().unwrap();
        let checkpoint = Checkpoint::open(store.clone(), "run", &run).await.unwrap();
        assert_eq!(inner.deadline(), Some(Instant::now() + secs(left)));
        let work = async {
            advance(secs(25)).await;
            Ok(().into())
        };
        assert_eq!(checkpoint.step(name, &(), Effect::Once, work).await.is_ok(), left > 0);
        advance(secs(3_600)).await;
    }
}

struct Counted(MemoryStore, Arc<AtomicUsize>);

impl Counted {
    fn read(&self) -> &MemoryStore {
        self.1.fetch_add(1, Relaxed);
        &self.0
    }
}

impl Store for Counted {
    fn own<'a>(&'a self, run: &'a str) -> Pending<'a, Ownership> {
        self.0.own(run)
    }

    fn get<'a>(&'a self, key: Key<'a>) -> Pending<'a, Option<Row>> {
        self.read().get(key)
    }

    fn put<'a>(&'a self, write: Write<'a>) -> Pending<'a, bool> {
        self.0.put(write)
    }

    fn after<'a>(&'a self, key: Key<'a>) -> Pending<'a, Vec<Row>> {
        self.read().after(key)
    }

    fn runs(&self) -> Pending<'_, Vec<String>> {
        self.0.runs()
    }

    fn clear<'a>(&'a self, run: &'a str) -> Pending<'a, ()> {
        self.0.clear(run)
    }
}

#[tokio::test(start_paused = true)]
async fn the_same_effect_takes_as_many_reads_in_its_fortieth_turn_as_in_its_fifth() {
    let ((toolbox, bank), store, reads) =
        (shop(Step::ok("paid"), |it| it), MemoryStore::new(), Arc::default());
    let checkpoint =
        Checkpoint::open(Counted(store, Arc::clone(&reads)), "run", &unlimited()).await.unwrap();
    let mut counts = Vec::new();
    for turn in 0..40 {
        toolbox.turn_in(&checkpoint, &turn.to_string(), [refund("A", 5)]).await.unwrap();
        counts.push(reads.swap(0, Relaxed));
    }
    assert_eq!((counts[39], bank.calls()), (counts[4], 40));
}
