//! What an answer amounts to so far. A whole body is read like a stream of one event.

use std::collections::BTreeMap;

use http::HeaderMap;
use serde_json::Value;
use tower_belay::{Delivery, Failure, Kind, Usage};

use super::Dialect;
use super::apis::{APIS, USAGE, UsageFields};
use super::complaint::Complaint;
use super::json::{self, Sign};
use crate::secrets::Secrets;

#[derive(Debug, Default)]
pub(crate) struct Tally {
    /// Some body or event had a shape that we know, so we can tell a whole answer from a cut one.
    pub(crate) recognised: bool,
    /// Content, reasoning or a refusal has come, so the answer can no longer be swapped unseen.
    pub(crate) begun: bool,
    /// The model has said why it stopped. Only usage and closing events can follow.
    pub(crate) finished: bool,
    pub(crate) ended: bool,
    /// Whether each of several choices has finished, by its index.
    choices: BTreeMap<u8, bool>,
    answered: bool,
    may_be_empty: bool,
    flaw: Option<Kind>,
    tokens: Tokens,
}

/// Streams repeat running totals, sometimes only some of them, so each field keeps its latest value.
#[derive(Debug, Default)]
struct Tokens {
    api: Option<usize>,
    counts: BTreeMap<&'static str, u64>,
}

impl Tally {
    /// Takes in a body or an event. Fails if it is an error, or reports one as its finish reason.
    pub(crate) fn absorb(
        &mut self,
        dialect: &Dialect,
        json: &Value,
        headers: &HeaderMap,
        secrets: &Secrets,
    ) -> Result<(), Failure> {
        // The Responses API wraps its object in its events, and Groq its errors.
        let nested = ["response", "x_groq"].map(|key| json.get(key).filter(|it| it.is_object()));
        let nested = nested.into_iter().flatten().filter(|_| dialect.0.is_model);
        for part in nested.chain([json]) {
            if dialect.0.is_model {
                self.tokens.absorb(part);
            }
            if Sign::any(&dialect.0.fails_when, part) {
                let error = Complaint::read(dialect, None, headers, part, "");
                return Err(self.billed(error.judge(dialect, true, secrets)));
            }
            if dialect.0.is_model {
                self.absorb_answer(part)?;
            }
        }
        Ok(())
    }

    fn absorb_answer(&mut self, json: &Value) -> Result<(), Failure> {
        let shows = |signs| Sign::any(signs, json);
        let Some(api) = APIS.iter().find(|api| shows(api.recognised_by)) else { return Ok(()) };
        self.recognised = true;
        self.answered = self.answered || shows(api.content);
        self.may_be_empty = shows(api.may_be_empty);
        self.ended |= shows(api.terminal);
        if shows(api.refusal) {
            self.flaw = Some(Kind::Refusal);
        }
        if shows(api.blocked) {
            self.flaw = Some(Kind::ContentFilter);
        }
        self.begun = self.begun || self.answered || self.flaw.is_some() || shows(api.reasoning);

        for reason in json::texts(json, api.finish) {
            self.finished = true;
            match api.reasons.iter().find(|(name, _)| *name == reason).map(|(_, kind)| *kind) {
                Some(kind @ (Kind::ServerError | Kind::Malformed)) => {
                    let message = format!("the model stopped with `{reason}`");
                    return Err(self.billed(Failure::new(kind).with_message(message)));
                }
                kind => self.flaw = self.flaw.or(kind),
            }
        }
        for (list, reason) in [("choices", "finish_reason"), ("candidates", "finishReason")] {
            for choice in json[list].as_array().into_iter().flatten() {
                let index = choice["index"].as_u64().unwrap_or(0) as u8;
                *self.choices.entry(index).or_default() |= json::has_substance(choice, &[reason]);
            }
        }
        if self.choices.len() > 1 {
            self.finished = self.choices.values().all(|finished| *finished);
        }
        Ok(())
    }

    /// What is wrong with a complete answer, though it may be what the caller asked for.
    pub(crate) fn flaw(&self) -> Option<Kind> {
        let empty = self.recognised && !self.answered && !self.may_be_empty;
        self.flaw.or(empty.then_some(Kind::Empty))
    }

    pub(crate) fn usage(&self) -> Option<Usage> {
        self.tokens.usage()
    }

    /// Adds what a failed answer has cost. Counts from before the finish may be far too low.
    pub(crate) fn billed(&self, failure: Failure) -> Failure {
        match self.usage().filter(|_| self.finished || self.ended || !self.begun) {
            Some(usage) => failure.with_usage(usage),
            None if self.begun => failure.with_delivery(Delivery::PossiblyExecuted),
            None => failure,
        }
    }
}

impl Tokens {
    fn absorb(&mut self, json: &Value) {
        for (index, fields) in USAGE.iter().enumerate() {
            let UsageFields { at, input, output, cache_read, cache_write } = fields;
            let Some(usage) = json::first(json, at, |it| it.is_object().then_some(it)) else {
                continue;
            };
            for name in [input, output, cache_read, cache_write].into_iter().copied().flatten() {
                if let Some(count) = json::first(usage, &[name], Value::as_u64) {
                    self.api.get_or_insert(index);
                    self.counts.insert(name, count);
                }
            }
        }
    }

    fn usage(&self) -> Option<Usage> {
        let fields = &USAGE[self.api?];
        let counts =
            |names: &'static [&str]| names.iter().filter_map(|it| self.counts.get(it).copied());
        let sum = |names| counts(names).fold(0, u64::saturating_add);
        let either = |names| counts(names).max().unwrap_or(0);
        let usage = Usage::new(sum(fields.input), sum(fields.output));
        Some(usage.with_cache(either(fields.cache_read), either(fields.cache_write)))
    }
}
