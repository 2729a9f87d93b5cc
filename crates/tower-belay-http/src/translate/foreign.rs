//! Takes out of a request in its backend's own API what other backends have left in it.

use memchr::memmem;

use crate::conversation::seal::{MARK, SIGNATURES};
use crate::conversation::{Codec, Ids, Target, ids};
use crate::model::Dropped;
use crate::wire::json::{Array, Json, Write};

/// Among what a backend refuses, it stands for all earlier thinking, whoever signed it.
pub(crate) const SIGNED_THINKING: &str = "signed_thinking";

/// `None` if there is nothing of the kind.
pub(crate) fn remove(api: Codec, body: &[u8], target: &Target) -> Option<(Vec<u8>, Dropped)> {
    let (quirks, has) = (target.quirks, |text: &str| memmem::find(body, text.as_bytes()).is_some());
    let is_choosy =
        quirks.needs_reasoning || quirks.needs_signature || quirks.ids == Ids::NineAlphanumerics;
    let clean = match api {
        Codec::Messages if has(MARK) || target.refuses.contains(SIGNED_THINKING) => clean_messages,
        Codec::Chat if has(SIGNATURES) || (is_choosy && has(CLAUDE_CALL)) => clean_chat,
        // A response's items are known by their ids.
        Codec::Messages | Codec::Chat | Codec::Responses => return None,
    };
    let mut dropped = Dropped::default();
    let body = clean(Json::parse(body).ok()?, target, &mut dropped)?;
    Some((body, dropped))
}

fn clean_messages(request: Json<'_>, target: &Target, dropped: &mut Dropped) -> Option<Vec<u8>> {
    let (mut turns, mut has_changed) = (Array::default(), false);
    // Whether the tool loop in progress has been through translation, and has had no signed thinking since.
    let mut lacks_thinking = false;
    request.get("messages").elements(|turn| {
        let ([role, content], mut kept) = (turn.pick(["role", "content"]), Array::default());
        let (mut has_foreign, mut has_signed, mut has_results) = (false, false, false);
        content.elements(|block| {
            let [kind, signature] = block.pick(["type", "signature"]);
            match kind.word() {
                "thinking" if signature.word().starts_with(MARK) => return has_foreign = true,
                "thinking" | "redacted_thinking" if target.refuses.contains(SIGNED_THINKING) => {
                    return has_foreign = true;
                }
                "thinking" | "redacted_thinking" => has_signed = true,
                "tool_result" => has_results = true,
                _ => {}
            }
            kept.push(block);
        });
        lacks_thinking = (lacks_thinking || has_foreign)
            && !has_signed
            && (role.word() != "user" || has_results);
        has_changed |= has_foreign;
        match has_foreign {
            true => turns
                .push(kept.non_empty().map(|it| turn.without(&["content"]).with("content", it))),
            false => turns.push(turn),
        }
    });
    dropped.add("thinking");
    // With a budget for thinking, the messages API refuses a tool loop that does not begin with some.
    let must_not_think = lacks_thinking && request.get("thinking").get("type").word() == "enabled";
    let left_out: &[&str] = if must_not_think { &["messages", "thinking"] } else { &["messages"] };
    has_changed.then(|| request.without(left_out).with("messages", turns).to_json())
}

const CLAUDE_CALL: &str = "toolu_";

fn clean_chat(request: Json<'_>, target: &Target, dropped: &mut Dropped) -> Option<Vec<u8>> {
    let (quirks, mut turns, mut has_changed) = (target.quirks, Array::default(), false);
    let is_foreign = |id: Json<'_>| id.word().starts_with(CLAUDE_CALL);
    let fitted = |id: Json<'_>| ids::fitted(id.word(), quirks.ids);
    request.get("messages").elements(|turn| {
        let [signatures, reasoning, calls, answers] =
            turn.pick([SIGNATURES, "reasoning_content", "tool_calls", "tool_call_id"]);
        let has_foreign_calls = calls.find("*/id", |id| is_foreign(id).then_some(())).is_some();
        if signatures.is_null() && !has_foreign_calls && !is_foreign(answers) {
            return turns.push(turn);
        }
        let mut own_calls = Array::default();
        calls.elements(|call| {
            let own = call.without(&["id", "extra_content"]).with("id", fitted(call.get("id")));
            own_calls.push(own.with("extra_content", quirks.stand_in_signature()));
        });
        let mut own =
            turn.without(&[SIGNATURES, "reasoning_content", "tool_calls", "tool_call_id"]);
        match (quirks.needs_reasoning && !own_calls.is_empty(), reasoning.has_text()) {
            (true, true) => own.set("reasoning_content", reasoning),
            (true, false) => own.set("reasoning_content", " "),
            (false, true) => dropped.add("reasoning_content"),
            (false, false) => {}
        }
        own.set("tool_call_id", answers.is_string().then(|| fitted(answers)));
        turns.push(own.with("tool_calls", own_calls.non_empty()));
        has_changed = true;
    });
    has_changed.then(|| request.without(&["messages"]).with("messages", turns).to_json())
}
