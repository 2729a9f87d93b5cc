//! Tools that are not HTTP, and a model's reply as typed pieces.

use futures_util::TryStreamExt;
use serde_json::json;
use tower_belay::{Attempt, Classifier, Effect, Kind, Stack};
use tower_belay_http::Piece;

use crate::*;

#[tokio::test(start_paused = true)]
async fn a_busy_sqlite_is_retried_and_a_broken_constraint_is_in_no_doubt() {
    let folder = tempfile::tempdir().unwrap();
    let [holder, writer] =
        [(); 2].map(|()| rusqlite::Connection::open(folder.path().join("a.db")).unwrap());
    writer.busy_timeout(Duration::ZERO).unwrap();
    holder.execute_batch("CREATE TABLE t (id PRIMARY KEY); BEGIN EXCLUSIVE").unwrap();
    let stack = Stack::new(Effect::Once).classify(Classifier::rusqlite()).named("db");
    let insert = async || {
        writer
            .execute("INSERT INTO t VALUES (1)", [])
            .inspect_err(|_| _ = holder.execute_batch("COMMIT"))
    };
    assert_eq!(stack.call(&insert).await.unwrap(), 1);
    let failure = stack.call(&insert).await.unwrap_err();
    assert_eq!((failure.kind(), failure.is_in_doubt()), (Kind::InvalidRequest, false));
}

#[tokio::test(start_paused = true)]
async fn one_call_has_its_own_effect_and_key_and_an_unavailable_server_is_retried_only_if_that_is_safe()
 {
    let stack = Stack::new(Effect::Repeatable).classify(Classifier::tonic()).named("bank");
    for (effect, expected) in
        [(Effect::Once, vec![None]), (Effect::keyed("A17"), vec![Some("A17".to_owned()); 2])]
    {
        let mut keys = Vec::new();
        let pay = || {
            keys.push(Attempt::current().idempotency_key().map(String::from));
            std::future::ready(if keys.len() == 1 {
                Err(tonic::Status::unavailable(""))
            } else {
                Ok(())
            })
        };
        assert_eq!(
            stack.call_as(effect, pay).await.is_err_and(|it| it.is_in_doubt()),
            expected.len() == 1
        );
        assert_eq!(keys, expected);
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_programs_whole_tree_ends_with_it_or_at_its_timeout_and_a_missing_one_is_in_no_doubt() {
    use tokio::process::Command;
    use tower_belay::process::output;

    let failure = output(&mut Command::new("no-such-program")).await.unwrap_err();
    assert_eq!(
        (failure.kind(), failure.delivery()),
        (Kind::NotFound, tower_belay::Delivery::NotSent)
    );
    for ending in ["echo done", "wait"] {
        let folder = tempfile::tempdir().unwrap();
        let (file, mut command) = (folder.path().join("pid"), Command::new("sh"));
        command.arg("-c").arg(format!("setsid sleep 600 & echo $! >$0; {ending}")).arg(&file);
        let pid = || std::fs::read_to_string(&file).unwrap_or_default().trim().to_owned();
        let has_started = async {
            while pid().is_empty() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        tokio::select! {
            ended = output(&mut command) => assert_eq!(ended.unwrap().stdout, b"done\n"),
            () = has_started, if ending == "wait" => {}
        }
        let is_asleep =
            || std::fs::read(format!("/proc/{}/cmdline", pid())).is_ok_and(|it| !it.is_empty());
        let ends = async {
            while is_asleep() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(60), ends).await.unwrap();
    }
}

#[tokio::test]
async fn a_reply_comes_as_pieces_in_each_api_and_its_messages_can_be_sent_back() {
    let arguments = |text| json!({ "tool_calls": [{ "index": 0, "id": "c", "function": { "name": "look", "arguments": text } }] });
    let reply = |finish| {
        Reply::chat_stream()
            .text("Let me ")
            .text("see.")
            .delta(&arguments("{\"a\":"))
            .delta(&arguments("1}"))
            .finish(finish)
    };
    for (path, field) in
        [("/chat/completions", "messages"), ("/messages", "messages"), ("/responses", "input")]
    {
        let backend = provider([reply("tool_calls"), reply("length")]).await;
        let endpoint =
            Endpoint::new(&backend.url("/v1")).unwrap().speaks([tower_belay_http::ModelApi::Chat]);
        let model = ClientLayer::new(Upstream::new("model", Dialect::openai()).endpoint(endpoint))
            .layer(Reqwest::new().unwrap())
            .json(path);
        let mut turns = vec![json!({ "role": "user", "content": "Hi." })];
        for expected in [None, Some(Kind::Truncated)] {
            let mut request = json!({ "model": "m", "stream": true, field: turns });
            request[if field == "input" { "max_output_tokens" } else { "max_tokens" }] = 99.into();
            let mut pieces: Vec<_> =
                model.stream(&request).await.unwrap().value.try_collect().await.unwrap();
            let Some(Piece::End { messages, flaw }) = pieces.pop() else { panic!("{path}") };
            let call = pieces.pop_if(|it| matches!(it, Piece::Call { name, arguments, .. } if name == "look" && arguments == r#"{"a":1}"#));
            assert_eq!((flaw, call.is_some()), (expected, expected.is_none()), "{path} {pieces:?}");
            assert_eq!(pieces, ["Let me ", "see."].map(|it| Piece::Text(it.into())));
            turns.extend(
                messages.into_iter().chain([json!({ "role": "user", "content": "Go on." })]),
            );
        }
        let sent: serde_json::Value = serde_json::from_slice(backend.requests()[1].body()).unwrap();
        let said = &sent["messages"][1];
        assert_eq!(
            (&said["content"], &said["tool_calls"][0]["function"]["arguments"]),
            (&json!("Let me see."), &json!(r#"{"a":1}"#)),
            "{path}"
        );
    }
}
