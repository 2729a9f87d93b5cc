use tower_belay_http::UnstickLayer;

use super::*;

#[derive(Clone)]
enum Step {
    User(&'static str),
    Call(usize, &'static str),
    Result(usize, String),
}

use Step::{Call, User};

fn conversation(path: &str, steps: &[Step]) -> Value {
    let turn = |step: &Step| match (step, path) {
        (User(words), _) => json!({ "role": "user", "content": words }),
        (Call(id, name), "/v1/messages") => {
            json!({ "role": "assistant", "content": [{ "type": "tool_use", "id": format!("c{id}"), "name": name, "input": {} }] })
        }
        (Step::Result(id, text), "/v1/messages") => {
            json!({ "role": "user", "content": [{ "type": "tool_result", "tool_use_id": format!("c{id}"), "content": text }] })
        }
        (Call(id, name), "/v1/responses") => {
            json!({ "type": "function_call", "call_id": format!("c{id}"), "name": name, "arguments": "{}" })
        }
        (Step::Result(id, text), "/v1/responses") => {
            json!({ "type": "function_call_output", "call_id": format!("c{id}"), "output": text })
        }
        (Call(id, name), _) => {
            json!({ "role": "assistant", "tool_calls": [{ "id": format!("c{id}"), "function": { "name": name, "arguments": "{}" } }] })
        }
        (Step::Result(id, text), _) => {
            json!({ "role": "tool", "tool_call_id": format!("c{id}"), "content": text })
        }
    };
    let key = if path == "/v1/responses" { "input" } else { "messages" };
    json!({ "model": "m", "max_tokens": 4_000, key: Value::from_iter(steps.iter().map(turn)) })
}

fn rounds(calls: impl IntoIterator<Item = (&'static str, String)>) -> Vec<Step> {
    let steps = calls
        .into_iter()
        .enumerate()
        .flat_map(|(id, (name, text))| [Call(id, name), Step::Result(id, text)]);
    [User("Begin.")].into_iter().chain(steps).collect()
}

fn unstick(layer: ClientLayer) -> ClientLayer {
    layer.unstick(UnstickLayer::new())
}

/// Its answers are in chat's form whatever it is asked, which these tests do not mind.
fn native(configure: fn(ClientLayer) -> ClientLayer, answer: fn(&Value, usize) -> Said) -> Rig {
    Rig::new(&[], &["main"], configure, answer)
}

fn words_in_order(text: &str, words: &[&str]) -> bool {
    words.iter().try_fold(text, |rest, word| Some(rest.split_once(word)?.1)).is_some()
}

#[tokio::test(start_paused = true)]
async fn a_refused_history_gets_its_missing_result_and_loses_its_stray_one() {
    let steps = [
        User("one"),
        Step::Result(9, "stray".into()),
        Call(1, "pay"),
        User("two"),
        Call(2, "look"),
        Step::Result(2, "seen".into()),
    ];
    for path in PATHS {
        let rig = native(unstick, |_, at| if at == 0 { error(400, "No.") } else { text("Oslo") });
        let got = rig.post(path, &conversation(path, &steps)).await.unwrap();
        let sent = rig.request(1);
        assert!(
            words_in_order(&sent, &["one", "pay", "outcome is unknown", "two", "look", "seen"]),
            "{sent}"
        );
        assert!(!sent.contains("stray") && sent.matches("\"c1\"").count() == 2, "{sent}");
        assert_eq!(
            (got.repairs(), rig.count(What::Unanswered)),
            (vec!["interrupted_call", "stray_result"], 0)
        );

        assert!(rig.post(path, &conversation(path, &steps)).await.unwrap().repairs().is_empty());
        let rig = native(unstick, |_, _| error(400, "No."));
        rig.post(path, &conversation(path, &steps[4..])).await.err().unwrap();
        assert_eq!((rig.backends().len(), rig.count(What::Unanswered)), (1, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_late_result_is_moved_to_its_call_and_a_stored_call_is_answered() {
    let refuse_once = |_: &Value, at| {
        if at == 0 {
            error(400, "No tool output found for function call c7.")
        } else {
            text("Oslo")
        }
    };
    for path in &PATHS[..2] {
        let rig = native(unstick, refuse_once);
        rig.post(
            path,
            &conversation(path, &[Call(1, "pay"), User("two"), Step::Result(1, "paid".into())]),
        )
        .await
        .unwrap();
        assert!(
            words_in_order(&rig.request(1), &["pay", "paid", "two"])
                && !rig.request(1).contains("unknown")
        );
    }
    let (rig, mut request) =
        (native(unstick, refuse_once), conversation(PATHS[2], &[Step::Result(1, "paid".into())]));
    request["previous_response_id"] = "resp_1".into();
    rig.post(PATHS[2], &request).await.unwrap();
    assert!(words_in_order(&rig.request(1), &["c7", "unknown", "paid"]), "{}", rig.request(1));
}

#[tokio::test(start_paused = true)]
async fn an_overflow_lowers_the_limit_if_that_is_enough_and_else_goes_to_the_backup_untouched() {
    for (input, backends, limit) in
        [(6_000, ["main", "main"], "2176"), (8_100, ["main", "spare"], "4000")]
    {
        let complaint =
            format!("input length and `max_tokens` exceed context limit: {input} + 4000 > 8192");
        let rig =
            Rig::scripted(&["main", "spare"], unstick, &[error(400, complaint), text("Oslo")]);
        let got = rig.post(PATHS[0], &conversation(PATHS[0], &[User("one")])).await.unwrap();
        assert!(rig.backends() == backends && rig.request(1).contains(limit), "{}", rig.request(1));
        assert_eq!(got.repairs() == ["output_limit"], input == 6_000);
    }
}

#[tokio::test(start_paused = true)]
async fn a_conversation_that_outgrows_its_context_goes_on_with_few_refusals_and_a_steady_prefix() {
    fn tokens(request: &Value) -> usize {
        request.to_string().len() / 4
    }
    let exact: fn(&Value, usize) -> Said = |it, _| match tokens(it) {
        ..=10_000 => text("Oslo"),
        more => error(400, format!("prompt is too long: {more} tokens > 10000 maximum")),
    };
    let vague: fn(&Value, usize) -> Said = |it, _| match tokens(it) {
        ..=10_000 => text("Oslo"),
        _ => error(400, "This exceeds the context window."),
    };
    for (path, answer) in PATHS.into_iter().flat_map(|path| [(path, exact), (path, vague)]) {
        let (rig, mut counts) = (native(unstick, answer), std::collections::BTreeSet::new());
        for turns in [10, 40].into_iter().chain(41..70) {
            let steps =
                rounds((0..turns).map(|at| ("look", format!("result {at} {}", "x".repeat(2_000)))));
            let got = rig.post(path, &conversation(path, &steps)).await.unwrap();
            let sent = rig.request(rig.backends().len() - 1);
            assert!(sent.contains("Begin.") && sent.contains(&format!("result {} ", turns - 1)));
            assert_eq!(got.repairs() == ["masked_results"], turns > 10);
            counts.insert(sent.matches("removed to save space").count());
        }
        assert!(
            rig.backends().len() <= 31 + 3 && counts.len() <= 12,
            "{} {counts:?}",
            rig.backends().len()
        );

        let hopeless = rounds([("look", "x".repeat(999)), ("look", "x".repeat(99_999))]);
        let failure = rig.post(path, &conversation(path, &hopeless)).await.err().unwrap();
        assert_eq!(failure.kind(), Kind::ContextOverflow);
    }
}

#[tokio::test(start_paused = true)]
async fn a_loop_gains_a_note_and_then_is_refused_until_the_user_speaks() {
    let cycle = |names: &[&'static str], times| {
        rounds(names.repeat(times).into_iter().map(|it| (it, "same".into())))
    };
    let polling = rounds((0..20).map(|at| ("look", format!("{at}%"))));
    for (steps, has_note) in [
        (cycle(&["a"], 2), Some(false)),
        (cycle(&["a"], 3), Some(true)),
        (cycle(&["a"], 5), Some(true)),
        (cycle(&["a"], 6), None),
        (cycle(&["a", "b", "a"], 2), Some(false)),
        (cycle(&["a", "b", "c"], 3), Some(true)),
        (cycle(&["a", "b"], 6), None),
        (polling, Some(false)),
        ([cycle(&["a"], 6), vec![User("Again.")]].concat(), Some(false)),
    ] {
        for path in PATHS {
            let rig = native(|it| it.max_repeats(3).unwrap(), |_, _| text("Oslo"));
            match rig.post(path, &conversation(path, &steps)).await {
                Ok(got) => {
                    let notes = rig.request(0).matches(r"same\n\n[Note: you have made").count();
                    assert_eq!(
                        (Some(notes == 1), Some(got.repairs() == ["loop_note"])),
                        (has_note, has_note)
                    );
                }
                Err(it) => assert!(
                    has_note.is_none()
                        && it.to_string().contains("6 times")
                        && rig.backends().is_empty()
                ),
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn each_unanswered_call_of_a_stored_turn_is_given_a_result() {
    let answer = |body: &Value, _| match ["call_a", "call_b", "call_c"]
        .iter()
        .find(|it| !body.to_string().contains(**it))
    {
        Some(id) => error(400, format!("No tool output found for function call {id}.")),
        None => error(401, "It has been let in."),
    };
    let rig =
        Rig::new(&[ModelApi::Responses], &["main"], |it| it.unstick(Default::default()), answer);
    let request = json!({ "model": "m", "previous_response_id": "resp_1", "input": "Never mind." });
    assert_eq!(rig.post(PATHS[2], &request).await.err().map(|it| it.kind()), Some(Kind::Auth));
    assert_eq!(rig.backends().len(), 4);
}
