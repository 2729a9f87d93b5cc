use super::*;

fn with(mut request: Value, more: &Value) -> Value {
    request.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    request
}

fn plain(more: &Value) -> Value {
    with(json!({ "messages": [user("Go.")] }), more)
}

#[test]
fn each_field_has_its_counterpart() {
    let schema = json!({ "type": "object", "properties": { "a": { "type": "string" } }, "required": ["a"], "additionalProperties": false });
    let chat = json!({
        "model": "m", "stream": true, "max_completion_tokens": 9, "temperature": 0.5, "stop": ["END"], "user": "u",
        "reasoning_effort": "low", "parallel_tool_calls": false,
        "response_format": { "type": "json_schema", "json_schema": { "name": "answer", "schema": schema, "strict": true } },
        "tools": [{ "type": "function", "function": { "name": "f", "description": "F.", "parameters": schema, "strict": true } }],
        "tool_choice": { "type": "function", "function": { "name": "f" } },
        "messages": [{ "role": "system", "content": "Be brief." }, { "role": "user", "content": [
            { "type": "text", "text": "Look." },
            { "type": "image_url", "image_url": { "url": "data:image/png;base64,AAAA" } },
            { "type": "image_url", "image_url": { "url": "https://example.com/a.png" } },
        ] }],
    });
    let messages = json!({
        "model": "m", "stream": true, "max_tokens": 9, "temperature": 0.5, "stop_sequences": ["END"], "metadata": { "user_id": "u" },
        "output_config": { "effort": "low", "format": { "type": "json_schema", "schema": schema } },
        "tools": [{ "name": "f", "description": "F.", "input_schema": schema, "strict": true }],
        "tool_choice": { "type": "tool", "name": "f", "disable_parallel_tool_use": true },
        "system": [{ "type": "text", "text": "Be brief." }],
        "messages": [{ "role": "user", "content": [
            { "type": "text", "text": "Look." },
            { "type": "image", "source": { "type": "base64", "media_type": "image/png", "data": "AAAA" } },
            { "type": "image", "source": { "type": "url", "url": "https://example.com/a.png" } },
        ] }],
    });
    for (request, to, expected) in [(&chat, Messages, &messages), (&messages, Chat, &chat)] {
        let translated = sent(request, to, &target("openai"));
        assert_eq!((&parsed(&translated.body), translated.dropped.as_header()), (expected, None));
    }
}

#[test]
fn what_cannot_be_honoured_is_refused_with_the_reason() {
    let turns = |turns: Value| Value::from_iter([("messages", turns)]);
    let format = |schema: Value| json!({ "response_format": { "type": "json_schema", "json_schema": Value::from_iter([("schema", schema)]) } });
    let calling = json!({ "role": "assistant", "tool_calls": [call("a", "f", "{}")] });
    for (to, more, reason) in [
        (Messages, json!({ "n": 2 }), "`n` above 1"),
        (Messages, json!({ "logprobs": true }), "`logprobs`"),
        (Messages, json!({ "web_search_options": {} }), "`web_search_options`"),
        (Messages, json!({ "stop": "\n" }), "only whitespace"),
        (Messages, json!({ "response_format": { "type": "json_object" } }), "`json_object`"),
        (Messages, format(json!({ "items": { "minimum": 1 } })), "with minimum"),
        (
            Messages,
            format(json!({ "$defs": { "a": { "items": { "$ref": "#/$defs/a" } } } })),
            "with recursion",
        ),
        (
            Messages,
            format(
                json!({ "$defs": { "a": { "$ref": "#/$defs/b" }, "b": { "$ref": "#/$defs/a" } } }),
            ),
            "with recursion",
        ),
        (Messages, json!({ "tools": [{ "type": "custom" }] }), "a tool of type `custom`"),
        (Messages, turns(json!([{ "role": "tool", "tool_call_id": "a" }])), "follows no call"),
        (Messages, turns(json!([calling, user("Well?")])), "has no result"),
        (
            Messages,
            turns(json!([{ "role": "assistant", "content": "So" }, user(" ")])),
            "a blank turn",
        ),
        (Messages, turns(json!([{ "role": "assistant", "content": "So" }])), "without `prefill`"),
        (Chat, turns(json!([{ "role": "assistant", "content": "So" }])), "without `prefill`"),
        (
            Chat,
            json!({ "tools": [{ "type": "web_search_20250305", "name": "web" }] }),
            "a hosted tool",
        ),
        (Chat, json!({ "container": "c1" }), "`container`"),
        (Chat, json!({ "thread": { "previous_message_id": "msg_1" } }), "`thread`"),
        (Chat, json!({ "compaction": {} }), "`compaction`"),
        (Chat, json!({ "resumption": { "token": "t" } }), "`resumption`"),
        (
            Chat,
            json!({ "tools": [{ "name": "f", "allowed_callers": ["code_execution"] }] }),
            "`allowed_callers`",
        ),
        (Messages, json!({ "moderation": { "policy": { "mode": "block" } } }), "`moderation`"),
        (Chat, json!({ "stop_sequences": ["a", "b", "c", "d", "e"] }), "more than four"),
        (
            Chat,
            turns(json!([{ "role": "user", "content": [{ "type": "document" }] }])),
            "`document`",
        ),
    ] {
        let refusal = across(plain(&more).to_string().as_bytes(), to, &Target::default()).err();
        assert!(
            refusal.as_ref().is_some_and(|it| it.to_string().contains(reason)),
            "{more}: {refusal:?}"
        );
    }
}

#[test]
fn every_hint_that_is_dropped_is_named() {
    let marked = json!([{ "type": "text", "text": "A", "cache_control": { "type": "ephemeral" } }]);
    let answering =
        |kind| json!({ "output_format": { "type": "json_schema", "schema": { "type": kind } } });
    for (to, more, names) in [
        (Messages, json!({ "seed": 1, "n": 1, "store": false, "presence_penalty": 0 }), "seed"),
        (Messages, json!({ "temperature": 1.5, "top_p": 0.9 }), "temperature, top_p"),
        (Messages, json!({ "a\r\nb": 1, "c d": 1 }), "other"),
        (Chat, json!({ "tools": [{ "name": "f", "defer_loading": true }] }), "defer_loading"),
        (Chat, json!({ "output_config": { "task_budget": { "total": 9 } } }), "task_budget"),
        (
            Chat,
            json!({ "messages": [{ "role": "user", "content": "A", "clear_at": "next" }] }),
            "clear_at",
        ),
        (
            Chat,
            json!({ "messages": [{ "role": "user", "content": [{ "type": "tool_result", "tool_use_id": "a", "status": "failed" }] }] }),
            "is_error",
        ),
        (Chat, answering("array"), "strict"),
        (Chat, answering("object"), "strict"),
        (Chat, json!({ "top_k": 4, "system": marked }), "top_k, cache_control"),
    ] {
        assert_eq!(sent(&plain(&more), to, &Target::default()).dropped.as_header(), Some(names));
    }
    let many = Value::from_iter((0..500).map(|it| (format!("field_{it}"), 1)));
    assert!(
        sent(&plain(&many), Chat, &Target::default())
            .dropped
            .as_header()
            .unwrap()
            .contains("other")
    );
}

#[test]
fn what_differs_by_model_is_a_setting() {
    let refuses = ["temperature", "tool_choice", "max_tokens"].map(String::from).into();
    let sets = [("reasoning_effort".into(), json!("none"))].into();
    let model = Target { refuses, sets, max_tokens: Some(100), ..Target::default() };
    let asked =
        json!({ "temperature": 0, "max_tokens": 32_000, "output_config": { "effort": "high" } });
    let translated = sent(&plain(&asked), Chat, &model);
    assert_eq!(
        parsed(&translated.body),
        plain(&json!({ "max_completion_tokens": 100, "reasoning_effort": "none" }))
    );
    assert_eq!(translated.dropped.as_header(), Some("temperature, max_tokens, effort"));
    let forced = with(asking(Chat, "f"), &json!({ "tool_choice": { "type": "any" } }));
    assert!(across(forced.to_string().as_bytes(), Chat, &model).is_err());

    assert_eq!(body(&plain(&json!({})), Messages, "anthropic")["max_tokens"], 4_096);
    let usual = Target { default_output_tokens: Some(7), ..Target::default() };
    assert_eq!(parsed(&sent(&plain(&json!({})), Messages, &usual).body)["max_tokens"], 7);
}

#[test]
fn results_come_first_blank_text_goes_and_ids_are_plain_and_unique() {
    let calling = json!({ "role": "assistant", "content": "", "tool_calls": [call("functions.Bash:0", "f", "")] });
    let answer = json!({ "role": "tool", "tool_call_id": "functions.Bash:0", "content": "" });
    let request =
        json!({ "messages": [user("Go."), calling, user("Hurry."), answer, calling, answer] });
    let [first, second] = [0, 1].map(|it| format!("belay_{it}_functions-2eBash-3a0"));
    let results = |id| json!({ "type": "tool_result", "tool_use_id": id });
    assert_eq!(
        body(&request, Messages, "anthropic")["messages"].as_array().unwrap()[1..],
        [
            json!({ "role": "assistant", "content": [tool_use(&first, "f", json!({}))] }),
            json!({ "role": "user", "content": [results(&first), { "type": "text", "text": "Hurry." }] }),
            json!({ "role": "assistant", "content": [tool_use(&second, "f", json!({}))] }),
            json!({ "role": "user", "content": [results(&second)] }),
        ]
    );
}

#[test]
fn tool_messages_directly_follow_their_calls_with_ids_that_the_provider_takes() {
    let (id, image) =
        ("x".repeat(41), json!({ "type": "image", "source": { "type": "url", "url": "u" } }));
    let request = |last: &Value| {
        json!({ "messages": [
        user("Go."),
        { "role": "assistant", "content": [tool_use(&id, "f", json!({}))] },
        { "role": "assistant", "content": "Done soon." },
        { "role": "user", "content": [result(&id), last] },
    ] })
    };
    for (dialect, last, roles, length) in [
        ("openai", image, &["user", "assistant", "tool", "user"][..], 21),
        ("mistral", json!({ "type": "text", "text": "More." }), &["user", "assistant", "tool"], 9),
    ] {
        let turns = body(&request(&last), Chat, dialect)["messages"].take();
        assert_eq!(
            turns.as_array().unwrap().iter().map(|it| &it["role"]).collect::<Vec<_>>(),
            roles
        );
        assert_eq!(turns[1]["tool_calls"][0]["id"], turns[2]["tool_call_id"]);
        assert_eq!(turns[2]["tool_call_id"].as_str().unwrap().len(), length);
    }
}

#[test]
fn a_backend_gets_only_the_paths_that_it_speaks() {
    let speaking = |api: Codec| Target { speaks: vec![api.api()], ..target("openai") };
    assert_eq!(speaking(Chat).needs("/v1/messages"), Ok(Some(Chat)));
    assert_eq!(speaking(Chat).needs("/v1/responses"), Ok(Some(Chat)));
    assert_eq!(speaking(Chat).needs("/v1/embeddings"), Ok(None));
    assert_eq!(target("gemini").needs("/v1beta/models/m:generateContent"), Ok(None));
    for (api, path) in [
        (Chat, "/v1/responses/compact"),
        (Chat, "/v1/messages/count_tokens"),
        (Chat, "/v1beta/models/m:generateContent"),
        (Messages, "/v1/embeddings"),
    ] {
        assert!(speaking(api).needs(path).is_err(), "{path}");
    }
}

#[test]
fn thinking_that_the_backend_sets_is_left_out_where_it_would_be_refused() {
    let sets = [("thinking".into(), json!({ "type": "enabled", "budget_tokens": 1_024 }))].into();
    let model = Target { sets, takes_prefill: true, ..target("anthropic") };
    let calling = json!({ "role": "assistant", "tool_calls": [call("a", "f", "{}")] });
    let signed = with(calling.clone(), &json!({ "belay_signatures": "anthropic - data\n" }));
    let answer = json!({ "role": "tool", "tool_call_id": "a", "content": "done" });
    let said = json!({ "role": "assistant", "content": "So" });
    for (more, dropped) in [
        (json!({ "messages": [user("Go."), signed, answer, calling, answer] }), None),
        (json!({ "messages": [user("Go."), calling, answer, said, user("More.")] }), None),
        (
            json!({ "messages": [signed, answer, said, user("More."), calling, answer] }),
            Some("thinking"),
        ),
        (json!({ "messages": [user("Go."), said] }), Some("thinking")),
        (json!({ "tool_choice": "required" }), Some("thinking")),
        (json!({ "max_tokens": 1_024 }), Some("thinking")),
        (json!({ "temperature": 0 }), Some("temperature")),
    ] {
        let translated = sent(&with(asking(Messages, "f"), &more), Messages, &model);
        assert_eq!(translated.dropped.as_header(), dropped, "{more}");
        assert_eq!(parsed(&translated.body)["thinking"].is_null(), dropped == Some("thinking"));
    }
}

#[test]
fn parallel_calls_that_share_an_id_get_their_results_in_order() {
    let calling =
        json!({ "role": "assistant", "tool_calls": [call("a", "f", ""), call("a", "g", "")] });
    let answer = json!({ "role": "tool", "tool_call_id": "a", "cache_control": {} });
    let sent = body(&json!({ "messages": [calling, answer, answer] }), Messages, "anthropic");
    let ids = |turn: usize, key| [0, 1].map(|at| &sent["messages"][turn]["content"][at][key]);
    assert_eq!(ids(0, "id"), ["a", "belay_1_a"]);
    assert_eq!(ids(1, "tool_use_id"), ids(0, "id"));
    assert_eq!(sent["cache_control"]["type"], "ephemeral");
}

#[test]
fn a_tools_schema_gets_the_form_that_every_api_takes() {
    let branch = |name: &str| json!({ "properties": { "kind": { "const": name }, name: { "type": "string" } }, "required": [name] });
    let either =
        json!({ "oneOf": [branch("a"), { "$ref": "#/$defs/b" }], "$defs": { "b": branch("b") } });
    for (schema, names, dropped) in
        [(json!({ "type": "object" }), "", None), (either, "a b kind", Some("oneOf"))]
    {
        let for_chat = sent(
            &plain(&json!({ "tools": [{ "name": "f", "input_schema": schema }] })),
            Chat,
            &Target::default(),
        );
        let tools = json!({ "tools": [{ "function": { "name": "f", "parameters": schema } }] });
        let for_messages = sent(&plain(&tools), Messages, &Target::default());
        for (sent, place) in
            [(for_chat, "/tools/0/function/parameters"), (for_messages, "/tools/0/input_schema")]
        {
            let schema = parsed(&sent.body).pointer(place).unwrap().clone();
            let mut properties =
                Vec::from_iter(schema["properties"].as_object().unwrap().keys().cloned());
            properties.sort();
            assert_eq!((&*properties.join(" "), sent.dropped.as_header()), (names, dropped));
            assert!(
                schema["type"] == "object"
                    && schema["oneOf"].is_null()
                    && schema["required"][0].is_null()
            );
        }
    }
}

#[test]
fn a_later_system_turn_and_the_highest_efforts_stay_unless_they_are_refused() {
    let (system, said) = (
        json!({ "role": "system", "content": "Be brief." }),
        json!({ "role": "assistant", "content": "So." }),
    );
    let request = json!({ "reasoning_effort": "max", "messages": [user("Go."), said, system, user("More.")] });
    let choosy =
        Target { refuses: ["later_system", "max"].map(String::from).into(), ..Target::default() };
    for (target, last, effort, dropped) in [
        (Target::default(), "system", "max", None),
        (choosy, "user", "high", Some("reasoning_effort, role")),
    ] {
        let translated = sent(&request, Messages, &target);
        let body = parsed(&translated.body);
        let turns = body["messages"].as_array().unwrap();
        assert!(turns[2]["role"] == "user" && turns[turns.len() - 1]["role"] == last, "{body}");
        assert_eq!(
            (&body["output_config"]["effort"], translated.dropped.as_header()),
            (&json!(effort), dropped)
        );
    }
}

#[test]
fn a_prefill_loses_its_final_space() {
    let request =
        json!({ "messages": [user("Go."), { "role": "assistant", "content": "It is \n" }] });
    let sent = sent(&request, Messages, &Target { takes_prefill: true, ..Target::default() });
    assert_eq!(parsed(&sent.body)["messages"][1]["content"][0]["text"], "It is");
}

#[test]
fn claude_codes_loaded_tools_and_documents_reach_either_of_openais_apis() {
    let pdf = json!({ "type": "document", "source": { "type": "base64", "media_type": "application/pdf", "data": "JVBE" } });
    let content = json!([{ "type": "tool_reference", "tool_name": "mcp__db__query" }, pdf]);
    let request = json!({ "messages": [
        { "role": "assistant", "content": [tool_use("a", "ToolSearch", json!({}))] },
        { "role": "user", "content": [{ "type": "tool_result", "tool_use_id": "a", "content": content }] },
    ] });
    for (to, text, file) in [
        (Chat, "/messages/1/content", "/messages/2/content/0/file/file_data"),
        (Responses, "/input/1/output/0/text", "/input/1/output/1/file_data"),
    ] {
        let body = parsed(
            &translate(request.to_string().as_bytes(), [Messages, to], &Target::default())
                .unwrap()
                .body,
        );
        assert_eq!(body.pointer(text).unwrap(), "The tool mcp__db__query is now available.");
        assert_eq!(body.pointer(file).unwrap(), "data:application/pdf;base64,JVBE");
    }
}
