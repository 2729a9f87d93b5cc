//! Finds what is wrong with an answer. It never judges prose.

use std::sync::{Arc, Mutex};

use hashlink::LruCache;
use serde_json::Value;
use tower_belay::repair::{Schema, find_json};
use tower_belay::{Failure, Kind};

use crate::conversation::Codec;
use crate::conversation::expected::{Expected, Forced};
use crate::conversation::heard::{Heard, State};
use crate::conversation::history::Speaker;
use crate::dialect::shorten;
use crate::wire::json::Json;
use crate::wire::lock;

const LARGEST_SCHEMA: usize = 64 << 10;
const MOST_SCHEMAS: usize = 512;
const MOST_CALLS_CHECKED: usize = 64;
/// Every backend lets a model write so many tokens, unless the request says otherwise.
const SURELY_ALLOWED: u64 = 1_024;

/// By their text. `None` is one that cannot be checked.
pub(super) struct Schemas(Mutex<LruCache<Box<[u8]>, Option<Arc<Schema>>>>);

pub(super) struct Defect {
    pub(super) kind: Kind,
    pub(super) complaint: String,
    pub(super) remedy: Remedy,
}

pub(super) enum Remedy {
    /// Some clients load their tools later.
    None,
    AskAgain,
    /// The text is the right JSON, with something around it.
    Unwrap(String),
}

impl Defect {
    fn new(kind: Kind, complaint: impl Into<String>) -> Self {
        Self { kind, complaint: complaint.into(), remedy: Remedy::AskAgain }
    }

    pub(super) fn failure(&self) -> Failure {
        Failure::new(self.kind).with_message(self.complaint.clone()).only_this_request()
    }
}

impl Default for Schemas {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MOST_SCHEMAS)))
    }
}

impl std::fmt::Debug for Schemas {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Schemas").finish_non_exhaustive()
    }
}

impl Schemas {
    fn check(&self, schema: Json<'_>, value: &str) -> Result<(), String> {
        if !schema.is_object() || schema.text().len() > LARGEST_SCHEMA {
            return Ok(());
        }
        let known = lock(&self.0).get(schema.text()).cloned();
        let compiled = known.unwrap_or_else(|| {
            let compiled =
                serde_json::from_slice(schema.text()).ok().and_then(Schema::foreign).map(Arc::new);
            lock(&self.0).insert(schema.text().into(), compiled.clone());
            compiled
        });
        let value = serde_json::from_str::<Value>(value).ok();
        compiled.zip(value).map_or(Ok(()), |(schema, value)| schema.check(&value))
    }

    /// `is_limited` says that a budget has set the limit on output.
    pub(super) fn judge(
        &self,
        expected: Expected<'_>,
        heard: &Heard,
        is_limited: bool,
    ) -> Option<Defect> {
        // What continues a prefill is only part of an answer, and a complaint would make it start again.
        let defect = self.find_defect(expected, heard, is_limited)?;
        match last_turn(expected) {
            Some((Speaker::Assistant, _)) if heard.calls.is_empty() => None,
            Some((Speaker::Assistant, _)) => Some(Defect { remedy: Remedy::None, ..defect }),
            _ => Some(defect),
        }
    }

    fn find_defect(
        &self,
        expected: Expected<'_>,
        heard: &Heard,
        is_limited: bool,
    ) -> Option<Defect> {
        match heard.state {
            State::Going | State::Unknown => return None,
            State::Broken(why) => return Some(Defect::new(Kind::Malformed, why)),
            State::Cut if !is_limited && is_cut_early(expected, heard) => {
                return Some(Defect::new(Kind::Truncated, "it was cut off before its end"));
            }
            // A shorter answer is to be had, unless it was the JSON itself that ran out of room.
            State::Cut
                if expected.format().is_some()
                    && !is_limited
                    && heard.text().is_some_and(|it| is_prose(&it)) =>
            {
                return Some(Defect::new(
                    Kind::Truncated,
                    "it has other text, and ran out of room",
                ));
            }
            State::Cut | State::Done | State::Stopped => {}
        }
        let mut unlisted = None;
        for (name, arguments) in heard.calls.iter().take(MOST_CALLS_CHECKED) {
            let Some(schemas) = expected.schemas_of(name) else {
                let complaint = format!(
                    "it calls `{}`, which the request does not list",
                    shorten(name.clone())
                );
                unlisted = Some(Defect {
                    remedy: Remedy::None,
                    ..Defect::new(Kind::Malformed, complaint)
                });
                continue;
            };
            let checks = schemas.into_iter().map(|schema| self.check(schema, arguments));
            if let Some(Err(why)) = checks.reduce(Result::or) {
                let complaint = format!(
                    "the arguments for `{}` do not fit its schema: {why}",
                    shorten(name.clone())
                );
                return Some(Defect::new(Kind::Malformed, complaint));
            }
        }
        let has_finished =
            heard.state == State::Done && !heard.is_refused && !heard.has_other_output();
        unlisted.or_else(|| has_finished.then(|| self.judge_whole(expected, heard))?)
    }

    fn judge_whole(&self, expected: Expected<'_>, heard: &Heard) -> Option<Defect> {
        let malformed = |complaint: &str| Some(Defect::new(Kind::Malformed, complaint));
        let has_calls = !heard.calls.is_empty();
        match expected.forced() {
            Forced::Tool(name)
                if let Some(name) = name.as_str()
                    && heard.calls.iter().all(|it| it.0 != name) =>
            {
                malformed(&format!("it has to call `{}`, and does not", shorten(name.into())))
            }
            _ if has_calls => None,
            Forced::Any => malformed("it has to call a tool, and does not"),
            _ if heard.claims_calls() => {
                malformed("it stops in order to call a tool, but has no call")
            }
            _ if heard.has_words() => self.judge_text(expected.format()?, &heard.text()?),
            _ => (!may_be_empty(expected, heard)).then(|| Defect::new(Kind::Empty, "it is empty")),
        }
    }

    fn judge_text(&self, schema: Json<'_>, text: &str) -> Option<Defect> {
        let json = match find_json(text) {
            _ if Json::parse(text.as_bytes()).is_ok() => text,
            Ok(json) => json,
            Err(failure) => return Some(Defect::new(Kind::Malformed, failure.message()?)),
        };
        match self.check(schema, json) {
            Err(why) => {
                Some(Defect::new(Kind::Malformed, format!("it does not fit the schema: {why}")))
            }
            Ok(()) if json == text => None,
            Ok(()) => {
                let defect = Defect::new(Kind::Malformed, "it has other text around the JSON");
                let remedy = if stands_alone(json, text) {
                    Remedy::Unwrap(json.into())
                } else {
                    Remedy::AskAgain
                };
                Some(Defect { remedy, ..defect })
            }
        }
    }
}

/// Whether the caller could use `text` as its answer.
pub(in crate::repair) fn fits_as_text(expected: Expected<'_>, text: &str) -> bool {
    let fits = |schema| Schemas::default().judge_text(schema, text).is_none();
    let is_prefilled = last_turn(expected).is_some_and(|it| it.0 == Speaker::Assistant);
    matches!(expected.forced(), Forced::No) && !is_prefilled && expected.format().is_none_or(fits)
}

/// Only a count can tell, since a model may have spent its tokens on reasoning that it does not show.
fn is_cut_early(expected: Expected<'_>, heard: &Heard) -> bool {
    let written = heard.usage.map(|it| it.output()).filter(|it| *it > 0);
    let limit =
        expected.request.output.largest().map_or(SURELY_ALLOWED, |it| it.min(SURELY_ALLOWED));
    written.is_some_and(|it| it < limit - limit / 4) && !heard.signs().has_filled_context
}

fn is_prose(text: &str) -> bool {
    match find_json(text) {
        Ok(json) => json != text.trim(),
        Err(_) => text.trim_start().starts_with(char::is_alphabetic),
    }
}

/// JSON inside a sentence may be only an example.
fn stands_alone(json: &str, text: &str) -> bool {
    let is_bare = |line: Option<&str>| {
        line.unwrap_or_default().trim().trim_start_matches("```json").trim_matches('`').is_empty()
    };
    text.split_once(json).is_some_and(|(before, after)| {
        is_bare(before.rsplit('\n').next()) && is_bare(after.lines().next())
    })
}

/// Anthropic documents that Claude may have nothing to add to a tool's result. Any model may begin with
/// one of the request's stop sequences.
fn may_be_empty(expected: Expected<'_>, heard: &Heard) -> bool {
    let stop = Json::trusted(expected.body.trim_ascii()).get("stop");
    let mut may_stop = stop.is_string();
    stop.elements(|_| may_stop = true);
    let is_claude = expected.api == Codec::Messages || heard.model.contains("claude");
    may_stop || (is_claude && last_turn(expected).is_some_and(|(_, has_results)| has_results))
}

/// Who spoke last, and whether that was to give tools' results.
fn last_turn(expected: Expected<'_>) -> Option<(Speaker, bool)> {
    let history = expected.history()?;
    let last =
        history.turns.iter().rfind(|it| it.speaker != Speaker::Other || !it.results.is_empty())?;
    Some((last.speaker, !last.results.is_empty()))
}
