use tower::BoxError;
use tower_belay::{Failure, Kind};

/// Why a checkpoint cannot be used. Nothing that was saved before is lost.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CheckpointError {
    /// Another owner has the run of this name, or has taken it over.
    #[error("the run {0:?} is in use by another process; wait for it to end, or use another name")]
    Busy(String),
    /// The store is not what this library wrote.
    #[error(
        "the checkpoint is damaged, and has been left as it is: {0}; restore it or move it away"
    )]
    Damaged(String),
    /// The store has this version of the format, from a later release.
    #[error("the checkpoint has format version {0}, from a newer release; upgrade to open it")]
    Newer(u64),
    /// A name, an input or a result does not suit the checkpoint.
    #[error("{0}")]
    Unsuitable(String),
    /// The store cannot be reached just now. This is retried for a minute before you see it.
    #[error("the checkpoint store is unavailable")]
    Unavailable(#[source] BoxError),
    /// The store refused, as when its disk is full or a password is wrong.
    #[error("the checkpoint store failed")]
    Store(#[source] BoxError),
}

/// Why [`Checkpoint::step`](super::Checkpoint::step) gave no answer.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StepError {
    /// The work failed, or is in doubt.
    #[error(transparent)]
    Failed(#[from] Failure),
    /// The checkpoint failed.
    #[error(transparent)]
    Checkpoint(#[from] CheckpointError),
}

/// So that `?` works inside a batch's item.
impl From<CheckpointError> for Failure {
    fn from(error: CheckpointError) -> Self {
        Self::new(Kind::Unknown).with_source(error)
    }
}

impl From<StepError> for Failure {
    fn from(error: StepError) -> Self {
        match error {
            StepError::Failed(failure) => failure,
            StepError::Checkpoint(error) => error.into(),
        }
    }
}

pub(super) fn unsuitable(why: String) -> CheckpointError {
    CheckpointError::Unsuitable(why)
}
