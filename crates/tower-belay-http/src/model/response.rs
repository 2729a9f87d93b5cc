//! Judges a response that is all here.

use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode};
use tower_belay::{Classifier, Failure, Kind};

use super::{Asked, Progress, Report, Stage, Tally, cut_short, usage};
use crate::dialect::{Dialect, Found, Sent};
use crate::wire::framing::{Format, Framer};
use crate::wire::json::{Invalid, Json};
use crate::wire::media;

impl Dialect {
    /// Judges a response that has been read to its end and is not compressed. It may be a stream.
    ///
    /// To judge responses as they arrive, use an [`InspectLayer`](crate::InspectLayer).
    pub fn read(&self, response: &Response<Bytes>) -> Result<Report, Failure> {
        let (status, headers, body) = (response.status(), response.headers(), response.body());
        if self.is_error(status) {
            let (failure, scope) =
                self.judge_error(Found::UnderStatus(status), headers, body, &Sent::default());
            return Err(scope.mark(failure));
        }
        let tally = Tally::new(self.clone(), Asked::default());
        match Format::of(headers).filter(|_| self.reads_successes()) {
            Some(format) => read_events(Progress::new(format, tally), Framer::new(format), body),
            None => tally.read_body(status, headers, body),
        }
    }
}

/// For a backend that returns whole responses: `stack.classify(Dialect::openai())`.
impl From<Dialect> for Classifier<Response<Bytes>> {
    fn from(dialect: Dialect) -> Self {
        Self::new().response(move |response| dialect.read(response).err())
    }
}

fn read_events(
    mut progress: Progress,
    mut framer: Framer,
    mut rest: &[u8],
) -> Result<Report, Failure> {
    while !rest.is_empty() && progress.stage(false) < Stage::Ended {
        let (event, after) = rest.split_at(framer.read_event(rest).unwrap_or(rest.len()));
        progress.absorb(event)?;
        rest = after;
    }
    match progress.stage(true) {
        Stage::Complete | Stage::Ended => Ok(progress.report()),
        _ => Err(progress.billed(cut_short())),
    }
}

impl Tally {
    /// Judges a 2xx that is not a stream of events.
    pub(crate) fn read_body(
        mut self,
        status: StatusCode,
        headers: &HeaderMap,
        body: &[u8],
    ) -> Result<Report, Failure> {
        let bodiless = matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
        if bodiless || !self.dialect().reads_successes() {
            return Ok(Report::default());
        }
        match self.absorb_whole(body, headers) {
            Ok(verdict) => verdict?,
            // Transcripts and files are not JSON, and neither is Slack's `ok`.
            Err(_) if !self.dialect().is_model() || !media::should_be_json(headers) => {
                return Ok(Report::default());
            }
            // A provider that pads a slow answer with blank lines has given up on it.
            Err(_) if body.trim_ascii().is_empty() => {
                let failure =
                    Failure::new(Kind::ServerError).with_message("the response has no body");
                return Err(failure.after_output());
            }
            Err(invalid) => {
                let failure =
                    Failure::new(Kind::Malformed).with_message("the response is not JSON");
                return Err(failure.with_source(invalid));
            }
        }
        Ok(self.report().or_counted(usage::in_headers(headers)))
    }

    pub(super) fn absorb_whole(
        &mut self,
        body: &[u8],
        headers: &HeaderMap,
    ) -> Result<Result<(), Failure>, Invalid> {
        self.note_whole();
        // Gemini streams as one JSON array unless it is asked for events.
        if !(self.dialect().is_model() && body.trim_ascii_start().starts_with(b"[")) {
            return self.absorb(body, headers).map(|verdict| verdict.map(drop));
        }
        let mut verdict = Ok(());
        Json::parse(body)?.elements(|chunk| {
            if verdict.is_ok() && chunk.is_object() {
                verdict = self.absorb(chunk.text(), headers).map_or(Ok(()), |it| it.map(drop));
            }
        });
        Ok(verdict)
    }
}
