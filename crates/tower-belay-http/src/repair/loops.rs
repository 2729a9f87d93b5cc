//! Notices a model that keeps making the same calls and getting the same results.

use std::collections::BTreeSet;

use http::Request;
use serde_json::Value;
use tower::{Layer, ServiceExt};
use tower_belay::{Delivery, Events, Failure, InvalidSetting, Kind};

use super::{Answered, Inspected, around, edited, expected, label};
use crate::conversation::history::{Call, History, Speaker, ToolResult};
use crate::model::records::digest;
use crate::wire::{HttpService, Replay};

/// In calls.
const LONGEST_CYCLE: usize = 8;

/// Tells a model that it is in a loop, and then stops it. It goes by the request's own history.
///
/// A loop is one call, or a cycle of up to eight, that keeps getting the same results. Polling whose
/// results differ is none, and a turn of the user's ends it.
///
/// - **Readiness**: it is always ready, and waits for the inner service in its future.
/// - **Cloning** is needed of the service.
/// - **Cancellation** is the inner service's.
/// - **Cost** is a further pass over the request.
#[derive(Clone, Debug)]
#[must_use]
pub struct LoopLayer {
    max_repeats: usize,
    events: Events,
}

impl LoopLayer {
    /// After `max_repeats` rounds, which must be at least 2, the newest result gains a note. After twice as
    /// many, the request fails as `InvalidRequest`.
    pub fn new(max_repeats: u32) -> Result<Self, InvalidSetting> {
        if max_repeats < 2 {
            return Err(InvalidSetting::new("max_repeats", "must be at least 2"));
        }
        Ok(Self { max_repeats: max_repeats as usize, events: Events::new() })
    }

    /// Says where to report.
    pub fn events(self, events: Events) -> Self {
        Self { events, ..self }
    }

    /// The request with its note, if it needs one.
    fn noted(&self, request: &Request<Replay>) -> Result<Option<Request<Replay>>, Failure> {
        let Some(history) = expected(request).and_then(|it| it.history()) else { return Ok(None) };
        let calls = latest_calls(&history, self.max_repeats.saturating_mul(2 * LONGEST_CYCLE));
        let rounds = |cycle: usize| {
            let repeated = calls.iter().zip(calls.iter().skip(cycle)).take_while(|(a, b)| a == b);
            (repeated.count() / cycle + 1, cycle == 1)
        };
        let (rounds, is_one_call) = (1..=LONGEST_CYCLE).map(rounds).max().unwrap_or_default();
        let what = match is_one_call {
            true => format!("the same tool call {rounds} times, with the same result each time"),
            false => format!(
                "the same cycle of tool calls {rounds} times, with the same results each time"
            ),
        };
        if rounds / 2 >= self.max_repeats {
            let why = format!(
                "the conversation is in a loop: the model has made {what}. A new message from the user ends it"
            );
            return Err(Failure::new(Kind::InvalidRequest)
                .with_message(why)
                .with_delivery(Delivery::NotSent));
        }
        let note = format!(
            "[Note: you have made {what}. Doing so again will not help. Try something else, or give your answer.]"
        );
        let newest = history.results().next_back().filter(|_| rounds >= self.max_repeats);
        let edit = newest
            .and_then(|it| history.append(it.content, &note).or_else(|| history.say(None, &note)));
        Ok(edit.and_then(|edit| edited(request, vec![edit])))
    }
}

impl<S: Inspected> Layer<S> for LoopLayer {
    type Service = HttpService;

    fn layer(&self, inner: S) -> HttpService {
        around(self, inner, watch)
    }
}

async fn watch(layer: LoopLayer, inner: HttpService, request: Request<Replay>) -> Answered {
    let Some(noted) = layer.noted(&request)? else { return inner.oneshot(request).await };
    let mut response = inner.oneshot(noted).await?;
    label(&mut response, "loop_note", &layer.events);
    Ok(response)
}

/// A digest of each call and its result since the user last spoke, newest first.
fn latest_calls(history: &History<'_>, most: usize) -> Vec<[u8; 16]> {
    let (mut digests, mut round, mut results) =
        (Vec::new(), BTreeSet::new(), Vec::<&ToolResult<'_>>::new());
    for turn in history.turns.iter().rev().take_while(|it| it.speaker != Speaker::User) {
        // Calls that are made together may come in any order, and are no repeat, as none had seen a result.
        if !turn.results.is_empty() {
            digests.extend(std::mem::take(&mut round));
        }
        results.extend(&turn.results);
        round.extend(turn.calls.iter().filter_map(|call| {
            let at = results.iter().rposition(|it| it.id == call.id)?;
            Some(digest(&[&identify(call), &results.remove(at).words()]))
        }));
        if digests.len() >= most || results.len() > most {
            break;
        }
    }
    digests.extend(round);
    digests
}

fn identify(call: &Call<'_>) -> [u8; 16] {
    let written = call.arguments.as_str();
    let written = written.as_deref().map_or(call.arguments.text(), str::as_bytes);
    let plain = serde_json::from_slice(written).map(|mut it: Value| {
        it.sort_all_objects();
        it.to_string()
    });
    // Numbers that are too long to be read exactly would look equal.
    let plain =
        plain.ok().filter(|_| !written.windows(19).any(|it| it.iter().all(u8::is_ascii_digit)));
    digest(&[call.name.text(), plain.as_deref().map_or(written, str::as_bytes)])
}
