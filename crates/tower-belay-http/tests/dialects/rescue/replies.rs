use tower_belay::{Limit, Run};

use super::*;

const GOOD: &str = r#"{"city":"Oslo"}"#;

/// The request's terms, a bad answer, and a good one.
fn spoiled() -> [(&'static str, Said, Said); 6] {
    [
        ("", call(r#"{"town":"Paris"}"#), call(GOOD)),
        ("", Said { text: "Let me see.", ..call(r#"{"city":7,"town":"Paris"}"#) }, call(GOOD)),
        ("forced", text("Paris"), call(GOOD)),
        ("structured", text(r#"{"town":"Paris"}"#), text(GOOD)),
        ("structured", text(r#"{"city":"Paris"#), text(GOOD)),
        ("structured", text("Paris"), text(GOOD)),
    ]
}

#[tokio::test(start_paused = true)]
async fn on_defaults_a_spoiled_answer_is_passed_on_with_a_flaw_and_a_good_one_without() {
    for ((path, is_stream), (terms, bad, good)) in
        callers().flat_map(|it| spoiled().map(move |case| (it, case)))
    {
        let rig = Rig::scripted(&["main"], |it| it, &[bad, good]);
        let got = rig.post(path, &question(path, is_stream, terms)).await.unwrap();
        assert!(got.has_flaw(Kind::Malformed) && got.text.contains("Paris"), "{path} {}", got.text);
        let got = rig.post(path, &question(path, is_stream, terms)).await.unwrap();
        assert!(
            got.report.flaw().is_none() && !got.text.contains("x-belay"),
            "{path} {}",
            got.text
        );
        assert_eq!((rig.backends().len(), rig.count(What::Flawed)), (2, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_spoiled_answer_is_asked_for_again_and_both_are_charged() {
    let others = [
        ("", call(r#"{"city":"Paris"#), call(GOOD)),
        ("", Said { text: "Let me see.", ..call(r#"{"city":"Paris"#) }, call(GOOD)),
        ("", text(""), text("Oslo")),
        ("", Said { finish: Some("tool_calls"), ..text("") }, call(GOOD)),
        ("", Said { finish: Some("length"), ..text("It rains in") }, text("Oslo")),
    ];
    for (terms, bad, good) in spoiled().into_iter().chain(others) {
        for (path, is_stream) in callers() {
            let (rig, run) = (
                Rig::scripted(&["main"], ClientLayer::repair, &[bad.clone(), good.clone()]),
                Run::builder().build().unwrap(),
            );
            let got = run.scope(rig.post(path, &question(path, is_stream, terms))).await;
            let got = got.unwrap_or_else(|it| panic!("{path} {is_stream} {:?}: {it}", bad.call));
            assert!(
                got.text.contains("Oslo") && !got.text.contains("Paris"),
                "{path} {}",
                got.text
            );
            assert_eq!(
                (got.repairs(), got.report.flaw()),
                (vec!["reply"], None),
                "{path} {}",
                got.text
            );
            assert!(
                rig.request(1).contains("could not be used") || rig.request(1).contains("cut off")
            );
            assert!(run.budget().spent(Limit::Tokens) > 40 && rig.count(What::Repaired) == 1);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn after_two_more_tries_the_backup_is_asked_and_failing_that_the_first_answer_stands() {
    for ((path, is_stream), (terms, bad, good)) in
        callers().flat_map(|it| spoiled().map(move |case| (it, case)))
    {
        let rig = Rig::scripted(
            &["main", "spare"],
            ClientLayer::repair,
            &[bad.clone(), bad.clone(), bad.clone(), good],
        );
        let got = rig.post(path, &question(path, is_stream, terms)).await.unwrap();
        assert!(got.text.contains("Oslo") && got.repairs() == ["reply"], "{path} {}", got.text);
        assert_eq!(rig.backends(), ["main", "main", "main", "spare"]);
        assert!(rig.request(3) == rig.request(0) || !bad.text.is_empty());

        let rig = Rig::scripted(&["main"], ClientLayer::repair, &[bad]);
        let got = rig.post(path, &question(path, is_stream, terms)).await.unwrap();
        assert!(got.has_flaw(Kind::Malformed) && got.text.contains("Paris"), "{path} {}", got.text);
        assert_eq!(
            (rig.backends().len(), rig.count(What::Unanswered), got.provenance.source()),
            (3, 0, "main")
        );
    }
}

#[tokio::test(start_paused = true)]
async fn text_stays_live_and_a_healthy_request_is_sent_once_as_it_was_written() {
    let everything =
        |it: ClientLayer| it.repair().unstick(Default::default()).max_repeats(2).unwrap();
    let rig = Rig::scripted(&["main"], everything, &[Said { text: "Let me see.", ..call(GOOD) }]);
    let (written, start) =
        (format!(" {:#}\n", question(PATHS[0], true, "")), tokio::time::Instant::now());
    let mut body = rig
        .client
        .send(Request::post(PATHS[0]).body(Body::from(written.clone())).unwrap())
        .await
        .unwrap()
        .into_body();
    let first = body.frame().await.unwrap().unwrap().into_data().unwrap();
    assert_eq!(
        (String::from_utf8_lossy(&first).contains("Let me see."), start.elapsed().as_secs()),
        (true, 1)
    );
    assert!(String::from_utf8_lossy(&body.bytes().await.unwrap()).ends_with("[DONE]\n\n"));
    assert_eq!((rig.backends().len(), rig.request(0)), (1, written));
}

#[tokio::test(start_paused = true)]
async fn what_may_be_right_or_must_not_be_repeated_is_not_asked_for_again() {
    let with = |path, field: &str, value: Value| {
        let mut request = question(path, false, "");
        request[field] = value;
        (path, request)
    };
    let result = json!({ "role": "user", "content": [{ "type": "tool_result", "tool_use_id": "c", "content": "Done." }] });
    let huge = json!([{ "type": "function", "function": { "name": "weather", "parameters": { "enum": Vec::from_iter(0..99_999) } } }]);
    for ((path, request), said, flaw) in [
        (
            with(PATHS[0], "n", json!(1)),
            Said { call: Some(("unlisted", "{}")), ..text("") },
            Some(Kind::Malformed),
        ),
        (
            with(PATHS[0], "max_tokens", json!(10)),
            Said { finish: Some("length"), ..text("It") },
            Some(Kind::Truncated),
        ),
        (
            with(PATHS[0], "n", json!(1)),
            Said { finish: Some("content_filter"), ..text("") },
            Some(Kind::ContentFilter),
        ),
        (with(PATHS[0], "mcp_servers", json!([{}])), call("{}"), Some(Kind::Malformed)),
        (with(PATHS[0], "tools", huge), call("{}"), None),
        (with(PATHS[1], "messages", json!([result])), text(""), Some(Kind::Empty)),
    ] {
        let rig = Rig::scripted(&["main"], ClientLayer::repair, &[said]);
        assert_eq!(
            (rig.post(path, &request).await.unwrap().report.flaw(), rig.backends().len()),
            (flaw, 1)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn json_in_a_fence_is_taken_out_without_asking_again() {
    for path in PATHS {
        let rig = Rig::scripted(
            &["main"],
            ClientLayer::repair,
            &[text("As [1] says:\n```json\n{\"city\": \"Oslo\"}\n```")],
        );
        let got = rig.post(path, &question(path, false, "structured")).await.unwrap();
        assert!(got.text.contains(r#":"{\"city\": \"Oslo\"}""#), "{}", got.text);
        assert_eq!((got.repairs(), rig.backends().len()), (vec!["unwrapped_json"], 1));
    }
}

#[tokio::test(start_paused = true)]
async fn prose_in_place_of_json_is_asked_for_again_even_if_it_has_an_example_or_is_cut() {
    let mut request = question(PATHS[0], false, "structured");
    request["max_tokens"] = 10.into();
    for (bad, requests) in [
        (text(r#"It would be like {"city":"Paris"}, but I cannot tell."#), 2),
        (Said { finish: Some("length"), ..text("Certainly! First, let") }, 2),
        (Said { finish: Some("length"), ..text(r#"{"city":"Par"#) }, 1),
    ] {
        let rig = Rig::scripted(&["main"], ClientLayer::repair, &[bad, text(GOOD)]);
        let got = rig.post(PATHS[0], &request).await.unwrap();
        assert_eq!((got.text.contains("Oslo"), rig.backends().len()), (requests == 2, requests));
    }
}

#[tokio::test(start_paused = true)]
async fn a_responses_caller_goes_on_from_an_answer_that_was_repaired_or_stood_in() {
    let configure = |it: ClientLayer| {
        it.repair().last_resort(tower_belay_http::LastResortLayer::new().default_answer("Busy."))
    };
    let repaired = [Said { text: "Let me see.", ..call("{}") }, text("In Oslo.")];
    let stood_in = [error(500, "down"), error(500, "down"), error(500, "down")];
    for (script, said) in [(&repaired[..], "In Oslo."), (&stood_in[..], "Busy.")] {
        for is_stream in [false, true] {
            let script = script.to_vec();
            let answer = move |body: &Value, at: usize| match body.to_string().contains("And then?")
            {
                true => text("Sun."),
                false => script[at.min(script.len() - 1)].clone(),
            };
            let rig = Rig::new(&[ModelApi::Chat], &["main"], configure, answer);
            let first = rig.post(PATHS[2], &question(PATHS[2], is_stream, "")).await.unwrap().text;
            let id = first.split('"').find(|it| it.starts_with("resp_")).unwrap();
            let next =
                |id| json!({ "model": "m", "previous_response_id": id, "input": "And then?" });
            assert!(rig.post(PATHS[2], &next(id)).await.unwrap().text.contains("Sun."));
            let sent = rig.request(rig.backends().len() - 1);
            assert!(sent.contains("Rain?") && sent.contains(said), "{sent}");
            let lost = rig.post(PATHS[2], &next("resp_belay0")).await;
            assert_eq!(lost.err().map(|it| it.kind()), Some(Kind::NotFound));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_rest_of_a_prefill_and_equal_calls_in_one_turn_are_left_alone() {
    let mut prefilled = question(PATHS[0], false, "structured");
    let mut parallel = question(PATHS[0], false, "");
    let calls = Vec::from_iter((0..6).map(
        |id| json!({ "id": id.to_string(), "function": { "name": "weather", "arguments": GOOD } }),
    ));
    let results = (0..6)
        .map(|id| json!({ "role": "tool", "tool_call_id": id.to_string(), "content": "Rain." }));
    prefilled["messages"]
        .as_array_mut()
        .unwrap()
        .push(json!({ "role": "assistant", "content": "{\"city\":" }));
    parallel["messages"]
        .as_array_mut()
        .unwrap()
        .extend([json!({ "role": "assistant", "tool_calls": calls })].into_iter().chain(results));
    for request in [prefilled, parallel] {
        let rig = Rig::scripted(
            &["main"],
            |it| it.repair().max_repeats(2).unwrap(),
            &[text("\"Oslo\"}")],
        );
        let got = rig.post(PATHS[0], &request).await.unwrap();
        assert_eq!((got.report.flaw(), got.repairs().len(), rig.backends().len()), (None, 0, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_history_that_cannot_be_translated_is_mended() {
    let mut request = question(PATHS[0], false, "");
    let calls = json!([{ "id": "c", "type": "function", "function": { "name": "weather", "arguments": GOOD } }]);
    let later = [
        json!({ "role": "assistant", "tool_calls": calls }),
        json!({ "role": "user", "content": "Well?" }),
    ];
    request["messages"].as_array_mut().unwrap().extend(later);
    let rig = Rig::new(
        &[ModelApi::Messages],
        &["main"],
        |it| it.unstick(Default::default()),
        |_, _| error(401, "no"),
    );
    _ = rig.post(PATHS[0], &request).await;
    assert!(rig.request(0).contains("interrupted"));
}

#[tokio::test(start_paused = true)]
async fn a_stored_conversation_that_is_too_large_to_remember_is_not_joined_from_two_answers() {
    for (is_stored, requests) in [(true, 1), (false, 2)] {
        let mut request = question(PATHS[2], true, "");
        (request["input"], request["store"]) = ("word ".repeat(200_000).into(), is_stored.into());
        let rig = Rig::scripted(
            &["main"],
            ClientLayer::repair,
            &[Said { text: "Let me see.", ..call("{}") }, call(GOOD)],
        );
        let got = rig.post(PATHS[2], &request).await.unwrap();
        assert_eq!((got.has_flaw(Kind::Malformed), rig.backends().len()), (is_stored, requests));
    }
}
