use serde_json::json;

use super::*;
use crate::conversation::Codec::{Chat, Messages, Responses};
use crate::testing::{assemble, sse};

/// A whole stream, one event at a time: a thought, `words`, and a tool call in two pieces.
fn answer(api: Codec, id: &str, words: &[&str]) -> Vec<Value> {
    let arguments = ["{\"x\"", ":1}"];
    if api == Chat {
        let mut deltas =
            vec![json!({ "role": "assistant" }), json!({ "reasoning_content": "Hm." })];
        deltas.extend(words.iter().map(|it| json!({ "content": it })));
        deltas
            .push(json!({ "tool_calls": [{ "index": 0, "id": id, "function": { "name": "f" } }] }));
        deltas.extend(
            arguments.map(
                |it| json!({ "tool_calls": [{ "index": 0, "function": { "arguments": it } }] }),
            ),
        );
        let mut chunks: Vec<_> =
            deltas.iter().map(|it| json!({ "id": id, "choices": [{ "delta": it }] })).collect();
        chunks
            .push(json!({ "id": id, "choices": [{ "delta": {}, "finish_reason": "tool_calls" }] }));
        chunks.push(json!({ "id": id, "choices": [], "usage": { "prompt_tokens": 10, "completion_tokens": 50 } }));
        return [chunks, vec![json!("[DONE]")]].concat();
    }
    let blocks = [
        (
            json!({ "type": "thinking" }),
            vec![
                json!({ "thinking": "Hm." }),
                json!({ "type": "signature_delta", "signature": "s" }),
            ],
        ),
        (
            json!({ "type": "text", "text": "" }),
            words.iter().map(|it| json!({ "text": it })).collect(),
        ),
        (
            json!({ "type": "tool_use", "id": id }),
            arguments.map(|it| json!({ "partial_json": it })).into(),
        ),
    ];
    let mut events = vec![
        json!({ "type": "message_start", "message": { "id": id, "usage": { "input_tokens": 10 } } }),
    ];
    for (index, (block, deltas)) in blocks.into_iter().enumerate() {
        events
            .push(json!({ "type": "content_block_start", "index": index, "content_block": block }));
        events.extend(
            deltas
                .iter()
                .map(|it| json!({ "type": "content_block_delta", "index": index, "delta": it })),
        );
        events.push(json!({ "type": "content_block_stop", "index": index }));
    }
    events.push(json!({ "type": "message_delta", "delta": { "stop_reason": "tool_use" }, "usage": { "output_tokens": 50 } }));
    [events, vec![json!({ "type": "message_stop" })]].concat()
}

const WORDS: [&str; 3] = ["The quick ", "brown", " fox."];

#[test]
fn a_stream_that_is_not_cut_passes_byte_for_byte() {
    for api in [Chat, Messages] {
        let stream = [b": hello\n\n".into(), sse(&answer(api, "first", &WORDS))].concat();
        assert_eq!(Joiner::new(api).push(&stream).unwrap(), stream);
    }
}

#[test]
fn cut_anywhere_and_then_again_the_caller_sees_one_stream_and_one_whole_call() {
    for (api, method) in [Chat, Messages]
        .into_iter()
        .flat_map(|api| [Method::Prefill, Method::Prompt, Method::Afresh].map(|it| (api, it)))
    {
        let unfinished = |events: &[Value]| events.len() - if api == Chat { 3 } else { 2 };
        let first = answer(api, "first", &WORDS);
        for (cut, again) in
            (1..=unfinished(&first)).flat_map(|cut| (1..12).map(move |again| (cut, again)))
        {
            let mut joiner = Joiner::new(api);
            let mut out = joiner.push(&sse(&first[..cut])).unwrap();
            for (id, is_cut) in [("second", true), ("third", false)] {
                let (whole, shown) = (WORDS.concat(), joiner.delivered().unwrap().0.trim_end());
                let from = match method {
                    Method::Prefill => shown.len(),
                    Method::Prompt => shown.rfind(' ').map_or(0, |it| it + 1),
                    Method::Afresh => 0,
                };
                let events =
                    answer(api, id, &whole[from..].split_inclusive('o').collect::<Vec<_>>());
                joiner.join(method);
                let end = if is_cut { again.min(unfinished(&events)) } else { events.len() };
                out.extend(joiner.push(&sse(&events[..end])).unwrap());
            }
            let whole = assemble(api, &out);
            let (text, calls, input, output) = match api {
                Chat => (
                    whole["message"]["content"].to_string(),
                    whole["message"]["tool_calls"].clone(),
                    "prompt_tokens",
                    "completion_tokens",
                ),
                _ => {
                    let of_type = |kind| {
                        whole["content"]
                            .as_array()
                            .unwrap()
                            .iter()
                            .filter(move |it| it["type"] == kind)
                    };
                    let text: String =
                        of_type("text").filter_map(|it| it["text"].as_str()).collect();
                    assert!(of_type("thinking").all(|it| it["signature"].is_string()));
                    (
                        json!(text).to_string(),
                        of_type("tool_use").cloned().collect(),
                        "input_tokens",
                        "output_tokens",
                    )
                }
            };
            let case = format!("{api:?} {method:?} {cut} {again}: {whole}");
            assert!(text == "\"The quick brown fox.\"" && whole["id"] == "first", "{case}");
            assert!(calls[0]["id"] == "third" && calls[1].is_null(), "{case}");
            assert!(
                whole["usage"][input] == 30 && whole["usage"][output].as_u64() >= Some(50),
                "{case}"
            );
        }
    }
}

#[test]
fn a_fresh_answer_that_differs_adds_nothing() {
    for (api, cut) in [(Chat, 3), (Messages, 7)] {
        let mut joiner = Joiner::new(api);
        joiner.push(&sse(&answer(api, "first", &WORDS)[..cut])).unwrap();
        joiner.join(Method::Afresh);
        assert_eq!(joiner.push(&sse(&answer(api, "second", &["The ", "slow"]))), Err(Diverged));
    }
}

#[test]
fn a_prefill_is_used_only_where_it_can_work() {
    let takes = |dialect| crate::conversation::Target {
        takes_prefill: true,
        quirks: crate::conversation::Quirks::of(&crate::dialect::Dialect::named(dialect).unwrap()),
        ..Default::default()
    };
    for (request, dialect, delivered, method) in [
        (r#"{"tools":[{"name":"f"}]}"#, "anthropic", "So", Method::Prefill),
        (r#"{"tools":[{"name":"f"}]}"#, "deepseek", "So", Method::Prompt),
        (r#"{"thinking":{"type":"adaptive"}}"#, "anthropic", "So", Method::Prompt),
        (r#"{"output_config":{"format":{}}}"#, "anthropic", "So", Method::Afresh),
        ("{}", "anthropic", " ", Method::Afresh),
    ] {
        assert_eq!(
            Asked::read(Messages, request.as_bytes()).unwrap().method(
                &takes(dialect),
                delivered,
                true
            ),
            method
        );
    }
    assert!(Asked::read(Chat, br#"{"n":2}"#).is_none());
}

/// What the caller has, when a stream is cut after `first` and a fresh answer follows.
fn joined(api: Codec, first: &[Value], second: &[Value]) -> Value {
    let mut joiner = Joiner::new(api);
    let mut out = joiner.push(&sse(first)).unwrap();
    joiner.join(Method::Afresh);
    out.extend(joiner.push(&sse(second)).unwrap());
    assemble(api, &out)
}

#[test]
fn a_role_that_was_held_with_a_tool_call_is_written_again() {
    let second = answer(Chat, "second", &[]);
    let mut first = second[2].clone();
    first["choices"][0]["delta"]["role"] = "assistant".into();
    for first in [&first, &second[0]] {
        assert_eq!(
            joined(Chat, std::slice::from_ref(first), &second)["message"]["role"],
            "assistant"
        );
    }
}

#[test]
fn a_continued_message_can_be_sent_back_as_a_turn() {
    let (first, mut second) = (answer(Messages, "first", &WORDS), answer(Messages, "second", &[]));
    let blocks = |message: Value| -> Vec<Value> {
        let blocks = message["content"].as_array().unwrap().iter();
        blocks.map(|it| it.get("signature").unwrap_or(&it["type"]).clone()).collect()
    };
    assert_eq!(blocks(joined(Messages, &first[..1], &second)), ["s", "tool_use"]);
    // The cut is after a text block's start, and no text follows.
    assert_eq!(blocks(joined(Messages, &first[..6], &second)), ["s", "belay:", "tool_use"]);
    second[3]["delta"]["signature"] = "belay:gemini:extra".into();
    assert_eq!(blocks(joined(Messages, &first[..6], &second))[1], "belay:gemini:extra");
}

#[test]
fn a_last_event_does_not_make_half_a_call_whole() {
    for api in [Chat, Messages] {
        let events = answer(api, "first", &WORDS);
        for (lost, is_whole) in [(3, true), (4, false)] {
            let mut joiner = Joiner::new(api);
            let events = [&events[..events.len() - lost], &events[events.len() - 1..]].concat();
            let out = String::from_utf8(joiner.push(&sse(&events)).unwrap()).unwrap();
            assert_eq!((out.contains("tool_"), joiner.end().is_some()), (is_whole, is_whole));
            assert_eq!(joiner.delivered().is_some(), !is_whole);
        }
    }
}

#[test]
fn a_whole_answer_that_lost_its_last_event_gets_one() {
    for api in [Chat, Messages] {
        let (events, mut joiner) = (answer(api, "first", &WORDS), Joiner::new(api));
        let out = joiner.push(&sse(&events[..events.len() - 1])).unwrap();
        assert_eq!([out, joiner.end().unwrap()].concat(), sse(&events));
        assert_eq!(joiner.end(), Some(Vec::new()));
    }
}

/// The events of a response, made from the same answer as a chat stream.
fn response(id: &str, words: &[&str]) -> Vec<Value> {
    let request = br#"{"input":"Go."}"#;
    let translated = crate::translate::translate(request, [Responses, Chat], &Default::default());
    let events =
        translated.unwrap().way_back.stream().push(&sse(&answer(Chat, id, words))).unwrap();
    server_sent(&events)
        .map(|it| serde_json::from_slice(&Event::parse(Format::ServerSent, it).data).unwrap())
        .collect()
}

#[test]
fn a_response_that_is_cut_anywhere_twice_is_still_one_response() {
    let first = response("first", &WORDS);
    assert_eq!(Joiner::new(Responses).push(&sse(&first)).unwrap(), sse(&first));
    for (cut, again) in
        (1..first.len()).flat_map(|cut| (1..first.len()).map(move |again| (cut, again)))
    {
        let mut joiner = Joiner::new(Responses);
        let mut out = joiner.push(&sse(&first[..cut])).unwrap();
        for events in [&response("second", &WORDS)[..again], &response("third", &WORDS)] {
            assert!(joiner.delivered().is_some());
            joiner.join(Method::Afresh);
            out.extend(joiner.push(&sse(events)).unwrap());
        }
        let whole = assemble(Responses, &out);
        let items = whole["output"].as_array().unwrap();
        let text =
            String::from_iter(items.iter().filter_map(|it| it["content"][0]["text"].as_str()));
        let calls = Vec::from_iter(items.iter().filter_map(|it| it["call_id"].as_str()));
        assert_eq!((&*text, calls), ("The quick brown fox.", vec!["third"]), "{cut} {again}");
        assert_eq!(whole["usage"]["input_tokens"], 30);
    }
}
