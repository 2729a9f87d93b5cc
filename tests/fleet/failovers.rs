//! Checkpoints through a server's restarts and failovers. `BELAY_ROUNDS` sets how many of each.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use futures_util::stream;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream, tcp};
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, JoinSet};
use tower_belay::{Effect, Failure, Meter, Outcome, Run, SpendLayer, Usage};
use tower_belay_agent::checkpoint::{Checkpoint, CheckpointError, StepError, Store};
use tower_belay_agent::{Batch, Status};
use tower_belay_fleet::PostgresStore;

use crate::*;

const ITEMS: u32 = 48;
const LAG: Duration = ms(500);

fn rounds() -> std::ops::Range<usize> {
    0..std::env::var("BELAY_ROUNDS").map_or(1, |it| it.parse().expect("a number"))
}

/// Passes connections on to a port, late. Dropping it loses whatever is on its way.
struct Wire(JoinHandle<()>, u16);

impl Wire {
    async fn new(own: u16, target: u16, lag: Duration) -> Self {
        let listener = TcpListener::bind(("127.0.0.1", own)).await.expect("a port");
        let port = listener.local_addr().expect("an address").port();
        let serve = async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                let Ok(server) = TcpStream::connect(("127.0.0.1", target)).await else { continue };
                let ((asks, hears), (says, is_asked)) = (client.into_split(), server.into_split());
                connections.spawn(pass(asks, is_asked, Duration::ZERO));
                connections.spawn(pass(says, hears, lag));
            }
        };
        Self(tokio::spawn(serve), port)
    }

    async fn cut(self) -> u16 {
        self.0.abort();
        _ = self.0.await;
        self.1
    }
}

async fn pass(mut from: tcp::OwnedReadHalf, mut to: tcp::OwnedWriteHalf, lag: Duration) {
    let (sender, mut receiver) = mpsc::unbounded_channel();
    let read = async move {
        let mut bytes = Vec::with_capacity(65_536);
        while let Ok(1..) = from.read_buf(&mut bytes).await {
            _ = sender.send((Instant::now() + lag, bytes.split_off(0)));
        }
    };
    let write = async move {
        while let Some((due, bytes)) = receiver.recv().await {
            tokio::time::sleep_until(due).await;
            _ = to.write_all(&bytes).await;
        }
    };
    tokio::join!(read, write);
}

#[derive(Clone, Default)]
struct Effects(Arc<Mutex<Vec<u32>>>);

impl Effects {
    async fn have(&self, item: u32) -> Result<Outcome<()>, Failure> {
        self.0.lock().expect("no panic").push(item);
        sleep(ms(30)).await;
        Ok(().into())
    }

    async fn reach(&self, count: usize) {
        eventually(async || self.0.lock().expect("no panic").len() >= count).await;
    }

    fn each_once(&self) -> HashSet<u32> {
        let all = self.0.lock().expect("no panic").clone();
        let distinct = HashSet::from_iter(all.iter().copied());
        assert_eq!(distinct.len(), all.len(), "an effect happened twice: {all:?}");
        distinct
    }
}

/// Two workers share a batch, and `fault` comes part of the way through. It gives the items in doubt.
async fn share_a_batch<S: Store>(
    stores: [S; 2],
    round: usize,
    fault: impl Future<Output: Send>,
) -> usize {
    let effects = &Effects::default();
    let work = async |store| {
        let checkpoint =
            Checkpoint::join(store, &format!("night {round}"), ms(4_000)).await.expect("a run");
        let batch = Batch::new(Effect::Once).concurrency(8).checkpoint(&checkpoint);
        let report = batch
            .run(stream::iter((0..ITEMS).map(|it| (it, it))), |it| effects.have(it))
            .await
            .expect("valid");
        assert_eq!(report.stopped, None);
        (report, checkpoint)
    };
    let [first, second] = stores.map(work);
    let (first, second, _after) =
        tokio::join!(first, second, async { (effects.reach(4 + round % 20).await, fault.await) });
    let (done, listed) = (effects.each_once(), first.1.in_doubt().await.expect("it is up"));
    for (one, other) in first.0.items.iter().zip(&second.0.items) {
        // A doubt ends if the worker that had the item saves its result after all.
        if [one.status(), other.status()].contains(&Status::Succeeded) {
            assert!(done.contains(&one.id().parse().expect("a number")));
        } else {
            assert!(
                one.status() == Status::InDoubt && listed.iter().any(|it| it == one.id()),
                "{one:?}"
            );
        }
    }
    println!("{} effects, and {} items in doubt", done.len(), listed.len());
    listed.len()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn redis_fails_over_to_a_replica_that_is_behind() {
    for round in rounds() {
        let (mut primary, replica) = (Redis::start().await, Redis::start().await);
        let (front, link) =
            (Wire::new(0, primary.port, ms(0)).await, Wire::new(0, primary.port, LAG).await);
        primary.ask::<()>(&["CONFIG", "SET", "repl-diskless-sync", "no"]).await.unwrap();
        replica.ask::<()>(&["CONFIG", "SET", "masterauth", servers::PASSWORD]).await.unwrap();
        replica.ask::<()>(&["REPLICAOF", "127.0.0.1", &link.1.to_string()]).await.unwrap();
        eventually(async || {
            replica.ask::<String>(&["INFO"]).await.is_ok_and(|it| it.contains("link_status:up"))
        })
        .await;

        let url = primary.url.replace(&primary.port.to_string(), &front.1.to_string());
        let stores = [join(&url).await.store(), join(&url).await.store()];
        let fail_over = async {
            link.cut().await;
            primary.kill();
            replica.ask::<()>(&["REPLICAOF", "NO", "ONE"]).await.unwrap();
            Wire::new(front.cut().await, replica.port, ms(0)).await
        };
        assert!(share_a_batch(stores, round, fail_over).await <= 16);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn postgres_fails_over_to_a_standby_that_is_behind() {
    for round in rounds() {
        let primary = Postgres::start();
        PostgresStore::connect(&primary.url).await.unwrap();
        let (front, link) =
            (Wire::new(0, primary.port, ms(0)).await, Wire::new(0, primary.port, LAG).await);
        let (standby, client) = (Postgres::standby(&primary, link.1), primary.client().await);
        let follows = "SELECT 1 FROM pg_stat_replication WHERE state = 'streaming' AND replay_lsn IS NOT NULL";
        eventually(async || !client.query(follows, &[]).await.unwrap().is_empty()).await;

        let url = primary
            .url
            .replace(&format!("localhost:{}", primary.port), &format!("127.0.0.1:{}", front.1));
        let stores = [
            PostgresStore::connect(&url).await.unwrap(),
            PostgresStore::connect(&url).await.unwrap(),
        ];
        let fail_over = async {
            link.cut().await;
            let port = front.cut().await;
            standby.control("promote");
            Wire::new(port, standby.port, ms(0)).await
        };
        assert!(share_a_batch(stores, round, fail_over).await <= 16);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn redis_restarts_empty() {
    let mut redis = Redis::start().await;
    for round in rounds() {
        let stores = [join(&redis.url).await.store(), join(&redis.url).await.store()];
        let restart = async {
            redis.kill();
            redis.restart().await;
        };
        assert!(share_a_batch(stores, round, restart).await > 0);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn postgres_restarts_and_a_second_process_opens_the_run() {
    let postgres = Postgres::start();
    for round in rounds() {
        let effects = &Effects::default();
        let own = async || {
            let (store, run) = (
                PostgresStore::connect(&postgres.url).await?,
                Run::builder().max_tokens(30).build().unwrap(),
            );
            let checkpoint = Checkpoint::open(store, &format!("job {round}"), &run).await?;
            let meter =
                Meter::tokens(|_: &u32| Usage::new(1, 0), |_: &Outcome<()>| Some(Usage::new(1, 0)));
            let paid = SpendLayer::new(meter).layer(tower::service_fn(|it| effects.have(it)));
            for item in 0..ITEMS {
                let work = paid.clone().oneshot(item);
                if let Err(StepError::Checkpoint(error)) =
                    checkpoint.step(&item.to_string(), &(), Effect::Once, work).await
                {
                    return Err(error);
                }
            }
            Ok(())
        };
        let second = async {
            effects.reach(1 + round % 20).await;
            postgres.control("restart");
            own().await
        };
        match tokio::join!(own(), second) {
            (Err(CheckpointError::Busy(_)), Ok(())) | (Ok(()), Err(CheckpointError::Busy(_))) => {}
            both => panic!("{both:?}"),
        }
        assert!((28..=30).contains(&effects.each_once().len()));
    }
}
