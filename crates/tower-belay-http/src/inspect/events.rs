//! Reads a stream of SSE or NDJSON events, and passes on whole ones without copying them.

use bytes::{Buf, Bytes};
use http_body::Frame;
use tower_belay::{Delivery, Failure};

use super::reader::{Reader, too_large};
use crate::model::{Progress, Report, Stage, Tally};
use crate::wire::framing::{Format, Framer};
use crate::wire::{Buffer, BufferLimit};

pub(crate) const CUT_BY_BUDGET: &[u8] = b": x-belay-cut-by: budget\n\n";

/// In a request's extensions, it says that we asked for the stream's usage and the caller did not.
#[derive(Clone, Copy)]
pub(crate) struct AskedForUsage {
    pub(crate) is_hidden: bool,
}

pub(super) struct EventReader {
    progress: Progress,
    framer: Framer,
    /// The start of an event, from earlier chunks.
    partial: Buffer,
    chunk: Bytes,
    at_end: bool,
    may_comment: bool,
    /// Comes after the events that were ahead of it in its chunk.
    failure: Option<Failure>,
    /// With the name of that setting.
    pub(super) largest_event: (usize, &'static str),
    pub(super) hides_usage: bool,
    /// Whether to say how many events were more than keep-alives.
    pub(super) expects_content: bool,
}

impl EventReader {
    pub(super) fn new(format: Format, tally: Tally, limit: Option<BufferLimit>) -> Self {
        Self {
            progress: Progress::new(format, tally),
            framer: Framer::new(format),
            partial: Buffer::new(limit),
            chunk: Bytes::new(),
            at_end: false,
            may_comment: format == Format::ServerSent,
            failure: None,
            largest_event: (usize::MAX, ""),
            hides_usage: false,
            expects_content: false,
        }
    }

    /// The whole events at the start of the chunk, up to one that changes the stage or is hidden.
    fn whole_events(&mut self) -> Result<Bytes, Failure> {
        let (stage, chunk, mut taken) = (self.stage(), self.chunk.clone(), 0);
        while taken < chunk.len() && self.stage() == stage {
            let mut framer = self.framer;
            let Some(length) = framer.read_event(&chunk[taken..]) else { break };
            self.framer = framer;
            match self.absorb(&chunk[taken..taken + length]) {
                Ok(true) => taken += length,
                Ok(false) => {
                    self.chunk.advance(taken + length);
                    return Ok(chunk.slice(..taken));
                }
                Err(failure) if stage < Stage::Committed || taken == 0 => return Err(failure),
                Err(failure) => {
                    self.failure = Some(failure);
                    break;
                }
            }
        }
        Ok(self.chunk.split_to(taken))
    }

    /// Adds the chunk to the event that began in an earlier one, and returns it if it is whole.
    fn continued_event(&mut self) -> Result<Bytes, Failure> {
        let end = self.framer.read_event(&self.chunk);
        let piece = self.chunk.split_to(end.unwrap_or(self.chunk.len()));
        self.check_size(self.partial.len() + piece.len())?;
        if !self.partial.try_extend(&piece) {
            return Err(
                self.billed(BufferLimit::exhausted().with_delivery(Delivery::PossiblyExecuted))
            );
        }
        let event = end.map(|_| self.partial.take()).unwrap_or_default();
        Ok(if !event.is_empty() && self.absorb(&event)? { event } else { Bytes::new() })
    }

    /// Whatever follows the last terminator.
    fn last_event(&mut self) -> Result<Bytes, Failure> {
        let event = self.partial.take();
        let passes = self.absorb(&event)?;
        // Half an event from a stream that was cut would only confuse the caller's parser.
        let is_whole = self.stage() >= Stage::Complete || !self.progress.is_recognised();
        Ok(if passes && is_whole { event } else { Bytes::new() })
    }

    /// Says whether to pass the event on.
    fn absorb(&mut self, event: &[u8]) -> Result<bool, Failure> {
        self.check_size(event.len())?;
        self.progress.absorb(event)?;
        Ok(!(self.hides_usage && self.progress.was_usage_only))
    }

    /// Says so in a comment if a budget has cut the answer short. The headers have gone by then.
    fn labelled(&mut self, events: Bytes) -> Bytes {
        if !(self.may_comment
            && self.stage() >= Stage::Complete
            && self.report().is_cut_by_budget())
        {
            return events;
        }
        self.may_comment = false;
        [CUT_BY_BUDGET, &events[..]].concat().into()
    }

    fn check_size(&self, event: usize) -> Result<(), Failure> {
        let (largest, setting) = self.largest_event;
        (event <= largest).then_some(()).ok_or_else(|| too_large("one event", largest, setting))
    }
}

impl Reader for EventReader {
    fn push(&mut self, frame: Option<Frame<Bytes>>) {
        self.at_end = frame.is_none();
        self.chunk = frame.and_then(|frame| frame.into_data().ok()).unwrap_or_default();
    }

    fn pull(&mut self) -> Result<Option<Frame<Bytes>>, Failure> {
        if let Some(failure) = self.failure.take() {
            return Err(failure);
        }
        while !self.chunk.is_empty() || (self.at_end && !self.partial.is_empty()) {
            let unread = self.chunk.len();
            let mut events = match () {
                () if unread == 0 => self.last_event()?,
                () if self.partial.is_empty() => self.whole_events()?,
                () => Bytes::new(),
            };
            if unread > 0 && self.chunk.len() == unread {
                events = self.continued_event()?;
            }
            if !events.is_empty() {
                return Ok(Some(Frame::data(self.labelled(events))));
            }
        }
        Ok(None)
    }

    fn stage(&self) -> Stage {
        if self.failure.is_some() { Stage::Committed } else { self.progress.stage(self.at_end) }
    }

    fn steps(&self) -> Option<u64> {
        self.expects_content.then_some(self.progress.steps)
    }

    fn is_thinking(&self) -> bool {
        self.progress.is_thinking || self.progress.is_committed_early()
    }

    fn report(&self) -> Report {
        self.progress.report()
    }

    fn job(&self) -> Option<(&str, bool)> {
        self.progress.job()
    }

    fn awaits_count(&self) -> bool {
        self.stage() == Stage::Complete && self.progress.awaits_count()
    }

    fn billed(&self, failure: Failure) -> Failure {
        self.progress.billed(failure)
    }
}
