//! Reads a stream of SSE or NDJSON events for a dialect.

mod framing;

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use http_body::Frame;
use tower_belay::{Failure, Kind};

pub(crate) use self::framing::Format;
use self::framing::{Event, Framer};
use crate::dialect::Tally;
use crate::inspect::{Reader, Stage, too_large};
use crate::secrets::Secrets;
use crate::{Dialect, Reply, Report};

pub(crate) struct EventReader {
    dialect: Dialect,
    format: Format,
    framer: Framer,
    largest_event: usize,
    secrets: Secrets,
    tally: Tally,
    /// An event of no shape that we know has carried data, so we cannot wait for known content.
    foreign: bool,
    at_end: bool,
}

impl EventReader {
    pub(crate) fn new(
        dialect: Dialect,
        format: Format,
        largest_event: usize,
        secrets: Secrets,
    ) -> Self {
        let (framer, tally) = (Framer::new(format), Tally::default());
        Self {
            dialect,
            format,
            framer,
            largest_event,
            secrets,
            tally,
            foreign: false,
            at_end: false,
        }
    }

    fn absorb(&mut self, raw: &[u8]) -> Result<(), Failure> {
        let event = Event::parse(self.format, raw);
        if &*event.data == b"[DONE]" {
            self.tally.ended = true;
            return Ok(());
        }
        let json = serde_json::from_slice::<serde_json::Value>(&event.data).ok();
        let verdict = json.as_ref().map_or(Ok(()), |json| {
            self.tally.absorb(&self.dialect, json, &HeaderMap::new(), &self.secrets)
        });
        let failure = match verdict {
            _ if event.is_error => self.tally.billed(self.dialect.judge_event(
                event.status,
                &event.data,
                &self.secrets,
            )),
            Err(failure) => failure,
            Ok(()) => {
                self.foreign |= json.is_some_and(|json| json["type"] != "ping");
                return Ok(());
            }
        };
        let body = Bytes::copy_from_slice(&event.data);
        Err(failure.with_source(Reply::new(StatusCode::OK, HeaderMap::new(), body, &self.secrets)))
    }
}

impl Reader for EventReader {
    fn push(&mut self, frame: Option<Frame<Bytes>>) {
        match frame {
            Some(frame) => frame.data_ref().into_iter().for_each(|chunk| self.framer.push(chunk)),
            None => self.at_end = true,
        }
    }

    fn pull(&mut self) -> Result<Option<Frame<Bytes>>, Failure> {
        let whole = self.framer.next();
        if whole.as_ref().map_or(self.framer.pending(), Bytes::len) > self.largest_event {
            return Err(too_large("one event", self.largest_event, "max_event"));
        }
        let terminated = whole.is_some();
        let Some(raw) = whole.or_else(|| self.at_end.then(|| self.framer.rest())?) else {
            return Ok(None);
        };
        self.absorb(&raw)?;
        // Half an event from a stream that was cut would only confuse the caller's parser.
        Ok((terminated || self.stage() >= Stage::Complete || !self.tally.recognised)
            .then(|| Frame::data(raw)))
    }

    fn stage(&self) -> Stage {
        let Tally { recognised, begun, finished, ended, .. } = self.tally;
        match () {
            () if ended => Stage::Ended,
            () if finished && begun => Stage::Complete,
            // An answer that finished without content stays swappable, in case an error follows.
            () if finished && self.at_end => Stage::Complete,
            () if self.foreign && !recognised && self.at_end => Stage::Complete,
            () if begun || (self.foreign && !recognised) => Stage::Committed,
            () => Stage::Opening,
        }
    }

    fn report(&self) -> Report {
        Report::new(self.tally.flaw(), self.tally.usage())
    }

    fn billed(&self, failure: Failure) -> Failure {
        self.tally.billed(failure)
    }
}

pub(crate) fn read_to_end(
    dialect: &Dialect,
    format: Format,
    body: &Bytes,
) -> Result<Report, Failure> {
    let mut reader = EventReader::new(dialect.clone(), format, usize::MAX, Secrets::default());
    for frame in [Some(Frame::data(body.clone())), None] {
        reader.push(frame);
        while reader.stage() < Stage::Ended && reader.pull()?.is_some() {}
    }
    match reader.stage() {
        Stage::Complete | Stage::Ended => Ok(reader.report()),
        _ => Err(reader.billed(cut_short())),
    }
}

pub(crate) fn cut_short() -> Failure {
    Failure::new(Kind::Unreachable).with_message("the stream ended before its last event")
}
