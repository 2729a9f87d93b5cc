//! Checkpoint stores that several machines can reach.

#[cfg(feature = "postgres")]
pub(crate) mod postgres;
pub(crate) mod redis;
mod replicas;

use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use tower_belay_agent::checkpoint::{CheckpointError, Ownership};

/// A lock that the server ties to a connection. It finishes when the connection is lost.
type Held = BoxFuture<'static, ()>;

/// Takes a run, and takes it again whenever a restart of the server has let it go.
async fn own<F>(
    run: &str,
    take: impl Fn() -> F + Send + 'static,
) -> Result<Ownership, CheckpointError>
where
    F: Future<Output = Result<Option<Held>, CheckpointError>> + Send,
{
    let pause = || sleep(Duration::from_millis(rand::random_range(20..150)));
    // A server needs a moment to notice that the last owner's connection has closed.
    for _ in 0..8 {
        let taken = take();
        if let Some(held) = taken.await? {
            let keep = async move {
                held.await;
                loop {
                    sleep(Duration::from_secs(1)).await;
                    let taken = take();
                    if let Ok(Some(held)) = taken.await {
                        held.await;
                    }
                }
            };
            return Ok(Box::new(AbortOnDropHandle::<()>::new(tokio::spawn(keep))));
        }
        pause().await;
    }
    Err(CheckpointError::Busy(run.into()))
}

fn millis(lease: Duration) -> i64 {
    lease.min(Duration::from_hours(24 * 365)).as_millis() as i64
}
