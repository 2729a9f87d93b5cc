use super::*;

#[tokio::test(start_paused = true)]
async fn every_message_passes_byte_for_byte_and_in_order() {
    let Rig { mut client, mut server, .. } = Rig::new(|it| it).await;
    let from_client = [
        r#"{"id":12345678901234567890,"jsonrpc":"2.0","method":"x/new","params":{"n":1.50},"more":1}"#,
        r#"{"jsonrpc":"2.0","method":"notifications/odd"}"#,
        r#"{ "jsonrpc": "2.0", "id": "\u00e9", "method": "tools/call", "params": {"name": "pay"} }"#,
        r#"{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":404}}"#,
    ];
    let from_server = [
        r#"{"result":{"content":[{"text":"cut \ud83d"}],"isError":true},"jsonrpc":"2.0","id":"é"}"#,
        r#"{"jsonrpc":"2.0","method":"notifications/message","params":{"data":[1e400,NaN,-Infinity]}}"#,
        r#"{"jsonrpc":"2.0","id":12345678901234567890,"error":{"code":-32603,"message":"no","data":[1]}}"#,
        r#"{"jsonrpc":"2.0","id":0,"method":"roots/list"}"#,
    ];
    client.write(from_client.join("\n")).await;
    for line in from_client {
        assert_eq!(server.line().await, line);
    }
    server.write(from_server.join("\n")).await;
    for line in from_server {
        assert_eq!(client.line().await, line);
    }
}

#[tokio::test(start_paused = true)]
async fn stray_output_is_kept_from_the_client_and_a_bad_line_gets_an_error() {
    let Rig { mut client, mut server, .. } = Rig::new(|it| it).await;
    for (line, code) in [("{oops", -32700), (r#"{"a":1}"#, -32600), ("[]", -32600)] {
        client.write(line).await;
        assert_eq!(client.read().await["error"]["code"], code);
    }
    client.write("\u{feff}{\"jsonrpc\":\"2.0\",\"id\":1,\"method\":\"ping\"}\r\n").await;
    assert_eq!(server.read().await["id"], 1);
    server.write("Ready!\n{\"error\":\"a log\"}\n[1]\nWorking...{\"jsonrpc\":\"2.0\",\"id\":1,\"result\":{}}").await;
    assert_eq!(client.line().await, r#"{"jsonrpc":"2.0","id":1,"result":{}}"#);

    client.call(2, "pay", json!({})).await;
    server.read().await;
    server.write(r#"{"jsonrpc":"2.0","id":2,"result":{"sum":oops}}"#).await;
    assert!(client.error_text().await.contains("not JSON-RPC"));
}

#[tokio::test(start_paused = true)]
async fn a_batch_gets_a_batch_and_equal_ids_each_get_their_response() {
    let Rig { mut client, mut server, .. } = Rig::new(|it| it).await;
    let ping = json!({ "jsonrpc": "2.0", "id": 1, "method": "ping" });
    client.write(json!([ping, { "jsonrpc": "2.0", "method": "notifications/a" }, ping])).await;
    server.answer(json!("a")).await;
    server.read().await;
    server.answer(json!("b")).await;
    let response = |it| json!({ "jsonrpc": "2.0", "id": 1, "result": it });
    assert_eq!(client.read().await, json!([response("a"), response("b")]));
}

#[tokio::test(start_paused = true)]
async fn progress_extends_a_call_up_to_its_ceiling_and_the_server_is_told_of_the_end() {
    let mut rig = Rig::new(|it| it.tool_timeout("p*", secs(20)).max_time(secs(100))).await;
    let start = Instant::now();
    rig.client.call(1, "pay", json!({})).await;
    rig.server.read().await;
    for step in 1..=11 {
        sleep(secs(9)).await;
        let params = json!({ "progressToken": 1, "progress": step });
        rig.server.send(json!({ "method": "notifications/progress", "params": params })).await;
        assert_eq!(rig.client.read().await["params"]["progress"], step);
    }
    assert!(rig.client.error_text().await.contains("had not finished after 1m 40s"));
    assert_eq!(
        (start.elapsed(), &rig.server.read().await["params"]["requestId"]),
        (secs(100), &json!(1))
    );
}

#[tokio::test(start_paused = true)]
async fn the_clock_stops_while_a_person_is_asked() {
    let Rig { mut client, mut server, .. } = Rig::new(|it| it).await;
    client.call(1, "pay", json!({})).await;
    server.read().await;
    server.send(json!({ "id": 1, "method": "elicitation/create" })).await;
    client.read().await;
    assert!(client.is_silent_for(secs(5 * 3_600)).await);
    client.send(json!({ "id": 1, "result": {} })).await;
    let start = Instant::now();
    assert_eq!(server.read().await["result"], json!({}));
    assert_eq!(server.read_alive().await["method"], "notifications/cancelled");
    assert_eq!(start.elapsed(), secs(600));
}

#[tokio::test(start_paused = true)]
async fn a_cancellation_reaches_the_attempt_in_flight_and_its_late_answer_is_dropped() {
    let Rig { mut client, mut server, .. } = Rig::new(|it| it).await;
    client.call(1, "look", json!({})).await;
    server.read().await;
    server.send(json!({ "id": 1, "error": { "code": -32603, "message": "oops" } })).await;
    let retry = server.read().await;
    assert_ne!(retry["id"], 1);
    let params = json!({ "requestId": 1, "reason": "bored" });
    client.send(json!({ "method": "notifications/cancelled", "params": params })).await;
    assert_eq!(
        server.read().await["params"],
        json!({ "requestId": retry["id"], "reason": "bored" })
    );
    server.send(json!({ "id": retry["id"], "result": {} })).await;
    assert!(client.is_silent_for(secs(3_600)).await && server.is_silent_for(secs(1)).await);
}

#[tokio::test(start_paused = true)]
async fn calls_in_progress_are_answered_after_the_input_ends() {
    let Rig { mut client, mut server, serving, .. } = Rig::new(|it| it).await;
    client.call(1, "pay", json!({})).await;
    client.output.shutdown().await.unwrap();
    sleep(secs(2)).await;
    server.answer(json!({})).await;
    assert_eq!(client.read().await["id"], 1);
    serving.await.unwrap().unwrap();
    assert_eq!(server.input.next_line().await.unwrap(), None);
}
