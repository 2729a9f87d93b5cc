//! What every store must do.

use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::{sleep, timeout};
use tower_belay::{Effect, Run};

use super::{Checkpoint, CheckpointError, Key, Row, Store, Write, awaiting_approval, delete, list};
use super::{Origin, Verdict, question_name};
use crate::ToolCall;

type Checked = Result<(), tower::BoxError>;

/// Checks an empty store against the contract of [`Store`]. Call it from a test, on a real clock.
///
/// # Panics
///
/// At the first thing that the store gets wrong.
pub async fn conformance(store: impl Store + Clone) -> Result<(), tower::BoxError> {
    assert!(store.runs().await?.is_empty(), "the suite needs an empty store");
    writes_are_compare_and_swap(&store).await?;
    rows_keep_any_text_and_come_back_in_pages(&store).await?;
    leases_run_out(&store).await?;
    a_run_has_one_owner(&store).await?;
    an_approval_is_listed_and_decided_once(&store).await?;
    a_run_resumes_until_it_is_finished(&store).await
}

fn write<'a>(run: &'a str, step: &'a str, replaces: u64, data: &'a str) -> Write<'a> {
    Write { key: Key { run, step }, replaces, data, lease: Duration::ZERO, durable: false }
}

async fn writes_are_compare_and_swap(store: &impl Store) -> Checked {
    let key = Key { run: "swap", step: "a" };
    assert!(!store.put(write("swap", "a", 1, "x")).await?, "replaced a row that is not there");
    assert_eq!(store.get(key).await?, None);
    for version in 0..2 {
        let racers = (0..8).map(|_| store.put(write("swap", "a", version, "x")));
        let winners = try_join_all(racers).await?.into_iter().filter(|won| *won).count();
        assert_eq!(winners, 1, "racing writers of version {version}");
    }
    assert_eq!(store.get(key).await?, Some(Row::new("a".into(), 2, "x".into(), false)));
    Ok(store.clear("swap").await?)
}

async fn rows_keep_any_text_and_come_back_in_pages(store: &impl Store) -> Checked {
    let (run, neighbour) = ("a:b", "a");
    let awkward = ["b:c", "B", "'; -- %_*{}\"\\\n", "blåbær 🫐", " "].map(String::from);
    let long = (0..800).map(|_| format!("{:08x}", rand::random::<u32>())).collect();
    let mut steps: Vec<_> = (0..600).map(|n| n.to_string()).chain(awkward).chain([long]).collect();
    for step in &steps {
        assert!(store.put(write(run, step, 0, step)).await?);
    }
    assert!(store.put(write(neighbour, "b:b:c", 0, &"large ".repeat(200_000))).await?);

    let mut seen: Vec<Row> = Vec::new();
    loop {
        let step = seen.last().map(|row| row.step.clone()).unwrap_or_default();
        match store.after(Key { run, step: &step }).await? {
            page if page.is_empty() => break,
            page => seen.extend(page),
        }
        assert!(seen.len() <= steps.len(), "pages overlap, or hold another run's rows");
    }
    assert!(seen.iter().all(|row| row.step == row.data));
    let mut seen: Vec<_> = seen.into_iter().map(|row| row.step).collect();
    seen.sort();
    steps.sort();
    assert_eq!(seen, steps);

    store.clear(run).await?;
    assert_eq!(store.runs().await?, [neighbour]);
    let large = store.get(Key { run: neighbour, step: "b:b:c" }).await?;
    assert_eq!(large.map(|row| row.data.len()), Some(1_200_000));
    Ok(store.clear(neighbour).await?)
}

async fn leases_run_out(store: &impl Store) -> Checked {
    let leased = async || {
        Ok::<_, CheckpointError>(
            store.get(Key { run: "lease", step: "a" }).await?.map(|it| it.leased),
        )
    };
    store.put(Write { lease: Duration::from_secs(600), ..write("lease", "a", 0, "") }).await?;
    assert_eq!(leased().await?, Some(true));
    store.put(Write { lease: Duration::from_millis(20), ..write("lease", "a", 1, "") }).await?;
    sleep(Duration::from_millis(60)).await;
    assert_eq!(leased().await?, Some(false));
    Ok(store.clear("lease").await?)
}

async fn a_run_has_one_owner(store: &impl Store) -> Checked {
    let owner = store.own("owned").await?;
    assert!(matches!(store.own("owned").await, Err(CheckpointError::Busy(_))));
    assert!(matches!(delete(store, "owned").await, Err(CheckpointError::Busy(_))));
    store.own("another").await?;
    drop(owner);
    Ok(delete(store, "owned").await?)
}

async fn an_approval_is_listed_and_decided_once(store: &(impl Store + Clone)) -> Checked {
    let call = ToolCall::new("1", "refund", "{}");
    let ask = async || {
        let checkpoint =
            Checkpoint::open(store.clone(), "paused", &Run::builder().build()?).await?;
        let step = question_name("turn", "digest");
        checkpoint.ask(&step, &call, Origin::default(), None).await?;
        Ok::<_, tower::BoxError>(match checkpoint.verdict(&step).await? {
            Verdict::Decided(decision) => Some(decision.note),
            Verdict::NotAsked | Verdict::Pending | Verdict::Spent => None,
        })
    };
    assert_eq!(ask().await?, None);
    let waiting = awaiting_approval(store).await?;
    assert_eq!(waiting.iter().map(|it| &it.call).collect::<Vec<_>>(), [&call]);
    waiting[0].approve(store, "yes").await?;
    assert!(waiting[0].reject(store, "no").await.is_err(), "a decision was overwritten");
    assert_eq!(ask().await?.as_deref(), Some("yes"));
    Ok(delete(store, "paused").await?)
}

async fn a_run_resumes_until_it_is_finished(store: &(impl Store + Clone)) -> Checked {
    for (fresh, expected, finishes) in [(1, 1, false), (2, 1, true), (3, 3, false)] {
        let checkpoint = Checkpoint::open(store.clone(), "night", &Run::builder().build()?).await?;
        let step = checkpoint.step("a", "input", Effect::Once, async { Ok(fresh.into()) });
        assert_eq!(timeout(Duration::from_secs(30), step).await??.value, expected as u8);
        if finishes {
            checkpoint.finish().await?;
        }
        let runs: Vec<_> =
            list(store).await?.into_iter().map(|it| (it.name, it.finished)).collect();
        assert_eq!(runs, [("night".to_owned(), finishes)]);
    }
    delete(store, "night").await?;
    assert!(list(store).await?.is_empty());
    Ok(())
}
