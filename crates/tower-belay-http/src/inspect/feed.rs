//! The one body wrapper: it holds a response until it commits, enforces the idle timeout, and
//! settles the breaker and the budget exactly once.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body::Frame;
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout};
use tower_belay::{Delivery, Failure, Kind, Kinds, Run, Settlement};

use crate::body::data_length;
use crate::{Body, Report, events};

/// How far a response has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    /// Nothing that matters has come, so another attempt could replace it unseen.
    Opening,
    Committed,
    /// The answer is whole. If the connection fails now, nothing is lost.
    Complete,
    /// The protocol's last event has come.
    Ended,
}

/// Follows one protocol through a body.
pub(crate) trait Reader: Send + 'static {
    /// Takes a frame, or `None` at the body's end.
    fn push(&mut self, frame: Option<Frame<Bytes>>);

    /// The next piece to pass on. One at a time, so that no verdict depends on how bytes arrive.
    fn pull(&mut self) -> Result<Option<Frame<Bytes>>, Failure>;

    fn stage(&self) -> Stage;

    fn report(&self) -> Report {
        Report::default()
    }

    /// Adds what is known of the cost to a failure from outside the protocol.
    fn billed(&self, failure: Failure) -> Failure {
        failure
    }

    /// The protocol's own way to end a committed response with `failure`, if it has one. The reader
    /// has then [ended](Stage::Ended).
    fn last_words(&mut self, _failure: &Failure) -> Option<Frame<Bytes>> {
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

pub(crate) fn too_large(what: &str, limit: usize, setting: &str) -> Failure {
    let message = format!("{what} is over {limit} bytes; `{setting}` raises the limit");
    Failure::new(Kind::Malformed).with_message(message)
}

pub(super) struct Feed {
    body: Body,
    reader: Box<dyn Reader>,
    rejected: Kinds,
    idle_timeout: Duration,
    /// Owned here, because the run is out of scope by the time that a live body is read.
    deadline: Option<Instant>,
    at_end: bool,
    settlement: Option<Settlement>,
}

/// The start of a response, read and not yet passed on.
#[derive(Default)]
pub(super) struct Held {
    pub(super) frames: Vec<Frame<Bytes>>,
    pub(super) bytes: usize,
}

impl Feed {
    pub(super) fn new(
        body: Body,
        reader: impl Reader,
        rejected: Kinds,
        idle_timeout: Duration,
    ) -> Self {
        let (reader, deadline) =
            (Box::new(reader), Run::current().and_then(|it| it.budget().deadline()));
        Self { body, reader, rejected, idle_timeout, deadline, at_end: false, settlement: None }
    }

    fn stage(&self) -> Stage {
        self.reader.stage()
    }

    /// Whether there is nothing more to wait for.
    pub(super) fn is_over(&self) -> bool {
        self.at_end || self.stage() == Stage::Ended
    }

    pub(super) fn report(&self) -> Result<Report, Failure> {
        self.reader.report().rejecting(self.rejected)
    }

    /// Reads until `stage` or the end, and says whether that came within `limit` bytes.
    pub(super) async fn hold(
        &mut self,
        held: &mut Held,
        stage: Stage,
        limit: usize,
    ) -> Result<bool, Failure> {
        while self.stage() < stage && held.bytes <= limit {
            let Some(frame) = self.next().await? else { break };
            held.bytes += data_length(&frame);
            held.frames.push(frame);
        }
        Ok(held.bytes <= limit)
    }

    /// Commits. The layers above hear the result when the body ends.
    pub(super) fn go_live(mut self, held: Held) -> Body {
        self.settlement = Some(Settlement::defer());
        let rest = stream::unfold(Some(self), async |feed| {
            let mut feed = feed?;
            let frame = feed.next_live().await.transpose()?;
            let more = frame.is_ok().then_some(feed);
            Some((frame, more))
        });
        Body::from_frames(stream::iter(held.frames).map(Ok).chain(rest))
    }

    async fn next_live(&mut self) -> Result<Option<Frame<Bytes>>, Failure> {
        let mut next = self.next().await;
        // Settling before the last event goes out matters, because SDKs stop reading at it.
        if next.is_ok() && (self.stage() == Stage::Ended || matches!(next, Ok(None))) {
            next = self.report().and(next);
            self.settle(next.as_ref().err());
        }
        match next {
            Err(failure) => {
                self.settle(Some(&failure));
                self.reader.last_words(&failure).map(Some).ok_or(failure)
            }
            frame => frame,
        }
    }

    async fn next(&mut self) -> Result<Option<Frame<Bytes>>, Failure> {
        while self.stage() < Stage::Ended {
            if let Some(frame) = self.reader.pull()? {
                return Ok(Some(frame));
            }
            if self.at_end {
                return match self.stage() {
                    Stage::Complete | Stage::Ended => Ok(None),
                    _ => Err(self.reader.billed(events::cut_short())),
                };
            }
            let frame = match self.receive().await {
                Err(_) if self.stage() == Stage::Complete => None,
                frame => frame.map_err(|failure| self.reader.billed(failure))?,
            };
            self.at_end = frame.is_none();
            self.reader.push(frame);
        }
        Ok(None)
    }

    async fn receive(&mut self) -> Result<Option<Frame<Bytes>>, Failure> {
        let time_left = self.deadline.map_or(Duration::MAX, |deadline| deadline - Instant::now());
        // Until the commit, silence is the business of the first-token and attempt timeouts.
        let idle = if self.stage() == Stage::Opening { Duration::MAX } else { self.idle_timeout };
        let frame = match idle.min(time_left) {
            Duration::MAX => Some(self.body.frame().await),
            _ if time_left.is_zero() => None,
            limit => timeout(limit, self.body.frame()).await.ok(),
        };
        match frame {
            Some(frame) => frame.transpose(),
            None if time_left <= idle => {
                Err(Failure::new(Kind::DeadlineExceeded).with_delivery(Delivery::PossiblyExecuted))
            }
            None => Err(Failure::new(Kind::Timeout).with_message(format!("silent for {idle:?}"))),
        }
    }

    fn settle(&mut self, failure: Option<&Failure>) {
        match (self.settlement.take(), failure) {
            (Some(settlement), Some(failure)) => settlement.fail(failure),
            (Some(settlement), None) => settlement.succeed(self.reader.report().usage()),
            (None, _) => {}
        }
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        if self.reader.may_be_left() {
            self.settle(None);
        }
    }
}
