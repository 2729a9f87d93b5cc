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
    pub(crate) continues: Vec<String>,
    /// A later request may continue the answer by its id, although that is no response's.
    pub(crate) is_in_thread: bool,
    /// The model goes on writing if the connection is lost.
    pub(crate) is_background: bool,
    /// No other attempt can replace its answer, and the caller needs the id in its first event.
    pub(crate) has_effect: bool,
    /// The limit on output that a budget gave it.
    pub(crate) output_limit: Option<u64>,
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
    /// The backend has reported an error.
    pub(super) has_failed: bool,
    /// The id of a response in the background.
    pub(super) job: Option<String>,
    choices: Choices,
    stores_items: bool,
    answered: bool,
    may_be_empty: bool,
    flaw: Option<Kind>,
    tokens: Tokens,
    /// An estimate of the output so far.
    written: u64,
    /// The output was counted when the model had finished.
    has_final_count: bool,
    has_reasoned_unseen: bool,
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
            has_failed: false,
            job: None,
            choices: Choices::default(),
            stores_items: false,
            answered: false,
            may_be_empty: false,
            flaw: None,
            tokens: Tokens::default(),
            written: 0,
            has_final_count: false,
            has_reasoned_unseen: false,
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
        let mut has_counts = findings.tokens.is_reported();
        if let Some(wrapped) = findings.wrapped {
            let mut inner = Findings::default();
            inner.read(&self.dialect, wrapped.text())?;
            // The last event repeats all that the others have delivered.
            inner.written = inner.written.saturating_sub(self.written);
            has_counts |= inner.tokens.is_reported();
            if let Err(failure) = self.take(&inner, wrapped, headers) {
                return Ok(Err(failure));
            }
        }
        let piece = self.take(&findings, json, headers);
        self.has_final_count |= has_counts && (self.finished || self.ended);
        Ok(piece)
    }

    fn take(
        &mut self,
        findings: &Findings<'_>,
        json: Json<'_>,
        headers: &HeaderMap,
    ) -> Result<Piece, Failure> {
        self.tokens.update(&findings.tokens);
        self.written = self.written.saturating_add(findings.written);
        if findings.fails {
            let failure = self.error(Found::Late(None), headers, json.text());
            // Whatever its code says, such a request was not turned down: a hosted tool may have run.
            let has_worked = findings.api().is_some_and(|it| findings.shows(it, Meaning::Content))
                || self.tokens.usage().is_some_and(|it| it.output() > 0);
            return Err(if has_worked { failure.after_output() } else { failure });
        }
        self.remember(findings);
        if self.asked.is_background && findings.is_stored && self.job.is_none() {
            self.job = findings.id.and_then(name);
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
        self.has_reasoned_unseen |= shows(Meaning::Thinking) && !has_output;
        self.working |= has_output || shows(Meaning::Thinking);

        if let Some((reason, kind)) = findings.finish(api) {
            (self.finished, self.has_final_count) =
                (true, self.has_final_count || findings.tokens.is_reported());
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

    fn remember(&mut self, findings: &Findings<'_>) {
        self.stores_items |= findings.is_stored && !findings.is_unkept;
        let Asked { issued: Some(issued), owner, stores, continues, is_in_thread, .. } =
            &self.asked
        else {
            return;
        };
        let items = findings.items.iter().filter(|_| self.stores_items);
        for id in items.chain(&findings.container).copied().filter_map(name) {
            issued.remember(&id, (None, false), owner.as_ref());
        }
        if findings.is_stored || *stores || (*is_in_thread && findings.id.is_some()) {
            let tokens = self.tokens.usage().map(Usage::total);
            findings
                .id
                .and_then(name)
                .iter()
                .for_each(|id| issued.remember(id, (tokens, *stores), owner.as_ref()));
            // A conversation grows, but an earlier response can be continued again as it was.
            let conversations =
                continues.iter().filter(|id| !id.starts_with("resp") && !is_in_thread);
            conversations.for_each(|id| issued.remember(id, (tokens, true), owner.as_ref()));
        }
    }

    pub(super) fn error(&self, found: Found, headers: &HeaderMap, text: &[u8]) -> Failure {
        let (failure, scope) = self.dialect.judge_error(found, headers, text, &self.asked.sent);
        self.billed(scope.mark(failure))
    }

    /// The flaw is one of a complete answer, though it may be what the caller asked for.
    pub(super) fn report(&self) -> Report {
        let empty = self.recognised && !self.answered && !self.may_be_empty;
        let flaw = self.flaw.or(empty.then_some(Kind::Empty));
        Report::new(flaw, self.usage(), self.asked.output_limit)
    }

    /// For a body that is no stream, whose counts cannot be from before its end.
    pub(super) fn note_whole(&mut self) {
        self.has_final_count = true;
    }

    pub(super) fn awaits_count(&self) -> bool {
        self.finished && !self.has_final_count
    }

    /// What the backend has reported, with estimates for what it has not.
    fn usage(&self) -> Option<Usage> {
        let reported = self.tokens.usage();
        let known = reported.unwrap_or_else(|| self.tokens.with_items(Usage::default()));
        let is_counted = (self.has_final_count && (known.output() > 0 || self.tokens.has_total()))
            || self.written <= known.output();
        let output = if is_counted { known.output() } else { self.written };
        let usage = Usage::new(known.input(), output)
            .with_cache(known.cache_read(), known.cache_write())
            .with_hour_cache(known.hour_cache_write());
        match reported {
            // No request has an empty prompt.
            Some(reported)
                if is_counted && known.input() > 0 && (self.has_final_count || self.ended) =>
            {
                Some(reported)
            }
            None if !self.working => None,
            _ if (self.has_reasoned_unseen || self.asked.is_background)
                && !self.has_final_count =>
            {
                Some(self.tokens.with_items(usage).with_hidden_output())
            }
            _ => Some(self.tokens.with_items(usage).estimated()),
        }
    }

    /// Adds what a failed answer has cost.
    pub(crate) fn billed(&self, failure: Failure) -> Failure {
        match (self.working, self.tokens.usage()) {
            (false, reported) => reported.into_iter().fold(failure, Failure::with_usage),
            (true, _) => self.usage().into_iter().fold(failure.after_output(), Failure::with_usage),
        }
    }
}
