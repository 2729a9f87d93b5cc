//! A store that behaves as a database server may.

use std::sync::{Arc, Mutex};

use tower_belay_agent::checkpoint::{
    Checkpoint, CheckpointError, Key, MemoryStore, Ownership, Pending, Row, StepError, Store, Write,
};

use crate::*;

/// A write takes a millisecond, so that something else can come between any two.
#[derive(Clone, Default)]
pub(crate) struct Server {
    rows: MemoryStore,
    has_lost_its_locks: bool,
    /// The step of each write that had to be durable.
    durable: Arc<Mutex<Vec<String>>>,
}

impl Store for Server {
    fn own<'a>(&'a self, run: &'a str) -> Pending<'a, Ownership> {
        match self.has_lost_its_locks {
            true => Box::pin(async { Ok(Box::new(()) as Ownership) }),
            false => self.rows.own(run),
        }
    }

    fn get<'a>(&'a self, key: Key<'a>) -> Pending<'a, Option<Row>> {
        self.rows.get(key)
    }

    fn put<'a>(&'a self, write: Write<'a>) -> Pending<'a, bool> {
        self.durable.lock().expect("no panic").extend(write.durable.then(|| write.key.step.into()));
        let pause = u64::from(!write.key.step.starts_with("approval/"));
        Box::pin(async move {
            tokio::time::sleep(Duration::from_millis(pause)).await;
            self.rows.put(write).await
        })
    }

    fn after<'a>(&'a self, key: Key<'a>) -> Pending<'a, Vec<Row>> {
        self.rows.after(key)
    }

    fn runs(&self) -> Pending<'_, Vec<String>> {
        self.rows.runs()
    }

    fn clear<'a>(&'a self, run: &'a str) -> Pending<'a, ()> {
        self.rows.clear(run)
    }
}

#[tokio::test(start_paused = true)]
async fn the_start_of_an_effect_is_durable_before_it_runs() {
    let store = Server::default();
    let checkpoint = Checkpoint::open(store.clone(), "run", &unlimited()).await.unwrap();
    for (name, effect, is_durable) in [
        ("pay", Effect::Once, true),
        ("charge", Effect::keyed("k"), true),
        ("read", Effect::Repeatable, false),
    ] {
        let work = async { Ok(store.durable.lock().unwrap().contains(&name.to_owned()).into()) };
        assert_eq!(
            checkpoint.step::<bool>(name, "", effect, work).await.unwrap().value,
            is_durable
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_owner_that_has_lost_its_lock_stays_out_of_a_run_that_has_begun_afresh() {
    let store = Server { has_lost_its_locks: true, ..Server::default() };
    let open = async || Checkpoint::open(store.clone(), "run", &unlimited()).await.unwrap();
    let old = open().await;
    open().await.finish().await.unwrap();
    let _new = open().await;
    let refused = old.step::<()>("pay", "", Effect::Once, async { panic!("it ran") }).await;
    assert!(matches!(refused, Err(StepError::Checkpoint(CheckpointError::Busy(_)))));
}
