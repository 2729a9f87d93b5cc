use super::*;

#[tokio::test(start_paused = true)]
async fn after_a_crash_a_read_is_sent_again_to_a_server_that_is_set_up_as_before() {
    let mut rig = Rig::new(|it| it).await;
    for (method, uri) in [("subscribe", "a"), ("subscribe", "b"), ("unsubscribe", "a")] {
        rig.ask(&format!("resources/{method}"), json!({ "uri": uri }), json!({})).await;
    }
    rig.ask("logging/setLevel", json!({ "level": "debug" }), json!({})).await;
    let progress = |value| json!({ "method": "notifications/progress", "params": { "progressToken": 7, "progress": value } });
    rig.client.call(7, "look", json!({})).await;
    rig.server.read().await;
    rig.server.send(progress(2)).await;
    rig.client.read().await;

    rig.crash().await;
    assert_eq!(rig.server.answer(json!({})).await["params"]["level"], "debug");
    assert_eq!(rig.server.answer(json!({})).await["params"]["uri"], "b");
    assert_eq!(rig.server.answer(tools()).await["method"], "tools/list");
    let retry = rig.server.read().await;
    for value in 1..=3 {
        rig.server.send(progress(value)).await;
    }
    rig.server.send(json!({ "id": retry["id"], "result": "seen" })).await;
    assert_eq!(rig.client.read().await["params"]["progress"], 3);
    assert_eq!(rig.client.read().await, json!({ "jsonrpc": "2.0", "id": 7, "result": "seen" }));
}

#[tokio::test(start_paused = true)]
async fn a_write_that_comes_during_a_restart_waits_for_it() {
    let mut rig = Rig::new(|it| it).await;
    rig.server = Peer::new().0;
    sleep(secs(1)).await;
    rig.client.call(1, "pay", json!({})).await;
    rig.crash_while_starting().await;
    rig.server.answer(json!("paid")).await;
    assert_eq!(rig.client.read().await["result"], "paid");
}

impl Rig {
    async fn crash_while_starting(&mut self) {
        drop(self.started.recv().await);
        self.follow_restart().await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_answer_to_a_dead_servers_question_does_not_reach_the_next_one() {
    let mut rig = Rig::new(|it| it).await;
    let question = json!({ "id": 0, "method": "elicitation/create" });
    rig.server.send(question.clone()).await;
    rig.client.read().await;
    rig.crash().await;
    assert_eq!(rig.client.read().await["params"]["requestId"], 0);
    rig.server.send(question).await;
    let second = rig.client.read().await;
    rig.client.send(json!({ "id": 0, "result": "yes" })).await;
    rig.client.send(json!({ "id": second["id"], "result": "no" })).await;
    assert_eq!(rig.server.read().await, json!({ "jsonrpc": "2.0", "id": 0, "result": "no" }));
}

#[tokio::test(start_paused = true)]
async fn a_silent_server_is_replaced_after_a_minute_only_if_it_cannot_be_at_honest_work() {
    for (tool, earlier_answers, is_cancelled, seconds) in
        [("look", 3, false, 600), ("look", 0, true, 60), ("pay", 3, true, 600)]
    {
        let mut rig = Rig::new(|it| it).await;
        for _ in 0..earlier_answers {
            rig.is_answered(1, tool, json!({})).await;
        }
        sleep(secs(1)).await;
        let start = Instant::now();
        rig.client.call(1, tool, json!({})).await;
        rig.server.read().await;
        if is_cancelled {
            rig.client
                .send(json!({ "method": "notifications/cancelled", "params": { "requestId": 1 } }))
                .await;
            sleep(secs(1)).await;
            rig.client.call(2, "look", json!({})).await;
            rig.server.read().await;
        }
        let _hung = std::mem::replace(&mut rig.server, Peer::new().0);
        rig.follow_restart().await;
        assert_eq!(start.elapsed().as_secs(), seconds);
    }
}

#[tokio::test(start_paused = true)]
async fn a_list_may_be_slow_if_its_server_answers_pings() {
    let mut rig = Rig::new(|it| it).await;
    rig.client.send(json!({ "id": 1, "method": "prompts/list" })).await;
    rig.server.read().await;
    timeout(secs(480), rig.server.read_alive()).await.unwrap_err();
    rig.server.send(json!({ "id": 1, "result": "late" })).await;
    assert_eq!(rig.client.read().await["result"], "late");
}

#[tokio::test(start_paused = true)]
async fn a_read_that_crashes_the_server_is_sent_twice_at_most_and_never_beside_a_write() {
    let mut rig = Rig::new(|it| it).await;
    for id in 0..10 {
        rig.ask("tools/list", json!({}), tools()).await;
        rig.client.call(id, "look", json!({})).await;
        rig.server.read().await;
        rig.crash().await;
        rig.server.answer(tools()).await;
        rig.server.read().await;
        rig.client.call(99, "pay", json!({})).await;
        assert!(rig.server.is_silent_for(secs(1)).await);
        rig.crash().await;
        assert_eq!(rig.server.answer(json!("paid")).await["params"]["name"], "pay");
        assert_eq!(rig.client.read().await["result"], "paid");
        assert_eq!(rig.server.answer(tools()).await["method"], "tools/list");
        assert!(rig.client.error_text().await.starts_with("The tool failed"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_subscription_stays_open_through_silence_and_a_crash() {
    let mut rig = Rig::new(|it| it).await;
    let params = json!({ "_meta": { "io.modelcontextprotocol/subscriptionId": 5 } });
    let acknowledged =
        json!({ "method": "notifications/subscriptions/acknowledged", "params": params });
    rig.client.send(json!({ "id": 5, "method": "subscriptions/listen" })).await;
    rig.server.read().await;
    rig.server.send(acknowledged.clone()).await;
    rig.client.read().await;
    assert!(rig.server.is_silent_for(secs(86_400)).await);

    rig.crash().await;
    assert_eq!(rig.server.read().await["id"], 5);
    rig.server.send(acknowledged).await;
    rig.server.send(json!({ "method": "notifications/resources/updated" })).await;
    assert_eq!(rig.client.read().await["method"], "notifications/resources/updated");
}

#[tokio::test(start_paused = true)]
async fn a_server_that_will_not_stay_up_is_started_ever_less_often_and_the_model_is_told() {
    let Rig { mut client, server, mut started, .. } = Rig::new(|it| it).await;
    let starts = tokio::spawn(async move {
        let mut count = 0;
        while timeout(secs(600), started.recv()).await.is_ok() {
            count += 1;
        }
        count
    });
    drop(server);
    sleep(secs(1)).await;
    client.call(1, "pay", json!({})).await;
    let text = client.error_text().await;
    assert!(
        text.starts_with("This call was not run") && text.contains("does not stay up"),
        "{text}"
    );
    assert!((6..=14).contains(&starts.await.unwrap()));
}

#[tokio::test(start_paused = true)]
async fn a_reply_whose_id_has_become_a_string_is_not_lost() {
    let mut rig = Rig::new(|it| it).await;
    rig.client.call(3, "pay", json!({})).await;
    let id = rig.server.read().await["id"].to_string();
    rig.server.send(json!({ "id": id, "result": "paid" })).await;
    assert_eq!(rig.client.read().await["result"], "paid");
}

#[tokio::test(start_paused = true)]
async fn a_tool_that_a_restarted_server_no_longer_calls_a_read_is_not_sent_again() {
    for (list, is_sent_again) in
        [(tools(), true), (json!({ "tools": [{ "name": "look" }] }), false)]
    {
        let mut rig = Rig::new(|it| it).await;
        rig.crash().await;
        rig.client.call(1, "look", json!({})).await;
        assert_eq!(rig.server.answer(list).await["method"], "tools/list");
        rig.server.read().await;
        rig.crash().await;
        assert_eq!(!rig.server.is_silent_for(secs(30)).await, is_sent_again);
    }
}

#[tokio::test(start_paused = true)]
async fn a_list_that_does_not_come_delays_only_one_call_a_minute() {
    let mut rig = Rig::new(|it| it).await;
    rig.server.send(json!({ "method": "notifications/tools/list_changed" })).await;
    rig.client.read().await;
    for (pause, waited) in [(0, 15), (59, 0), (1, 15)] {
        sleep(secs(pause)).await;
        let start = Instant::now();
        rig.client.call(1, "pay", json!({})).await;
        let call = loop {
            let request = rig.server.read_alive().await;
            if request["method"] == "tools/call" {
                break request;
            }
        };
        assert_eq!(start.elapsed(), secs(waited));
        rig.server.send(json!({ "id": call["id"], "result": pause })).await;
        assert_eq!(rig.client.read().await["result"], pause);
    }
}

#[tokio::test(start_paused = true)]
async fn a_read_that_is_cancelled_as_its_tool_becomes_a_write_is_not_repeated() {
    let mut rig = Rig::new(|it| it).await;
    rig.client.call(1, "look", json!({})).await;
    rig.server.read().await;
    rig.server.send(json!({ "method": "notifications/tools/list_changed" })).await;
    rig.client.read().await;
    rig.client
        .send(json!({ "method": "notifications/cancelled", "params": { "requestId": 1 } }))
        .await;
    rig.server.read().await;
    rig.client.call(2, "look", json!({})).await;
    rig.server.answer(json!({ "tools": [{ "name": "look" }] })).await;
    assert!(rig.client.error_text().await.contains("was made before"));
}

#[tokio::test(start_paused = true)]
async fn a_read_that_is_still_running_as_its_tool_becomes_a_write_is_not_repeated() {
    for (list, is_sent) in [(tools(), true), (json!({ "tools": [{ "name": "look" }] }), false)] {
        let mut rig = Rig::new(|it| it).await;
        rig.client.call(1, "look", json!({})).await;
        rig.server.read().await;
        rig.server.send(json!({ "method": "notifications/tools/list_changed" })).await;
        rig.client.read().await;
        sleep(secs(2)).await;
        rig.client.call(2, "look", json!({})).await;
        rig.server.answer(list).await;
        assert_eq!(!rig.server.is_silent_for(secs(3)).await, is_sent);
        if !is_sent {
            assert!(rig.client.error_text().await.contains("was made before"));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn reads_share_one_list_though_the_server_announces_a_change_during_it() {
    let mut rig = Rig::new(|it| it).await;
    let changed = json!({ "method": "notifications/tools/list_changed" });
    rig.server.send(changed.clone()).await;
    rig.client.read().await;
    for id in 1..=3 {
        rig.client.call(id, "look", json!({})).await;
    }
    let list = rig.server.read().await;
    sleep(secs(1)).await;
    rig.server.send(changed).await;
    rig.server.send(json!({ "id": list["id"], "result": tools() })).await;
    let start = Instant::now();
    for _ in 1..=3 {
        assert_eq!(rig.server.read().await["method"], "tools/call");
    }
    assert_eq!(start.elapsed(), Duration::ZERO);
}
