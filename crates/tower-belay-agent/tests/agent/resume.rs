use futures_util::stream;
use tempfile::TempDir;
use tower_belay::FallbackLayer;
use tower_belay_agent::Batch;
use tower_belay_agent::checkpoint::{Checkpoint, CheckpointError, SqliteStore, StepError};

use crate::batch::{numbers, statuses};
use crate::*;

struct Disk(TempDir);

impl Disk {
    fn new() -> Self {
        Self(tempfile::tempdir().expect("a folder"))
    }

    async fn open(&self, run: &Run) -> Checkpoint {
        crate::checkpoint::open(&self.0.path().join("a.db"), run).await.expect("a checkpoint")
    }

    /// One step in a process of its own, as it were.
    async fn step(
        &self,
        input: u8,
        effect: Effect,
        work: impl Future<Output = Result<Outcome<u64>, Failure>>,
    ) -> Result<Outcome<u64>, StepError> {
        self.open(&unlimited()).await.step("a", &input, effect, work).await
    }

    /// Begins a step, and drops everything in the middle of its work.
    async fn crash_in(&self, effect: Effect) {
        let (begun, has_begun) = tokio::sync::oneshot::channel();
        let work = async {
            _ = begun.send(());
            std::future::pending().await
        };
        tokio::select! {
            _ = self.step(0, effect, work) => panic!("the work never ends"),
            _ = has_begun => {}
        }
    }
}

async fn gives(value: u64) -> Result<Outcome<u64>, Failure> {
    Ok(value.into())
}

fn is_in_doubt<T>(result: &Result<T, StepError>) -> bool {
    matches!(result, Err(StepError::Failed(failure)) if failure.is_in_doubt())
}

#[tokio::test]
async fn an_answer_keeps_its_label_and_a_changed_input_or_a_default_is_redone() {
    let (disk, down) = (Disk::new(), Script::new([Step::fail(Kind::Auth)]));
    let chain = FallbackLayer::new(Effect::Once, "main").or_default(|_, _| 0);
    let rescued = chain.clone().then("spare", Script::new([Step::ok(1)])).layer(down.clone());

    disk.step(0, Effect::Once, chain.layer(down).oneshot(())).await.unwrap();
    assert_eq!(disk.step(0, Effect::Once, rescued.oneshot(())).await.unwrap().value, 1);
    let Outcome { value, provenance, .. } = disk.step(0, Effect::Once, gives(2)).await.unwrap();
    assert_eq!(
        (value, provenance.source(), provenance.passed_over()[0].kind()),
        (1, "spare", Kind::Auth)
    );
    assert_eq!(disk.step(1, Effect::Repeatable, gives(3)).await.unwrap().value, 3);
}

#[tokio::test]
async fn a_saved_result_of_another_type_is_an_error() {
    let disk = Disk::new();
    disk.step(0, Effect::Once, gives(1)).await.unwrap();
    let checkpoint = disk.open(&unlimited()).await;
    let error = checkpoint.step("a", &0, Effect::Once, async { Ok(String::new().into()) }).await;
    assert!(
        error
            .map(|it: Outcome<String>| it.value)
            .unwrap_err()
            .to_string()
            .contains("does not fit its type")
    );
}

#[tokio::test]
async fn a_once_step_that_was_cut_off_is_in_doubt_until_it_is_resolved() {
    for (resolution, expected) in [(Some(5), 5), (None, 9)] {
        let disk = Disk::new();
        disk.crash_in(Effect::Once).await;
        for input in [0, 1] {
            assert!(is_in_doubt(&disk.step(input, Effect::Once, gives(1)).await));
        }
        let checkpoint = disk.open(&unlimited()).await;
        assert_eq!(checkpoint.in_doubt().await.unwrap(), ["a"]);
        checkpoint.resolve("a", resolution).await.unwrap();
        assert!(matches!(
            checkpoint.resolve("a", resolution).await,
            Err(CheckpointError::Unsuitable(_))
        ));
        assert_eq!(checkpoint.step("a", &0, Effect::Once, gives(9)).await.unwrap().value, expected);
    }
}

#[tokio::test]
async fn a_failed_once_step_is_redone_only_if_it_cannot_have_run() {
    for (kind, in_doubt) in [(Kind::RateLimited, false), (Kind::Timeout, true)] {
        let disk = Disk::new();
        disk.step(0, Effect::Once, async { Err(kind.into()) }).await.unwrap_err();
        assert_eq!(is_in_doubt(&disk.step(0, Effect::Once, gives(1)).await), in_doubt);
    }
}

#[tokio::test]
async fn a_keyed_step_keeps_its_key_until_its_input_changes() {
    let disk = Disk::new();
    disk.crash_in(Effect::keyed("1")).await;
    let key = async || gives(Checkpoint::key().unwrap().parse().unwrap()).await;
    assert_eq!(disk.step(0, Effect::keyed("2"), key()).await.unwrap().value, 1);
    assert_eq!(disk.step(1, Effect::keyed("3"), key()).await.unwrap().value, 3);
}

#[tokio::test(start_paused = true)]
async fn spending_is_restored_once_even_for_nested_and_failed_steps() {
    let (disk, run) = (Disk::new(), unlimited());
    let checkpoint = disk.open(&run).await;
    run.scope(spend(1)).await.unwrap();
    let outer = async {
        checkpoint.step("inner", "", Effect::Repeatable, spend(30)).await.unwrap();
        spend(50).await.and(Err::<Outcome<u64>, _>(Kind::Malformed.into()))
    };
    checkpoint.step("outer", "", Effect::Repeatable, outer).await.unwrap_err();
    drop(checkpoint);

    for _ in 0..2 {
        let tenant = tower_belay::Budget::builder().build().unwrap();
        let run = Run::builder().within(&tenant).build().unwrap();
        disk.open(&run).await.step("outer", "", Effect::Repeatable, gives(0)).await.unwrap();
        assert_eq!((run.budget().spent(Limit::Tokens), tenant.spent(Limit::Tokens)), (81, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_resumes_after_a_spent_budget_and_starts_afresh_once_finished() {
    let disk = Disk::new();
    // Each run's limit, and then its succeeded, resumed and tokens.
    for (limit, expected) in
        [(60, (5, 0, 50)), (60, (5, 5, 50)), (999, (20, 5, 200)), (999, (20, 0, 200))]
    {
        let run = Run::builder().max_tokens(limit).build().unwrap();
        let batch = Batch::new(Effect::Repeatable).checkpoint(&disk.open(&run).await);
        let report = run.scope(batch.run(numbers(20), |_| spend(10))).await.unwrap();
        assert_eq!(
            (report.counts.succeeded, report.counts.resumed, report.spent[&Limit::Tokens]),
            expected
        );
        assert_eq!(report.counts.total, 20);
    }
}

#[tokio::test(start_paused = true)]
async fn an_id_that_comes_twice_is_done_once_and_then_fails() {
    let (disk, backend) = (Disk::new(), Script::new([Step::ok(1).after(secs(1))]));
    let work = async |number: u64| backend.clone().oneshot(number).await.map(Outcome::from);
    let batch = Batch::new(Effect::Once).checkpoint(&disk.open(&unlimited()).await);
    let report = batch.run(stream::iter([("a", 1), ("a", 1)]), work).await.unwrap();
    assert_eq!((statuses(&report), backend.calls()), (vec![Status::Succeeded, Status::Failed], 1));
}

#[tokio::test]
async fn workers_that_share_a_run_do_each_item_once() {
    let (disk, backend) = (
        Disk::new(),
        Script::from_fn(|n: &u64| match n {
            7 => Step::fail(Kind::InvalidRequest),
            _ => Step::ok(*n).after(secs(1) / 100),
        }),
    );
    let worker = async || {
        let store = SqliteStore::open(disk.0.path().join("a.db")).await.unwrap();
        let checkpoint = Checkpoint::join(store, "night", secs(30)).await.unwrap();
        let work = async |number| backend.clone().oneshot(number).await.map(Outcome::from);
        Batch::new(Effect::Once)
            .checkpoint(&checkpoint)
            .run(numbers(30), work)
            .await
            .unwrap()
            .counts
    };
    let (first, second) = tokio::join!(worker(), worker());
    assert_eq!((first.succeeded, second.succeeded, first.resumed + second.resumed), (29, 29, 30));
    assert_eq!((worker().await.resumed, backend.calls()), (30, 30));
}

#[tokio::test]
async fn a_default_does_not_hide_that_a_once_step_may_have_run() {
    let chain = FallbackLayer::new(Effect::Repeatable, "main").or_default(|_, _| 0);
    let work = chain.layer(Script::new([Step::fail(Kind::Timeout)])).oneshot(());
    assert!(is_in_doubt(&Disk::new().step(0, Effect::Once, work).await));
}

#[tokio::test]
async fn an_item_that_cannot_be_journalled_fails_alone() {
    let disk = Disk::new();
    let batch = Batch::new(Effect::Once).checkpoint(&disk.open(&unlimited()).await);
    let report = batch.run(stream::iter([("", 1), ("b", 2)]), gives).await.unwrap();
    assert_eq!(statuses(&report), [Status::Failed, Status::Succeeded]);
}
