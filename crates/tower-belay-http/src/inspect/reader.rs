use bytes::Bytes;
use http_body::Frame;
use tower_belay::{Failure, Kind};

use crate::model::{Report, Stage};

/// Follows one protocol through a body.
pub(super) trait Reader: Send + 'static {
    /// Takes a frame, or `None` at the body's end. The last one has been pulled dry.
    fn push(&mut self, frame: Option<Frame<Bytes>>);

    /// The next piece to pass on. It ends where the stage changes, so that no verdict depends on
    /// how the bytes arrive.
    fn pull(&mut self) -> Result<Option<Frame<Bytes>>, Failure>;

    fn stage(&self) -> Stage;

    /// How many pieces have been more than keep-alives, if the protocol can tell.
    fn steps(&self) -> Option<u64> {
        None
    }

    /// Whether the model has said that it is reasoning out of sight, so that silence is expected.
    fn is_thinking(&self) -> bool {
        false
    }

    fn report(&self) -> Report {
        Report::default()
    }

    /// Whether the answer is complete, and the count of its tokens may be just behind it.
    fn awaits_count(&self) -> bool {
        false
    }

    /// Adds what is known of the cost to a failure from outside the protocol.
    fn billed(&self, failure: Failure) -> Failure {
        failure
    }

    /// The id of its response in the background, and whether that is over.
    fn job(&self) -> Option<(&str, bool)> {
        None
    }

    /// The protocol's own way to end a committed response with `failure`, if it has one.
    fn error_frame(&self, _failure: &Failure) -> Option<Frame<Bytes>> {
        None
    }

    /// Whether a caller who stops reading has still had a good response.
    fn may_be_left(&self) -> bool {
        self.stage() >= Stage::Complete
    }
}

/// A body that we do not interpret.
#[derive(Default)]
pub(super) struct Opaque {
    frame: Option<Frame<Bytes>>,
    at_end: bool,
}

impl Reader for Opaque {
    fn push(&mut self, frame: Option<Frame<Bytes>>) {
        self.at_end = frame.is_none();
        self.frame = frame;
    }

    fn pull(&mut self) -> Result<Option<Frame<Bytes>>, Failure> {
        Ok(self.frame.take())
    }

    fn stage(&self) -> Stage {
        if self.at_end { Stage::Ended } else { Stage::Committed }
    }

    /// Many callers want only the status, and their probes must still close a breaker.
    fn may_be_left(&self) -> bool {
        true
    }
}

pub(super) fn too_large(what: &str, limit: usize, setting: &str) -> Failure {
    let message = format!("{what} is over {limit} bytes; `{setting}` raises the limit");
    Failure::new(Kind::Malformed).with_message(message)
}
