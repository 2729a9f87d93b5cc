//! Delivers notices off the call path. Each receiver has a queue of its own, so that one that
//! hangs holds up no other.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{mpsc, watch};
use tower::util::BoxCloneSyncService;
use tower::{ServiceBuilder, ServiceExt};
use tower_belay::{Effect, Failure, Kind, RetryLayer, RetryPolicy, TimeoutLayer};

use crate::meters::Meters;
use crate::{Notice, Receiver};

const QUEUE: usize = 256;
const TIMEOUT: Duration = Duration::from_secs(15);

type Courier = BoxCloneSyncService<Arc<Notice>, (), Failure>;

pub(crate) struct Outbox {
    routes: Vec<(Courier, mpsc::Sender<Arc<Notice>>)>,
    tally: Arc<Tally>,
}

struct Tally {
    pending: watch::Sender<usize>,
    lost: AtomicU64,
    meters: Meters,
}

impl Outbox {
    pub(crate) fn start(
        receivers: Vec<Arc<dyn Receiver>>,
        effect: &Effect,
        retry: &RetryPolicy,
        meters: Meters,
    ) -> Self {
        let tally =
            Arc::new(Tally { pending: watch::Sender::new(0), lost: AtomicU64::new(0), meters });
        let route = |receiver: Arc<dyn Receiver>| {
            let stack =
                ServiceBuilder::new().layer(RetryLayer::new(effect.clone()).policy(retry.clone()));
            let stack = stack.layer(TimeoutLayer::new(TIMEOUT));
            let courier =
                Courier::new(stack.service_fn(move |notice| attempt(receiver.clone(), notice)));
            let (sender, queue) = mpsc::channel(QUEUE);
            tokio::spawn(drain(queue, courier.clone(), tally.clone()));
            (courier, sender)
        };
        Self { routes: receivers.into_iter().map(route).collect(), tally }
    }

    pub(crate) fn queue(&self, notice: Notice) {
        let notice = Arc::new(notice);
        for (_, sender) in &self.routes {
            self.tally.pending.send_modify(|pending| *pending += 1);
            if sender.try_send(notice.clone()).is_err() {
                self.tally.end("dropped");
            }
        }
    }

    pub(crate) async fn post(&self, notice: Notice) -> Result<(), Failure> {
        let notice = Arc::new(notice);
        let posts =
            self.routes.iter().map(|(courier, _)| courier.clone().oneshot(notice.clone()).boxed());
        let results = futures_util::future::join_all(posts).await;
        let some_arrived = results.iter().any(Result::is_ok);
        // Posting again would repeat it for those that have it.
        results.into_iter().collect::<Result<(), _>>().map_err(|failure| match some_arrived {
            true => failure.with_delivery(tower_belay::Delivery::PossiblyExecuted),
            false => failure,
        })
    }

    pub(crate) async fn flush(&self, patience: Duration) -> bool {
        let mut pending = self.tally.pending.subscribe();
        tokio::time::timeout(patience, pending.wait_for(|pending| *pending == 0)).await.is_ok()
    }

    pub(crate) fn lost(&self) -> u64 {
        self.tally.lost.load(Relaxed)
    }
}

impl Tally {
    fn end(&self, outcome: &'static str) {
        self.meters.notice(outcome);
        self.lost.fetch_add(u64::from(outcome != "delivered"), Relaxed);
        self.pending.send_modify(|pending| *pending -= 1);
    }
}

async fn attempt(receiver: Arc<dyn Receiver>, notice: Arc<Notice>) -> Result<(), Failure> {
    let delivery = AssertUnwindSafe(async { receiver.deliver(&notice).await }).catch_unwind();
    delivery
        .await
        .unwrap_or_else(|_| Err(Failure::new(Kind::Unknown).with_message("the receiver panicked")))
}

async fn drain(mut queue: mpsc::Receiver<Arc<Notice>>, courier: Courier, tally: Arc<Tally>) {
    while let Some(notice) = queue.recv().await {
        let result = courier.clone().oneshot(notice).boxed().await;
        if let Err(failure) = &result {
            tracing::warn!("an alert was not delivered: {failure:#}");
        }
        tally.end(if result.is_ok() { "delivered" } else { "failed" });
    }
}
