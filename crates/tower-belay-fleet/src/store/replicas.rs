//! Holds a durable write back until a replica has it, so that a failover cannot lose it.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;
use tower_belay_agent::checkpoint::CheckpointError;

/// How long a write waits for a replica. One that has gone may yet be promoted, so it is waited for too.
const PATIENCE: Duration = Duration::from_secs(30);

/// The server that last had replicas, and when.
#[derive(Default)]
pub(super) struct Replicas(Mutex<Option<(String, Instant)>>);

/// What a server says of itself as it takes a write.
pub(super) struct Primary {
    /// It changes when the server restarts, or another takes its place.
    pub(super) id: String,
    pub(super) has_replicas: bool,
}

impl Replicas {
    /// How long to wait for a replica of `primary`, if at all.
    pub(super) fn patience(&self, primary: &Primary) -> Option<Patience> {
        let mut latest = self.0.lock().expect("no holder panics");
        if primary.has_replicas {
            *latest = Some((primary.id.clone(), Instant::now()));
        }
        let (_, seen) =
            latest.as_ref().filter(|(id, seen)| *id == primary.id && seen.elapsed() < PATIENCE)?;
        Some(Patience { until: *seen + PATIENCE, insists: primary.has_replicas })
    }
}

pub(super) struct Patience {
    until: Instant,
    insists: bool,
}

impl Patience {
    /// Whether to ask again. If a replica is there and has not answered, the write is an error.
    pub(super) fn lasts(&self) -> Result<bool, CheckpointError> {
        match Instant::now() < self.until {
            false if self.insists => {
                Err(CheckpointError::Unavailable("no replica has acknowledged a write".into()))
            }
            lasts => Ok(lasts),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_replica_that_has_gone_is_waited_for_but_not_after_a_failover() {
        let (replicas, primary) =
            (Replicas::default(), |id: &str, has_replicas| Primary { id: id.into(), has_replicas });
        assert!(replicas.patience(&primary("old", false)).is_none());
        let present = replicas.patience(&primary("old", true)).unwrap();
        tokio::time::sleep(Duration::from_secs(29)).await;
        let gone = replicas.patience(&primary("old", false)).unwrap();
        assert!(gone.lasts().unwrap() && replicas.patience(&primary("new", false)).is_none());
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert!(!gone.lasts().unwrap() && present.lasts().is_err());
    }
}
