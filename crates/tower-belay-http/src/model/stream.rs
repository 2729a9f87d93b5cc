//! Follows a stream of events from its opening to its end.

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use tower_belay::{Delivery, Failure, Kind, Stop};

use super::tally::Piece;
use super::{Report, Tally};
use crate::dialect::{Found, LARGEST_ERROR, Reply};
use crate::wire::framing::{Event, Format};

/// How far a response has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    /// Nothing that matters has come, so another attempt could replace it unseen.
    Opening,
    /// The same, but the model is at work.
    Thinking,
    Committed,
    /// The answer is whole. If the connection fails now, nothing is lost.
    Complete,
    /// The protocol's last event has come.
    Ended,
}

pub(crate) struct Progress {
    format: Format,
    tally: Tally,
    no_headers: HeaderMap,
    /// An event of no shape that we know has carried data, so we cannot wait for known content.
    foreign: bool,
    /// Something other than an error has come, if only a keep-alive.
    has_opened: bool,
    /// How many events have been more than keep-alives, and whether the latest was hidden reasoning.
    pub(crate) steps: u64,
    pub(crate) is_thinking: bool,
    /// The latest event had nothing but token counts.
    pub(crate) was_usage_only: bool,
}

impl Progress {
    pub(crate) fn new(format: Format, tally: Tally) -> Self {
        let no_headers = HeaderMap::new();
        Self {
            format,
            tally,
            no_headers,
            foreign: false,
            has_opened: false,
            steps: 0,
            is_thinking: false,
            was_usage_only: false,
        }
    }

    /// Takes in one event. One that is not JSON means nothing, and is no error.
    pub(crate) fn absorb(&mut self, raw: &[u8]) -> Result<(), Failure> {
        let event = Event::parse(self.format, raw);
        let verdict = match &*event.data {
            [] => Ok(Piece::KeepAlive),
            b"[DONE]" => {
                self.tally.ended = true;
                Ok(Piece::Output)
            }
            data => self.tally.absorb(data, &self.no_headers).unwrap_or(Ok(Piece::KeepAlive)),
        };
        let failure = match verdict {
            _ if event.is_error => {
                self.tally.error(Found::Late(event.status), &self.no_headers, &event.data)
            }
            Err(failure) => failure,
            Ok(piece) => {
                (self.has_opened, self.was_usage_only) = (true, piece == Piece::UsageOnly);
                if piece >= Piece::Foreign {
                    self.foreign |= piece == Piece::Foreign;
                    (self.steps, self.is_thinking) = (self.steps + 1, piece == Piece::Thinking);
                }
                return Ok(());
            }
        };
        self.tally.has_failed = true;
        let body = Bytes::copy_from_slice(&event.data[..event.data.len().min(LARGEST_ERROR)]);
        let secrets = &self.tally.asked.sent.secrets;
        let reply = Reply::new(StatusCode::OK, HeaderMap::new(), body, secrets);
        Err(self.with_doubt(failure.with_source(reply)))
    }

    /// `at_end` says that the body has no more bytes.
    pub(crate) fn stage(&self, at_end: bool) -> Stage {
        let Tally { recognised, working, begun, finished, ended, .. } = self.tally;
        let is_foreign = self.foreign && !recognised;
        match () {
            () if ended => Stage::Ended,
            () if finished && begun => Stage::Complete,
            // An answer that finished without content stays swappable, in case an error follows.
            () if (finished || is_foreign) && at_end => Stage::Complete,
            () if begun || is_foreign || self.is_committed_early() => Stage::Committed,
            () if working => Stage::Thinking,
            () => Stage::Opening,
        }
    }

    /// It has no content yet, so the model may still be silent for long.
    pub(crate) fn is_committed_early(&self) -> bool {
        self.is_taken_on() && !self.tally.begun
    }

    /// A request with an effect whose stream has opened may have run, whatever its error says.
    fn is_taken_on(&self) -> bool {
        self.tally.asked.has_effect && self.has_opened
    }

    /// The id of its response in the background, and whether the backend has said that it is over.
    pub(crate) fn job(&self) -> Option<(&str, bool)> {
        Some((self.tally.job.as_deref()?, self.tally.ended || self.tally.has_failed))
    }

    pub(crate) fn is_recognised(&self) -> bool {
        self.tally.recognised
    }

    /// Whether the model has finished, and its tokens have not been reported yet.
    pub(crate) fn awaits_count(&self) -> bool {
        self.tally.awaits_count()
    }

    pub(crate) fn report(&self) -> Report {
        self.tally.report()
    }

    pub(crate) fn billed(&self, failure: Failure) -> Failure {
        self.tally.billed(self.with_doubt(failure))
    }

    /// Once the caller has the stream, no layer above is left to report the doubt.
    fn with_doubt(&self, failure: Failure) -> Failure {
        match self.is_taken_on() {
            true => {
                failure.with_delivery(Delivery::PossiblyExecuted).with_stop(Stop::OutcomeUnknown)
            }
            false => failure,
        }
    }
}

pub(crate) fn cut_short() -> Failure {
    Failure::new(Kind::Unreachable).with_message("the stream ended before its last event")
}
