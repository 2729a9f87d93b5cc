use super::*;

#[tokio::test(start_paused = true)]
async fn a_message_past_the_limit_gets_an_error_wherever_its_id_is_and_the_connection_goes_on() {
    let mut rig = Rig::new(|it| it.max_message(1_000)).await;
    let long = json!({ "id": 99, "text": "}\"{\\".repeat(9_999) });
    rig.client
        .write(format!(r#"{{"method":"tools/call","params":{long},"jsonrpc":"2.0","id":1}}"#))
        .await;
    let refusal = rig.client.read().await;
    assert!(refusal["id"] == 1 && refusal["error"]["message"].to_string().contains("1000 bytes"));

    rig.client.call(2, "look", json!({})).await;
    rig.server.read().await;
    rig.server.write(format!(r#"{{"result":{long},"jsonrpc":"2.0","id":2}}"#)).await;
    assert!(rig.client.error_text().await.contains("ask for less"));

    rig.server.send(json!({ "id": 3, "method": "sampling/createMessage", "params": long })).await;
    assert_eq!(rig.server.read().await["error"]["code"], -32600);
    rig.client.send(json!({ "id": 4, "result": long })).await;
    assert_eq!(rig.server.read().await["error"]["code"], -32600);
    assert!(rig.is_answered(5, "look", json!({})).await);
}

/// How many copies of `message` are taken before `peer` has to wait.
async fn flood(peer: &mut Peer, message: impl Fn(u32) -> Value) -> u32 {
    for count in 0..50_000 {
        if timeout(secs(1), peer.send(message(count))).await.is_err() {
            return count;
        }
    }
    panic!("it was never held up");
}

#[tokio::test(start_paused = true)]
async fn a_flood_is_held_up_while_the_other_side_does_not_read() {
    let mut rig = Rig::new(|it| it).await;
    let taken = flood(&mut rig.server, |_| json!({ "method": "notifications/message" })).await;
    assert!(taken < 500, "{taken}");
    let mut rig = Rig::new(|it| it).await;
    let taken = flood(&mut rig.client, |id| json!({ "id": id, "method": "ping" })).await;
    assert!((1_024..1_500).contains(&taken), "{taken}");
}

#[tokio::test(start_paused = true)]
async fn a_client_that_does_not_read_is_not_taken_for_a_server_that_hangs() {
    let mut rig = Rig::new(|it| it).await;
    rig.client.call(1, "look", json!({})).await;
    flood(&mut rig.server, |_| json!({ "method": "notifications/message" })).await;
    sleep(secs(300)).await;
    assert!(rig.started.try_recv().is_err());
}
