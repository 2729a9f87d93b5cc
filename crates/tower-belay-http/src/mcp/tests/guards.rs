use std::sync::{Arc, Mutex};

use tower::{ServiceExt, service_fn};
use tower_belay::event::What;
use tower_belay::{Effect, Events, Failure, Kind, Run};

use super::*;
use crate::Replay;
use crate::mcp::{Exchange, Replica, Response, Trust};

#[tokio::test(start_paused = true)]
async fn a_lost_write_is_in_doubt_and_only_the_same_call_is_refused_for_ten_minutes() {
    let doubts = Arc::new(Mutex::new(Vec::new()));
    let heard = doubts.clone();
    let events = Events::new().listen(move |it| {
        heard
            .lock()
            .unwrap()
            .extend(it.failure().filter(|_| it.what() == What::InDoubt).map(Failure::to_string));
    });
    let layer = McpLayer::new(Replica::new("shop").events(events.clone())).events("shop", events);
    let mut rig = Rig::new(|_| layer).await;
    rig.client.call(1, "pay", json!({ "order": "A", "sum": 5 })).await;
    rig.server.read().await;
    rig.crash().await;
    assert!(rig.client.error_text().await.contains("outcome of this call is unknown"));

    sleep(secs(595)).await;
    rig.client.call(2, "pay", json!({ "sum": 5.0, "note": null, "order": "A" })).await;
    assert!(rig.client.error_text().await.contains("refused for 5s more"));
    for _ in 0..2 {
        assert!(rig.is_answered(3, "pay", json!({ "order": "B", "sum": 5 })).await);
    }
    sleep(secs(6)).await;
    assert!(rig.is_answered(4, "pay", json!({ "order": "A", "sum": 5 })).await);
    let [doubt] = &doubts.lock().unwrap()[..] else { panic!("{doubts:?}") };
    assert!(doubt.contains("call to pay"), "{doubt}");
}

#[tokio::test(start_paused = true)]
async fn a_write_is_in_doubt_after_a_cancellation_or_an_internal_error_but_not_after_a_refusal() {
    let error = |code: i32| json!({ "id": 1, "error": { "code": code, "message": "", "data": 1 } });
    for (ending, may_repeat) in [
        (None, false),
        (Some(error(-32603)), false),
        (Some(error(-32001)), false),
        (Some(error(-32602)), true),
        (Some(error(-32042)), true),
        (Some(json!({ "id": 1, "result": { "isError": true } })), true),
        (Some(json!({ "id": 1, "result": { "resultType": "input_required" } })), true),
    ] {
        let mut rig = Rig::new(|it| it).await;
        rig.client.call(1, "pay", json!({})).await;
        rig.server.read().await;
        if let Some(ending) = ending {
            rig.server.send(ending.clone()).await;
            let response = rig.client.read().await;
            assert_eq!(
                (&response["error"], &response["result"]),
                (&ending["error"], &ending["result"])
            );
        } else {
            rig.client
                .send(json!({ "method": "notifications/cancelled", "params": { "requestId": 1 } }))
                .await;
            rig.server.read().await;
        }
        assert_eq!(rig.is_answered(2, "pay", json!({})).await, may_repeat);
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_that_gives_up_on_a_write_without_cancelling_it_cannot_repeat_it_meanwhile() {
    for (after, is_sent) in [(0, true), (999, true), (1_000, false), (60_000, false)] {
        let mut rig = Rig::new(|it| it).await;
        rig.client.call(1, "pay", json!({})).await;
        rig.server.read().await;
        sleep(Duration::from_millis(after)).await;
        assert_eq!(rig.is_answered(2, "pay", json!({})).await, is_sent, "{after}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_that_makes_equal_writes_together_may_go_on_overlapping_them() {
    let mut rig = Rig::new(|it| it).await;
    let start = Instant::now();
    rig.client.call(1, "pay", json!({})).await;
    rig.server.read().await;
    assert!(rig.is_answered(2, "pay", json!({})).await && start.elapsed().is_zero());
    sleep(secs(5)).await;
    assert!(rig.is_answered(3, "pay", json!({})).await && start.elapsed() == secs(6));
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_overtakes_the_news_of_its_clients_hanging_up_is_refused() {
    let runs = Arc::new(Mutex::new(0));
    let counted = runs.clone();
    let server = McpLayer::new("shop").layer(service_fn(move |_: Exchange| {
        *counted.lock().unwrap() += 1;
        std::future::pending::<Result<Response, Failure>>()
    }));
    let pay = || {
        let call = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": { "name": "pay" } });
        let request = http::Request::post("/").body(Replay::from(call.to_string())).unwrap();
        server.clone().oneshot(request)
    };
    let retry = async {
        sleep(Duration::from_millis(300)).await;
        timeout(secs(5), pay()).await.expect("a refusal").unwrap()
    };
    let (_, refusal) = tokio::join!(timeout(Duration::from_millis(310), pay()), retry);
    assert!(refusal.extensions().get::<Failure>().unwrap().is_in_doubt());
    assert_eq!(*runs.lock().unwrap(), 1);
}

#[tokio::test(start_paused = true)]
async fn hints_trust_and_settings_decide_what_is_sent_again() {
    type Configure = fn(McpLayer) -> McpLayer;
    let cases: [(Configure, _, _); 7] = [
        (|it| it, "put", false),
        (|it| it, "unlisted", false),
        (|it| it.trust(Trust::None), "look", false),
        (|it| it.trust(Trust::Idempotent), "put", true),
        (|it| it.tool_effect("l*", Effect::Once), "look", false),
        (|it| it.trust(Trust::None).tool_effect("*", Effect::Repeatable), "pay", true),
        (
            |it| it.tool_effect("pay", Effect::Once).tool_effect("pay*", Effect::Repeatable),
            "pay",
            false,
        ),
    ];
    for (configure, tool, is_sent_again) in cases {
        let mut rig = Rig::new(configure).await;
        rig.client.call(1, tool, json!({})).await;
        rig.server.read().await;
        rig.crash().await;
        assert_eq!(!rig.server.is_silent_for(secs(30)).await, is_sent_again, "{tool}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_tools_are_listed_again_after_a_change_that_the_client_ignores() {
    for (list, is_sent_again) in
        [(tools(), true), (json!({ "tools": [{ "name": "look" }] }), false)]
    {
        let mut rig = Rig::new(|it| it).await;
        rig.server.send(json!({ "method": "notifications/tools/list_changed" })).await;
        rig.client.read().await;
        rig.client.call(1, "look", json!({})).await;
        assert_eq!(rig.server.answer(list).await["method"], "tools/list");
        rig.server.read().await;
        rig.crash().await;
        assert_eq!(!rig.server.is_silent_for(secs(30)).await, is_sent_again);
    }
}

#[tokio::test(start_paused = true)]
async fn only_calls_count_against_the_budget_and_a_modern_client_can_read_the_refusal() {
    let run = Run::builder().max_calls(1).build().unwrap();
    let mut rig = Rig::bare(McpLayer::new("shop"), run).await.set_up().await;
    assert!(rig.is_answered(1, "look", json!({})).await);
    rig.ask("tools/list", json!({}), tools()).await;
    let params = json!({ "name": "look", "_meta": { "io.modelcontextprotocol/protocolVersion": "2026-07-28" } });
    rig.client.send(json!({ "id": 2, "method": "tools/call", "params": params })).await;
    let result = &rig.client.read().await["result"];
    assert!(result["content"][0]["text"].as_str().unwrap().contains("budget is spent"));
    assert_eq!((&result["resultType"], &result["isError"]), (&json!("complete"), &json!(true)));
}

#[tokio::test(start_paused = true)]
async fn a_loop_is_refused_until_something_new_has_happened_or_a_minute_has_passed() {
    let mut rig = Rig::new(|it| it.max_repeats(2).unwrap()).await;
    let calls = [
        ("look", true),
        ("put", true),
        ("look", true),
        ("put", true),
        ("look", false),
        ("put", false),
        ("pay", true),
        ("look", true),
        ("look", false),
    ];
    for (at, (tool, is_answered)) in calls.into_iter().enumerate() {
        assert_eq!(rig.is_answered(1, tool, json!({})).await, is_answered, "{at}");
    }
    sleep(secs(60)).await;
    assert!(rig.is_answered(1, "look", json!({})).await);
}

#[tokio::test(start_paused = true)]
async fn one_tools_errors_do_not_shut_the_server() {
    let mut rig = Rig::new(|it| it).await;
    for id in 0..50 {
        rig.client.call(id, "pay", json!({ "n": id })).await;
        rig.server.read().await;
        rig.server.send(json!({ "id": id, "error": { "code": -32603, "message": "" } })).await;
        rig.client.read().await;
    }
    let start = Instant::now();
    assert!(rig.is_answered(1, "look", json!({})).await && start.elapsed().is_zero());
}

#[tokio::test(start_paused = true)]
async fn a_replica_takes_over_a_read_and_keeps_the_task_that_it_began() {
    let spare = service_fn(async |exchange: Exchange| {
        let answer = exchange.message().map(|it| it.result(&json!({ "taskId": "t" })));
        Ok::<_, Failure>(answer.map_or_else(Response::default, Response::from))
    });
    let mut rig = Rig::new(|it| it.then("spare", spare)).await;
    rig.client.call(1, "look", json!({})).await;
    let fail = async {
        loop {
            let id = rig.server.read().await["id"].take();
            rig.server.send(json!({ "id": id, "error": { "code": -32603, "message": "" } })).await;
        }
    };
    tokio::select! { it = rig.client.read() => assert_eq!(it["result"]["taskId"], "t"), () = fail => {} }
    rig.client.send(json!({ "id": 2, "method": "tasks/get", "params": { "taskId": "t" } })).await;
    assert_eq!(rig.client.read().await["result"]["taskId"], "t");
    assert!(rig.server.is_silent_for(secs(1)).await);
}

#[tokio::test(start_paused = true)]
async fn a_stop_tells_each_call_whether_it_may_have_run() {
    let layer = McpLayer::new("shop");
    let mut rig = Rig::new(|_| layer.clone()).await;
    rig.client.call(1, "pay", json!({})).await;
    rig.server.read().await;
    layer.stop();
    assert!(rig.client.error_text().await.contains("unknown"));
    rig.serving.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn the_model_learns_of_a_lasting_rate_limit_before_its_client_gives_up() {
    for hint in [None, Some(secs(15)), Some(secs(50))] {
        let limited = service_fn(move |_: Exchange| {
            let failure =
                hint.into_iter().fold(Kind::RateLimited.into(), Failure::with_retry_after);
            std::future::ready(Err::<Response, _>(failure))
        });
        let (mut client, output, input) = Peer::new();
        tokio::spawn(
            async move { McpLayer::new("shop").layer(limited).serve(input, output).await },
        );
        for id in 0..10 {
            let start = Instant::now();
            client.call(id, "pay", json!({})).await;
            assert!(client.error_text().await.contains("rate limited"));
            assert!(start.elapsed() < secs(55), "{hint:?} {id} {:?}", start.elapsed());
        }
    }
}
