//! What an answer amounts to so far. A whole body is read like a stream of one event.

use std::sync::Arc;

use http::HeaderMap;
use tower_belay::{Delivery, Failure, Kind, Usage};

use super::apis::Meaning;
use super::findings::{Choices, Findings, is_failure};
use super::request::name;
use super::usage::Tokens;
use super::{Issued, Owner, Report};
use crate::dialect::{Dialect, Found, Sent, shorten};
use crate::wire::json::{Invalid, Json};

/// What reading an answer needs to know of its request.
#[derive(Clone, Default)]
pub(crate) struct Asked {
    pub(crate) sent: Sent,
    /// Where to keep the ids of what the backend stores.
    pub(crate) issued: Option<Arc<Issued>>,
    pub(crate) owner: Option<Owner>,
    /// Whatever comes back is stored, as a file or a job is.
    pub(crate) stores: bool,
    /// The stored response or conversation that the request continues.
    pub(crate) continues: Option<String>,
}

/// What one body or event was.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Piece {
    #[default]
    KeepAlive,
    /// It has token counts and no choices.
    UsageOnly,
    /// It has no shape that we know.
    Foreign,
    Thinking,
    Output,
}

pub(crate) struct Tally {
    dialect: Dialect,
    pub(super) asked: Asked,
    /// Some body or event had a shape that we know, so we can tell a whole answer from a cut one.
    pub(super) recognised: bool,
    /// The model is at work, though it may have shown nothing yet.
    pub(super) working: bool,
    /// Content, reasoning or a refusal has come, so the answer can no longer be swapped unseen.
    pub(super) begun: bool,
    /// The model has said why it stopped. Only usage and closing events can follow.
    pub(super) finished: bool,
    pub(super) ended: bool,
    choices: Choices,
    answered: bool,
    may_be_empty: bool,
    flaw: Option<Kind>,
    tokens: Tokens,
}

impl Tally {
    pub(crate) fn new(dialect: Dialect, asked: Asked) -> Self {
        Self {
            dialect,
            asked,
            recognised: false,
            working: false,
            begun: false,
            finished: false,
            ended: false,
            choices: Choices::default(),
            answered: false,
            may_be_empty: false,
            flaw: None,
            tokens: Tokens::default(),
        }
    }

    pub(super) fn dialect(&self) -> &Dialect {
        &self.dialect
    }

    /// Takes in a body or an event. The inner result fails if it is an error, or stopped with one.
    pub(super) fn absorb(
        &mut self,
        text: &[u8],
        headers: &HeaderMap,
    ) -> Result<Result<Piece, Failure>, Invalid> {
        let mut findings = Findings::default();
        let json = findings.read(&self.dialect, text)?;
        if let Some(wrapped) = findings.wrapped {
            let mut inner = Findings::default();
            inner.read(&self.dialect, wrapped.text())?;
            if let Err(failure) = self.take(&inner, wrapped, headers) {
                return Ok(Err(failure));
            }
        }
        Ok(self.take(&findings, json, headers))
    }

    fn take(
        &mut self,
        findings: &Findings<'_>,
        json: Json<'_>,
        headers: &HeaderMap,
    ) -> Result<Piece, Failure> {
        if findings.tokens.is_reported() {
            self.tokens.update(&findings.tokens);
        }
        if findings.fails {
            return Err(self.error(Found::Late(None), headers, json.text()));
        }
        if findings.is_stored || self.asked.stores {
            self.remember(findings);
        }
        let Some(api) = findings.api() else {
            return Ok(if findings.is_ping { Piece::KeepAlive } else { Piece::Foreign });
        };
        let shows = |meaning| findings.shows(api, meaning);
        self.recognised = true;
        self.answered |= shows(Meaning::Content);
        self.may_be_empty = shows(Meaning::MayBeEmpty);
        self.ended |= shows(Meaning::Terminal);
        if shows(Meaning::Refused) {
            self.flaw = Some(Kind::Refusal);
        }
        if shows(Meaning::Blocked) {
            self.flaw = Some(Kind::ContentFilter);
        }
        let has_output = [Meaning::Content, Meaning::Reasoning, Meaning::Refused, Meaning::Blocked]
            .into_iter()
            .any(shows);
        self.begun |= has_output;
        self.working |= has_output || shows(Meaning::Thinking);

        if let Some((reason, kind)) = findings.finish(api) {
            self.finished = true;
            if let Some(kind) = kind.filter(|kind| is_failure(*kind)) {
                let reason = shorten(String::from_utf8_lossy(reason).into_owned());
                let failure = Failure::new(kind).with_delivery(Delivery::PossiblyExecuted);
                return Err(
                    self.billed(failure.with_message(format!("the model stopped with `{reason}`")))
                );
            }
            self.flaw = self.flaw.or(kind);
        }
        self.flaw = self.flaw.or(shows(Meaning::Interrupted).then_some(Kind::Truncated));
        self.choices.seen |= findings.choices.seen;
        self.choices.finished |= findings.choices.finished;
        if self.choices.seen.count_ones() > 1 {
            self.finished = self.choices.finished == self.choices.seen;
        }

        Ok(match () {
            () if shows(Meaning::Thinking) && !has_output => Piece::Thinking,
            () if has_output || shows(Meaning::Step) || findings.finish(api).is_some() => {
                Piece::Output
            }
            () if findings.tokens.is_reported() && findings.choices.seen == 0 => Piece::UsageOnly,
            () => Piece::KeepAlive,
        })
    }

    fn remember(&self, findings: &Findings<'_>) {
        let Some(issued) = &self.asked.issued else { return };
        let tokens = self.usage().map(Usage::total);
        findings
            .id
            .and_then(name)
            .iter()
            .for_each(|id| issued.remember(id, tokens, self.asked.owner.as_ref()));
        // A conversation grows, but an earlier response can be continued again as it was.
        let conversation = self.asked.continues.iter().filter(|id| !id.starts_with("resp"));
        conversation.for_each(|id| issued.remember(id, tokens, self.asked.owner.as_ref()));
    }

    pub(super) fn error(&self, found: Found, headers: &HeaderMap, text: &[u8]) -> Failure {
        let (failure, scope) = self.dialect.judge_error(found, headers, text, &self.asked.sent);
        self.billed(scope.mark(failure))
    }

    /// The flaw is one of a complete answer, though it may be what the caller asked for.
    pub(super) fn report(&self) -> Report {
        let empty = self.recognised && !self.answered && !self.may_be_empty;
        Report::new(self.flaw.or(empty.then_some(Kind::Empty)), self.usage())
    }

    fn usage(&self) -> Option<Usage> {
        self.tokens.usage()
    }

    /// Adds what a failed answer has cost. Counts from before the finish may be far too low.
    pub(crate) fn billed(&self, failure: Failure) -> Failure {
        match self.usage().filter(|_| self.finished || self.ended || !self.working) {
            Some(usage) => failure.with_usage(usage),
            None if self.working => failure.after_output(),
            None => failure,
        }
    }
}
