//! Gives each tool call one result, in its right place.

use std::collections::HashMap;

use http::Request;

use crate::conversation::Codec;
use crate::conversation::history::{Call, History, Speaker, Turn};
use crate::repair::{edited, expected};
use crate::wire::Replay;
use crate::wire::json::{Array, Json, Write, object};

const INTERRUPTED: &str = "This call was interrupted, and its outcome is unknown. It may or may not have taken effect, so check before you repeat it.";
const DROPPED: &str = "[A tool's result has been removed here, because no call had asked for it.]";
/// OpenAI names a call that is only in its own store.
const BEFORE_A_STORED_CALL: &str = "No tool output found for function call ";

/// The mended request and the names of the changes, if anything is amiss.
pub(super) fn mend(
    request: &Request<Replay>,
    complaint: &str,
) -> Option<(Request<Replay>, Vec<&'static str>)> {
    let asked = expected(request)?;
    let history = asked.history()?;
    let knows_all =
        !asked.request.is_continued && history.turns.iter().all(|it| it.speaker != Speaker::Stored);
    let pairs = Pairs::of(&history, knows_all)?;
    let stored = complaint.split_once(BEFORE_A_STORED_CALL).filter(|_| !knows_all);
    let stored = stored.and_then(|(_, rest)| rest.split([' ', '.']).next()).map(|id| id.to_json());
    let stored = stored
        .as_deref()
        .map(Json::trusted)
        .filter(|id| history.turns.iter().flat_map(|it| &it.calls).all(|it| it.id != *id))
        .filter(|id| history.results().all(|it| it.id != *id));

    let is_missing = pairs.answers.iter().flatten().any(Option::is_none) || stored.is_some();
    let changes = [
        (is_missing, "interrupted_call"),
        (!pairs.strays.is_empty() || pairs.has_misplaced, "stray_result"),
    ];
    let changes = Vec::from_iter(changes.into_iter().filter(|it| it.0).map(|it| it.1));
    let mut turns = match history.api {
        _ if changes.is_empty() => return None,
        Codec::Chat => pairs.in_chat(&history),
        Codec::Messages => pairs.in_messages(&history),
        Codec::Responses => pairs.in_responses(&history, stored),
    };
    turns.push(
        pairs
            .would_end_in_a_prefill(&history)
            .then(|| object! { "role": "user", "content": DROPPED }),
    );
    Some((edited(request, vec![history.replace_turns(turns)])?, changes))
}

struct Pairs<'a> {
    /// For each turn, the result of each of its calls.
    answers: Vec<Vec<Option<Json<'a>>>>,
    /// The turns that have a result with no call.
    strays: Vec<usize>,
    has_misplaced: bool,
}

impl<'a> Pairs<'a> {
    /// Some servers use the same ids in every turn, so a result answers the latest call that is open.
    fn of(history: &History<'a>, knows_all: bool) -> Option<Self> {
        let answers = history.turns.iter().map(|it| vec![None; it.calls.len()]).collect();
        let mut pairs = Self { answers, strays: Vec::new(), has_misplaced: false };
        let (mut open, mut last_break) = (HashMap::<_, Vec<_>>::new(), 0);
        for (at, turn) in history.turns.iter().enumerate() {
            for result in &turn.results {
                match open.get_mut(&result.id.as_str()?).and_then(Vec::pop) {
                    Some((asked_in, call)) => {
                        let answers: &mut Vec<_> = &mut pairs.answers[asked_in];
                        answers[call] = Some(result.whole);
                        pairs.has_misplaced |=
                            asked_in < last_break && history.api != Codec::Responses;
                    }
                    None => pairs.strays.extend(knows_all.then_some(at)),
                }
            }
            let is_merged = history.api == Codec::Messages && turn.speaker == Speaker::Assistant;
            if (turn.results.is_empty() && !is_merged) || turn.speaker == Speaker::User {
                last_break = at;
            }
            for (index, call) in turn.calls.iter().enumerate().rev() {
                open.entry(call.id.as_str()?).or_default().push((at, index));
            }
        }
        Some(pairs)
    }

    /// Whether dropping the last results leaves the assistant's own words for it to continue.
    fn would_end_in_a_prefill(&self, history: &History<'_>) -> bool {
        let last =
            history.turns.iter().rfind(|it| it.results.is_empty() || it.speaker == Speaker::User);
        self.strays.last().is_some_and(|at| at + 1 == history.turns.len())
            && last.is_some_and(|it| it.speaker == Speaker::Assistant && it.calls.is_empty())
    }

    fn add_results(&self, history: &History<'_>, at: usize, out: &mut Array) {
        for (call, answer) in history.turns[at].calls.iter().zip(&self.answers[at]) {
            match answer {
                Some(result) => out.push(*result),
                None => out.push(history.failed(call, INTERRUPTED)),
            }
        }
    }

    fn in_chat(&self, history: &History<'_>) -> Array {
        let mut turns = Array::default();
        for (at, turn) in history.turns.iter().enumerate().filter(|(_, it)| it.results.is_empty()) {
            turns.push(turn.json);
            self.add_results(history, at, &mut turns);
        }
        turns
    }

    /// The results come first in the user's next turn.
    fn in_messages(&self, history: &History<'_>) -> Array {
        let (mut turns, mut due) = (Array::default(), Array::default());
        let user =
            |blocks: Array| blocks.non_empty().map(|it| object! { "role": "user", "content": it });
        for (at, Turn { json, speaker, results, .. }) in history.turns.iter().enumerate() {
            let [role, content] = json.pick(["role", "content"]);
            if *speaker == Speaker::Assistant {
                let follows_its_own = at > 0 && history.turns[at - 1].speaker == Speaker::Assistant;
                turns.push(user(if follows_its_own {
                    Array::default()
                } else {
                    std::mem::take(&mut due)
                }));
                turns.push(*json);
                self.add_results(history, at, &mut due);
            } else if role.word() != "user" || (due.is_empty() && results.is_empty()) {
                turns.push(user(std::mem::take(&mut due)));
                turns.push(*json);
            } else {
                due.push(content.has_text().then(|| object! { "type": "text", "text": content }));
                content.elements(|it| {
                    due.push((it.first("type").word() != "tool_result").then_some(it))
                });
                turns.push(user(std::mem::take(&mut due)));
            }
        }
        turns.push(user(due));
        turns
    }

    /// A result may be anywhere after its call.
    fn in_responses(&self, history: &History<'_>, stored: Option<Json<'_>>) -> Array {
        let mut turns =
            Array::from_iter(stored.map(|id| history.failed(&Call::stored(id), INTERRUPTED)));
        turns.push(history.opening());
        let mut due = Array::default();
        for (at, turn) in history.turns.iter().enumerate() {
            if turn.calls.is_empty() && turn.results.is_empty() {
                turns.append(&mut due);
            }
            turns.push(self.strays.binary_search(&at).is_err().then_some(turn.json));
            let unanswered = turn.calls.iter().zip(&self.answers[at]).filter(|it| it.1.is_none());
            unanswered.for_each(|(call, _)| due.push(history.failed(call, INTERRUPTED)));
        }
        turns.append(&mut due);
        turns
    }
}
