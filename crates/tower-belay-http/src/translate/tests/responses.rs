use super::*;

fn for_claude(request: &Value) -> Result<Translated, Unsupported> {
    translate(request.to_string().as_bytes(), [Responses, Messages], &target("anthropic"))
}

/// The items that a caller gets for Claude's `blocks`.
fn output(request: &Value, blocks: &Value) -> Vec<Value> {
    let answer = json!({ "content": blocks, "stop_reason": "tool_use" }).to_string();
    let response = parsed(&for_claude(request).unwrap().way_back.whole(answer.as_bytes()).unwrap());
    response["output"].as_array().unwrap().clone()
}

#[test]
fn codexs_tools_are_flattened_and_its_calls_come_back_as_it_declared_them() {
    let exec = json!({ "type": "custom", "name": "exec", "format": { "type": "grammar", "syntax": "lark", "definition": "start: X" } });
    let space = json!({ "type": "namespace", "name": "functions", "description": "Local.", "tools": [exec, { "type": "function", "name": "wait" }] });
    let search =
        json!({ "type": "tool_search", "execution": "client", "parameters": { "type": "object" } });
    let mut request = json!({
        "tools": [{ "type": "web_search" }, search],
        "input": [{ "type": "additional_tools", "role": "developer", "tools": [space] }, user("Go.")],
    });
    let sent = for_claude(&request).unwrap();
    let tools = parsed(&sent.body)["tools"].take();
    assert_eq!(
        [0, 1, 2].map(|at| &tools[at]["name"]),
        ["tool_search", "functions__exec", "functions__wait"]
    );
    assert!(
        ["start: X", "Local."]
            .iter()
            .all(|it| tools[1]["description"].as_str().unwrap().contains(it))
    );
    assert_eq!(sent.dropped.as_header(), Some("web_search, grammar"));

    let blocks = json!([
        { "type": "thinking", "thinking": "Hm.", "signature": "s" },
        { "type": "redacted_thinking", "data": "d" },
        tool_use("a", "functions__exec", json!({ "input": "ls \"x\"" })),
        tool_use("b", "tool_search", json!({ "query": "db" })),
    ]);
    let mut items = output(&request, &blocks);
    assert_eq!(items[0]["summary"].take()[0]["text"], "Hm.");
    let fields = ["type", "namespace", "name", "input"].map(|key| &items[2][key]);
    assert_eq!(fields, ["custom_tool_call", "functions", "exec", "ls \"x\""]);
    assert!(items[3]["type"] == "tool_search_call" && items[3]["arguments"]["query"] == "db");

    let results = [
        json!({ "type": "custom_tool_call_output", "call_id": "a", "output": [{ "type": "input_text", "text": "x" }] }),
        json!({ "type": "tool_search_output", "call_id": "b", "tools": [{ "type": "function", "name": "query" }] }),
    ];
    request["input"].as_array_mut().unwrap().extend(items.into_iter().chain(results));
    let next = parsed(&for_claude(&request).unwrap().body);
    assert_eq!(
        (&next["messages"][1]["content"], &next["tools"][3]["name"]),
        (&blocks, &json!("query"))
    );
}

#[test]
fn what_only_openai_can_do_skips_the_backend() {
    let search = json!([{ "type": "web_search" }]);
    for (request, reason) in [
        (json!({ "tools": search, "tool_choice": { "type": "web_search" } }), "a forced tool"),
        (json!({ "tools": search, "tool_choice": "required" }), "forced"),
        (json!({ "tools": [{ "type": "file_search" }] }), "`file_search`"),
        (json!({ "input": [{ "type": "web_search_call" }] }), "`web_search_call`"),
        (json!({ "input": [{ "type": "compaction" }] }), "`compaction`"),
        (json!({ "input": [{ "id": "msg_1" }] }), "stored"),
        (
            json!({ "input": [{ "role": "user", "content": [{ "type": "input_file", "file_id": "f" }] }] }),
            "stored",
        ),
        (json!({ "previous_response_id": "resp_1" }), "`previous_response_id`"),
    ] {
        let refusal = for_claude(&request).err().unwrap().to_string();
        assert!(refusal.contains(reason), "{refusal}");
    }
}

#[test]
fn a_responses_backend_stores_nothing_and_gets_its_own_reasoning_back() {
    let send = |request: &Value, dialect| {
        translate(request.to_string().as_bytes(), [Chat, Responses], &target(dialect)).unwrap()
    };
    let mut request = asking(Messages, "f");
    let first = send(&request, "openai");
    assert!(
        parsed(&first.body)["store"] == false && parsed(&first.body)["tools"][0]["strict"] == false
    );

    let call = json!({ "type": "function_call", "id": "fc_1", "call_id": "a", "name": "f", "arguments": "" });
    let events = [
        json!({ "type": "response.output_item.done", "item": { "type": "reasoning", "id": "rs_1", "encrypted_content": "e" } }),
        json!({ "type": "response.function_call_arguments.delta", "item_id": "fc_1", "delta": r#"{"x":1}"# }),
        json!({ "type": "response.output_item.done", "item": call }),
        json!({ "type": "response.completed", "response": { "output": [] } }),
    ];
    let turn =
        assemble(Chat, &first.way_back.stream().push(&sse(&events)).unwrap())["message"].take();
    assert_eq!(turn["tool_calls"][0]["function"]["arguments"], r#"{"x":1}"#);
    request["messages"] = json!([turn, { "role": "tool", "tool_call_id": "a" }]);
    let reasoning = json!({ "type": "reasoning", "summary": [], "encrypted_content": "e" });
    assert_eq!(parsed(&send(&request, "openai").body)["input"][0], reasoning);
    assert_eq!(parsed(&send(&request, "azure").body)["input"][0]["type"], "function_call");
}

#[test]
fn a_cut_answer_is_incomplete_and_has_no_half_of_a_call() {
    let start = json!({ "type": "content_block_start", "index": 0, "content_block": tool_use("a", "f", json!({})) });
    let half =
        json!({ "type": "content_block_delta", "index": 0, "delta": { "partial_json": "{\"x" } });
    for pieces in [vec![start.clone()], vec![start, half]] {
        let ending = json!({ "type": "message_delta", "delta": { "stop_reason": "max_tokens" } });
        let stop = json!({ "type": "content_block_stop", "index": 0 });
        let events = [
            vec![json!({ "type": "message_start" })],
            pieces,
            vec![stop, ending, json!({ "type": "message_stop" })],
        ];
        let mut stream = for_claude(&json!({ "input": "Go." })).unwrap().way_back.stream();
        let response = assemble(Responses, &stream.push(&sse(&events.concat())).unwrap());
        assert!(
            response["incomplete_details"]["reason"] == "max_output_tokens"
                && response["output"] == json!([])
        );
    }
}

#[test]
fn a_history_with_bad_json_and_a_late_result_still_has_a_backup() {
    let call = |id, arguments| json!({ "type": "function_call", "call_id": id, "name": "f", "arguments": arguments });
    let result = |id| json!({ "type": "function_call_output", "call_id": id, "output": "done" });
    let waiting = json!({ "role": "assistant", "content": "Waiting." });
    let request = json!({ "input": [user("Go."), call("a", "{\"x"), call("b", "{}"), result("a"), waiting, result("b"), user("Well?")] });
    let sent = for_claude(&request).unwrap();
    let turns = parsed(&sent.body)["messages"].take();
    assert!(
        turns[1]["content"][0]["input"]["malformed_arguments"] == "{\"x"
            && turns[2]["content"][1]["tool_use_id"] == "b"
    );
    assert_eq!(sent.dropped.as_header(), Some("arguments"));
}

#[test]
fn a_file_goes_only_where_its_type_is_taken() {
    for (key, file, takers) in [
        ("file_data", "data:application/pdf;base64,JVBE", [true, true]),
        ("file_data", "data:text/csv;base64,aGk=", [false, false]),
        ("file_url", "https://example.com/a.csv?b", [false, false]),
        ("file_url", "https://example.com/pdf/2401.0001", [false, true]),
    ] {
        let request = json!({ "input": [{ "role": "user", "content": [{ "type": "input_file", key: file }] }] }).to_string();
        let takes = |to| translate(request.as_bytes(), [Responses, to], &Target::default()).is_ok();
        assert_eq!([Chat, Messages].map(takes), takers, "{file}");
    }
}
