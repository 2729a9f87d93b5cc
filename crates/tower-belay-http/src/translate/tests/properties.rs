use proptest::prelude::*;

use super::*;
use crate::testing::{any_json, seeded};

const WORDS: &str = "[a-c][ a\"\\\\\né😀]{0,12}";

/// An assistant's text, and its calls' ids and inputs.
type Turn = (Option<String>, Vec<(String, Value)>);

fn turn() -> impl Strategy<Value = Turn> {
    let calls = prop::collection::btree_map("[a-b.:_-]{1,4}", any_json(&["x", "y"]), 0..3);
    (prop::option::of(WORDS), calls).prop_map(|(text, calls)| {
        let text = text.or(calls.is_empty().then(|| "So.".into()));
        (text, calls.into_iter().map(|(id, input)| (id, json!({ "x": input }))).collect())
    })
}

fn chat_turn((text, calls): &Turn) -> Value {
    let mut turn = json!({ "role": "assistant", "content": text });
    if !calls.is_empty() {
        turn["tool_calls"] =
            calls.iter().map(|(id, input)| call(id, "f", &input.to_string())).collect();
    }
    turn
}

fn conversation(rounds: &[(Turn, String)]) -> Value {
    let mut turns = vec![json!({ "role": "system", "content": "Be brief." }), user("Go.")];
    for (turn, words) in rounds {
        turns.push(chat_turn(turn));
        turns.extend(
            turn.1
                .iter()
                .map(|(id, _)| json!({ "role": "tool", "tool_call_id": id, "content": words })),
        );
        turns.push(user(words));
    }
    json!({ "messages": turns, "max_tokens": 9 })
}

fn pieces(text: &str, size: usize) -> Vec<String> {
    text.chars().collect::<Vec<_>>().chunks(size).map(String::from_iter).collect()
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_round_trip_keeps_a_conversation_and_later_turns_change_no_earlier_one(
        rounds in prop::collection::vec((turn(), WORDS), 1..4),
    ) {
        let (chat, shorter) = (conversation(&rounds), conversation(&rounds[..rounds.len() - 1]));
        let messages = body(&chat, Messages, "anthropic");
        prop_assert_eq!(&body(&messages, Chat, "compatible"), &chat);
        let earlier = body(&shorter, Messages, "anthropic");
        prop_assert!(messages["messages"].as_array().unwrap().starts_with(earlier["messages"].as_array().unwrap()));
    }

    #[test]
    fn a_stream_split_anywhere_amounts_to_its_whole_twin(turn in turn(), thought in WORDS, size in 1..9usize) {
        let (mut said, usage) = (chat_turn(&turn), json!({ "prompt_tokens": 5, "completion_tokens": 2 }));
        said["reasoning_content"] = thought.clone().into();
        let answer = json!({ "id": "c1", "choices": [{ "message": said, "finish_reason": "stop" }], "usage": usage });
        let mut chunks = Vec::new();
        for (key, text) in [("reasoning_content", Some(&thought)), ("content", turn.0.as_ref())] {
            chunks.extend(text.into_iter().flat_map(|it| pieces(it, size)).map(|it| chunk(json!({ key: it }))));
        }
        for (index, (id, input)) in turn.1.iter().enumerate() {
            chunks.push(chunk(json!({ "tool_calls": [{ "index": index, "id": id, "function": { "name": "f" } }] })));
            let more = |it| chunk(json!({ "tool_calls": [{ "index": index, "function": { "arguments": it } }] }));
            chunks.extend(pieces(&input.to_string(), size).into_iter().map(more));
        }
        chunks.extend([finish("stop"), json!({ "choices": [], "usage": usage })]);

        let context = |to| sent(&asking(to, "f"), to, &target("compatible")).context;
        let whole = context(Chat).whole(Messages, answer.to_string().as_bytes()).unwrap();
        let mut stream = context(Chat).stream(Messages);
        let mut events: Vec<u8> = chunks.chunks(size).flat_map(|it| stream.push(&sse(it)).unwrap()).collect();
        events.extend(stream.end().unwrap());
        let (message, twin) = (assemble(Messages, &events), parsed(&whole));
        for key in ["id", "content", "stop_reason", "usage"] {
            prop_assert_eq!(&message[key], &twin[key]);
        }

        let twin = parsed(&context(Messages).whole(Chat, &whole).unwrap());
        let back = assemble(Chat, &context(Messages).stream(Chat).push(&events).unwrap());
        prop_assert_eq!((&back["message"], &back["usage"]), (&twin["choices"][0]["message"], &twin["usage"]));
        prop_assert_eq!(&back["finish_reason"], &twin["choices"][0]["finish_reason"]);
        prop_assert_eq!(&back["message"]["content"], &said["content"]);
    }

    #[test]
    fn any_request_is_refused_or_becomes_json(
        request in any_json(&["messages", "role", "content", "type", "tools", "function", "name", "system", "tool_calls", "stop"]),
    ) {
        for to in [Chat, Messages] {
            let translated = translate(format!("{request:#}").as_bytes(), to, &Target::default());
            prop_assert!(translated.into_iter().all(|it| parsed(&it.body).is_object()));
        }
    }
}
