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

fn directions() -> impl Iterator<Item = [Codec; 2]> {
    Codec::ALL
        .into_iter()
        .flat_map(|from| Codec::ALL.map(|to| [from, to]))
        .filter(|[from, to]| from != to)
}

fn step(request: &Value, way: [Codec; 2]) -> Translated {
    translate(request.to_string().as_bytes(), way, &target("compatible")).unwrap()
}

/// A chat request in `api`, and the reverse.
fn from_chat(request: &Value, api: Codec) -> Value {
    if api == Chat { request.clone() } else { parsed(&step(request, [Chat, api]).body) }
}

fn to_chat(request: &Value, api: Codec) -> Value {
    if api == Chat { request.clone() } else { parsed(&step(request, [api, Chat]).body) }
}

fn way_back([caller, backend]: [Codec; 2]) -> WayBack {
    step(&from_chat(&asking(Messages, "f"), caller), [caller, backend]).way_back
}

/// An answer's text, thought, calls' inputs, ending and tokens, as a chat caller gets them.
fn meaning(answer: &Value, api: Codec) -> Value {
    let chat = if api == Chat {
        answer.clone()
    } else {
        parsed(&way_back([Chat, api]).whole(answer.to_string().as_bytes()).unwrap())
    };
    let (choice, usage) = (&chat["choices"][0], &chat["usage"]);
    let calls = choice["message"]["tool_calls"].as_array().into_iter().flatten();
    let calls = Value::from_iter(calls.map(|it| it["function"].clone()));
    let said = &choice["message"];
    json!([
        said["content"],
        said["reasoning_content"],
        calls,
        choice["finish_reason"],
        usage["prompt_tokens"],
        usage["completion_tokens"]
    ])
}

/// What `events` become when they arrive `size` at a time.
fn stream(events: &[u8], way: [Codec; 2], size: usize) -> Vec<u8> {
    let (mut stream, events) = (way_back(way).stream(), Vec::from_iter(server_sent(events)));
    let out: Vec<u8> =
        events.chunks(size).flat_map(|it| stream.push(&it.concat()).unwrap()).collect();
    [out, stream.end().unwrap()].concat()
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn a_round_trip_keeps_a_conversation_and_later_turns_change_no_earlier_one(
        rounds in prop::collection::vec((turn(), WORDS), 1..4),
    ) {
        let (chat, shorter) = (conversation(&rounds), conversation(&rounds[..rounds.len() - 1]));
        for [from, to] in directions() {
            let [there, earlier] = [&chat, &shorter].map(|it| parsed(&step(&from_chat(it, from), [from, to]).body));
            let back = parsed(&step(&there, [to, from]).body);
            let turns = |request: &Value| request.get("messages").unwrap_or(&request["input"]).as_array().unwrap().clone();
            prop_assert_eq!(turns(&to_chat(&back, from)), turns(&chat), "{:?} to {:?}", from, to);
            prop_assert!(turns(&there).starts_with(&turns(&earlier)));
        }
    }

    #[test]
    fn a_stream_split_anywhere_amounts_to_its_whole_twin(turn in turn(), thought in WORDS, size in 1..9usize) {
        let (mut said, usage) = (chat_turn(&turn), json!({ "prompt_tokens": 5, "completion_tokens": 2 }));
        said["reasoning_content"] = thought.clone().into();
        let reason = if turn.1.is_empty() { "stop" } else { "tool_calls" };
        let answer = json!({ "id": "c1", "choices": [{ "message": said, "finish_reason": reason }], "usage": usage });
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

        for [caller, backend] in directions() {
            let (mut whole, mut events) = (answer.to_string().into_bytes(), sse(&chunks));
            for way in [[backend, Chat], [caller, backend]].into_iter().filter(|[to, from]| to != from) {
                (whole, events) = (way_back(way).whole(&whole).unwrap(), stream(&events, way, size));
            }
            let mut joined = assemble(caller, &events);
            if caller == Chat {
                joined["choices"] = json!([joined]);
            }
            for twin in [parsed(&whole), joined] {
                prop_assert_eq!(meaning(&twin, caller), meaning(&answer, Chat), "{:?} from {:?}", caller, backend);
            }
        }
    }

    #[test]
    fn any_request_is_refused_or_becomes_json(
        request in any_json(&["messages", "input", "role", "content", "type", "tools", "function", "name", "system", "tool_calls", "stop", "text", "reasoning"]),
    ) {
        for way in directions() {
            let translated = translate(format!("{request:#}").as_bytes(), way, &Target::default());
            prop_assert!(translated.into_iter().all(|it| parsed(&it.body).is_object()));
        }
    }
}
