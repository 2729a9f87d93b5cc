use super::*;

fn piece(index: Option<u64>, id: &str, name: &str, arguments: &str) -> Value {
    json!({ "index": index, "id": id, "function": { "name": name, "arguments": arguments } })
}

fn calls(pieces: &[Value]) -> Value {
    chunk(json!({ "tool_calls": pieces }))
}

fn without_foreign(api: Codec, request: &Value, dialect: &str) -> Option<Value> {
    foreign::remove(api, request.to_string().as_bytes(), &target(dialect))
        .map(|(body, _)| parsed(&body))
}

#[test]
fn parallel_calls_become_blocks_that_do_not_overlap_however_they_are_numbered() {
    let (zero, one) = (Some(0), Some(1));
    for pieces in [
        vec![
            piece(zero, "a", "f", "{\"x\""),
            piece(one, "b", "g", ""),
            piece(zero, "", "", ":1}"),
            piece(one, "", "", "{}"),
        ],
        vec![piece(zero, "a", "f", "{\"x\":1}"), piece(zero, "b", "g", "")],
        vec![piece(None, "a", "f", "{\"x\":1}"), piece(None, "b", "g", "{}")],
        vec![
            piece(zero, "a", "f", "{\"x\""),
            piece(zero, "a", "f", ":1}"),
            piece(one, "b", "g", "{}"),
            piece(zero, "", "", ""),
        ],
    ] {
        for chunks in [vec![calls(&pieces)], pieces.chunks(1).map(calls).collect()] {
            let events =
                [vec![chunk(json!({ "content": "So." }))], chunks, vec![finish("stop")]].concat();
            let message = streamed(&asking(Chat, "f"), Chat, "openai", &events);
            let blocks = [
                json!({ "type": "text", "text": "So." }),
                tool_use("a", "f", json!({ "x": 1 })),
                tool_use("b", "g", json!({})),
            ];
            assert_eq!(
                (&message["content"], &message["stop_reason"]),
                (&json!(blocks.map(in_reply)), &json!("tool_use"))
            );
        }
    }
}

#[test]
fn a_call_is_passed_on_once_the_next_begins_and_half_a_call_never_is() {
    let start = || sent(&asking(Chat, "f"), Chat, &target("openai")).way_back.stream();
    let begun = sse(&[calls(&[piece(Some(0), "a", "f", "{}"), piece(Some(1), "b", "g", "{\"x")])]);
    for (reason, is_answer) in [("length", true), ("tool_calls", false)] {
        let mut stream = start();
        assert_eq!(
            String::from_utf8(stream.push(&begun).unwrap())
                .unwrap()
                .matches("\"tool_use\"")
                .count(),
            1
        );
        let rest = stream.push(&sse(&[finish(reason), json!("[DONE]")])).map(String::from_utf8);
        assert_eq!(
            rest.is_ok_and(
                |it| it.is_ok_and(|it| it.contains("max_tokens") && !it.contains("\"tool_use"))
            ),
            is_answer
        );
    }
    let endless = sse(&[calls(&[piece(Some(0), "a", "f", &"x".repeat(9 << 20))])]);
    assert!(start().push(&endless).is_err());
}

#[test]
fn an_id_and_a_name_that_one_side_refuses_come_back_as_they_were() {
    let name = format!("mcp__{}__look.up", "server".repeat(12));
    let mut request = asking(Chat, &name);
    let short = body(&request, Chat, "moonshot")["tools"][0]["function"]["name"].take();
    assert!(short.as_str().unwrap().len() <= 64);
    let events = [
        calls(&[piece(Some(0), "functions.Bash:0", short.as_str().unwrap(), "{}")]),
        finish("tool_calls"),
    ];
    let mut ids = Vec::new();
    for turn in [1, 3] {
        let content = streamed(&request, Chat, "moonshot", &events)["content"].take();
        let id = content[0]["id"].as_str().unwrap().to_owned();
        assert!(content[0]["name"] == name && !id.contains([':', '.']) && !ids.contains(&id));
        let turns = [
            json!({ "role": "assistant", "content": content }),
            json!({ "role": "user", "content": [result(&id)] }),
        ];
        request["messages"].as_array_mut().unwrap().extend(turns);
        let back = body(&request, Chat, "moonshot");
        assert_eq!(
            back["messages"][turn]["tool_calls"][0],
            call("functions.Bash:0", short.as_str().unwrap(), "{}")
        );
        ids.push(id);
    }
}

#[test]
fn a_chat_backends_reasoning_goes_back_to_it_and_to_nobody_else() {
    let mut signed = piece(Some(0), "a", "f", "{}");
    signed["extra_content"] = json!({ "google": { "thought_signature": "sig" } });
    let events =
        [chunk(json!({ "reasoning_content": "Hm." })), calls(&[signed.clone()]), finish("stop")];
    let mut request = asking(Chat, "f");
    request["thinking"] = json!({ "type": "enabled", "budget_tokens": 1_024 });
    let content = streamed(&request, Chat, "compatible", &events)["content"].take();
    request["messages"] = json!([user("Go."), { "role": "assistant", "content": content }, { "role": "user", "content": [result("a")] }]);

    let turn = |dialect| body(&request, Chat, dialect)["messages"][1].take();
    assert_eq!(turn("compatible")["reasoning_content"], "Hm.");
    assert_eq!(turn("compatible")["tool_calls"][0]["extra_content"], signed["extra_content"]);
    assert_eq!(
        turn("openai"),
        json!({ "role": "assistant", "content": null, "tool_calls": [call("a", "f", "{}")] })
    );
    assert_eq!(turn("deepseek")["reasoning_content"], "Hm.");
    assert_eq!(
        turn("gemini")["tool_calls"][0]["extra_content"]["google"]["thought_signature"],
        "skip_thought_signature_validator"
    );

    let for_claude = without_foreign(Messages, &request, "anthropic").unwrap();
    assert_eq!(
        (&for_claude["messages"][1]["content"], for_claude.get("thinking")),
        (&json!([in_reply(tool_use("a", "f", json!({})))]), None)
    );
    request["messages"]
        .as_array_mut()
        .unwrap()
        .extend([json!({ "role": "assistant", "content": "Done." }), user("Again.")]);
    assert_eq!(
        without_foreign(Messages, &request, "anthropic").unwrap()["thinking"],
        request["thinking"]
    );
    assert_eq!(
        without_foreign(Messages, &json!({ "messages": [user("belay: a word")] }), "anthropic"),
        None
    );
}

#[test]
fn signed_thinking_survives_a_chat_caller_and_unsigned_reasoning_is_dropped() {
    let blocks = json!([
        { "type": "thinking", "thinking": "Hé.", "signature": "s1" },
        { "type": "redacted_thinking", "data": "d" },
        { "type": "thinking", "thinking": "", "signature": "s2" },
        tool_use("toolu_1", "f", json!({})),
    ]);
    let (mut request, answer) =
        (asking(Messages, "f"), json!({ "content": blocks, "stop_reason": "tool_use" }));
    let chat = sent(&request, Messages, &target("anthropic"))
        .way_back
        .whole(answer.to_string().as_bytes());
    let turn = parsed(&chat.unwrap())["choices"][0]["message"].take();
    request["messages"] = json!([user("Go."), turn, { "role": "tool", "tool_call_id": "toolu_1", "content": "done" }]);

    assert_eq!(body(&request, Messages, "anthropic")["messages"][1]["content"], blocks);
    assert_eq!(body(&request, Messages, "bedrock")["messages"][1]["content"], json!([blocks[3]]));
    let for_chat = |dialect| without_foreign(Chat, &request, dialect).unwrap()["messages"].take();
    assert_eq!(
        for_chat("groq")[1],
        json!({ "role": "assistant", "content": null, "refusal": null, "tool_calls": [call("toolu_1", "f", "{}")] })
    );
    assert_eq!(for_chat("deepseek")[1]["reasoning_content"], "Hé.");
    assert_eq!(for_chat("mistral")[2]["tool_call_id"].as_str().unwrap().len(), 9);
}

#[test]
fn cached_tokens_are_added_going_to_chat_and_subtracted_going_to_messages() {
    let chat = json!({ "prompt_tokens": 100, "completion_tokens": 7, "total_tokens": 107, "prompt_tokens_details": { "cached_tokens": 80, "cache_write_tokens": 5 } });
    let messages = json!({ "input_tokens": 15, "cache_read_input_tokens": 80, "cache_creation_input_tokens": 5, "output_tokens": 7, "output_tokens_details": null, "server_tool_use": null });
    let events =
        [chunk(json!({ "content": "A" })), finish("stop"), json!({ "choices": [], "usage": chat })];
    assert_eq!(streamed(&asking(Chat, "f"), Chat, "openai", &events)["usage"], messages);
    let events = [
        json!({ "type": "message_start", "message": { "usage": messages } }),
        json!({ "type": "message_delta", "delta": {}, "usage": { "output_tokens": 3 } }),
        json!({ "type": "message_delta", "delta": { "stop_reason": "end_turn" }, "usage": { "output_tokens": 7 } }),
    ];
    assert_eq!(streamed(&asking(Messages, "f"), Messages, "anthropic", &events)["usage"], chat);
    assert!(
        streamed(&json!({ "messages": [user("Go.")] }), Messages, "anthropic", &events)["usage"]
            .is_null()
    );
}

#[test]
fn no_ending_reads_better_than_it_was() {
    for (chat, messages) in
        [("length", "max_tokens"), ("content_filter", "refusal"), ("odd", "odd")]
    {
        assert_eq!(
            streamed(&asking(Chat, "f"), Chat, "openai", &[finish(chat)])["stop_reason"],
            messages
        );
    }
    for (messages, chat) in [
        ("model_context_window_exceeded", "length"),
        ("refusal", "content_filter"),
        ("pause_turn", "pause_turn"),
    ] {
        let events = [
            json!({ "type": "message_start" }),
            json!({ "type": "message_delta", "delta": { "stop_reason": messages } }),
        ];
        assert_eq!(
            streamed(&asking(Messages, "f"), Messages, "anthropic", &events)["finish_reason"],
            chat
        );
    }
}

#[test]
fn arguments_that_come_only_with_the_blocks_start_are_kept() {
    let start = json!({ "type": "content_block_start", "index": 3, "content_block": tool_use("a", "f", json!({ "x": 1 })) });
    let events = [
        json!({ "type": "message_start" }),
        start,
        json!({ "type": "content_block_stop", "index": 3 }),
    ];
    let answer = streamed(&asking(Messages, "f"), Messages, "anthropic", &events);
    assert_eq!(answer["message"]["tool_calls"], json!([call("a", "f", r#"{"x":1}"#)]));
}

#[test]
fn a_name_may_come_in_pieces_and_arguments_are_never_lost_unseen() {
    let pieces = [piece(Some(0), "a", "look", ""), piece(Some(0), "", "_up", "{}")];
    let answer = streamed(&asking(Chat, "f"), Chat, "openai", &[calls(&pieces)]);
    assert_eq!(answer["content"][0]["name"], "look_up");

    let turn = json!({ "role": "assistant", "tool_calls": [call("a", "f", r#"{"x":"HALF"}"#)] });
    let garbled = |value: Value| value.to_string().replace("HALF", r"\ud83d").into_bytes();
    let context = sent(&asking(Chat, "f"), Chat, &target("openai")).way_back;
    assert!(context.whole(&garbled(json!({ "choices": [{ "message": turn }] }))).is_err());
    let request = json!({ "messages": [turn, { "role": "tool", "tool_call_id": "a" }] });
    let refusal = across(&garbled(request), Messages, &target("anthropic")).err();
    assert!(refusal.unwrap().to_string().contains("not Unicode"));
}

#[test]
fn calls_are_neither_merged_nor_lost_nor_made_up() {
    let names = |events: &[Value]| {
        let message = streamed(&asking(Chat, "f"), Chat, "openai", events);
        String::from_iter(
            message["content"]
                .as_array()
                .unwrap()
                .iter()
                .filter_map(|it| Some(it["name"].as_str()?.to_owned() + ";")),
        )
    };
    let unnumbered = calls(&[piece(None, "", "f", ""), piece(None, "", "g", "null")]);
    assert_eq!(names(&[unnumbered, finish("tool_calls")]), "f;g;");
    assert_eq!(names(&[calls(&[piece(Some(0), "a", "f", "")]), finish("content_filter")]), "");
    let apart = json!({ "choices": [{ "delta": { "content": "So." } }, { "delta": { "tool_calls": [call("a", "f", "{}")] } }] });
    assert_eq!(names(&[apart, finish("tool_calls")]), "f;");

    let nameless =
        json!({ "content": [tool_use("", "f", json!({})), tool_use("", "g", json!({}))] })
            .to_string();
    let answer = sent(&asking(Messages, "f"), Messages, &target("anthropic"))
        .way_back
        .whole(nameless.as_bytes());
    let calls = parsed(&answer.unwrap())["choices"][0]["message"]["tool_calls"].take();
    assert!(calls[1]["id"].is_string() && calls[0]["id"] != calls[1]["id"]);
}
