//! A tool's side effects, when its clients send a request again.

use crate::*;

const CLIENTS: &str = "clients.ann.token_env = 'TOKEN'\nclients.bot.token_env = 'SPARE_KEY'";

#[tokio::test]
async fn a_post_in_doubt_says_so_and_is_refused_when_its_run_sends_it_again() {
    let once =
        "tools.once = { backends = ['site'], effect = 'once' }\ntools.keyed.backends = ['site']";
    let replies = vec![
        Reply::hang_up(),
        Reply::hang_up(),
        Reply::hang_up(),
        Reply::hang_up(),
        Reply::status(200),
    ];
    let proxy = Proxy::with("", &format!("{CLIENTS}\n{once}"), replies, vec![streamed()]).await;
    for (tool, token, run, order, key, is_in_doubt, calls) in [
        ("site", TOKEN, "1", "A", "", true, 1),
        ("once", TOKEN, "1", "A", "k", true, 2),
        ("keyed", TOKEN, "1", "A", "k", true, 4),
        ("site", TOKEN, "1", "A", "", true, 4),
        ("once", TOKEN, "1", "A", "k", true, 4),
        ("keyed", TOKEN, "1", "A", "k", false, 5),
        ("site", TOKEN, "1", "B", "", false, 6),
        ("site", TOKEN, "1", "B", "", false, 7),
        ("site", TOKEN, "2", "A", "", false, 8),
        ("site", SPARE_KEY, "1", "A", "", false, 9),
    ] {
        let request = proxy
            .post(&format!("/tools/{tool}/pay"), &json!({ "order": order }))
            .bearer_auth(token);
        let response =
            send(request.header("x-belay-run", run).header("idempotency-key", key)).await;
        assert_eq!(
            (response.headers().contains_key("x-belay-in-doubt"), proxy.main.calls()),
            (is_in_doubt, calls)
        );
    }
}

#[tokio::test]
async fn a_post_whose_client_left_is_in_doubt_too() {
    let proxy = Proxy::start(vec![Reply::hang(), Reply::status(200)], vec![streamed()]).await;
    let pay = || proxy.post("/tools/site/pay", &json!({})).header("x-belay-run", "1");
    tokio::select! {
        _ = pay().send() => panic!("it was answered"),
        () = eventually(|| proxy.main.calls() == 1) => {}
    }
    assert!(body(send(pay()).await).await.contains("sent the same request before"));
    assert_eq!(proxy.main.calls(), 1);
}

#[tokio::test]
async fn two_clients_equal_keys_do_not_meet_at_the_backend() {
    let proxy = Proxy::with("", CLIENTS, vec![Reply::status(200)], vec![streamed()]).await;
    for token in [TOKEN, SPARE_KEY, TOKEN] {
        send(
            proxy
                .post("/tools/site/pay", &json!({}))
                .bearer_auth(token)
                .header("idempotency-key", "1"),
        )
        .await;
    }
    let keys = Vec::from_iter(
        proxy.main.requests().iter().map(|it| it.headers()["idempotency-key"].clone()),
    );
    assert!(keys[0] != keys[1] && keys[0] == keys[2], "{keys:?}");
}

#[tokio::test]
async fn a_post_that_a_shutdown_cuts_off_is_in_doubt() {
    let tool = crate::server::provider([Reply::hang()]).await;
    let config = format!(
        "limits.drain_timeout = '50ms'\nbackends.a.url = '{}'\ntools.t.backends = ['a']",
        tool.url("/")
    );
    let server = Server::start(&config, &[]).await;
    let waiting = tokio::spawn(send(server.request("POST", "/tools/t/pay")));
    eventually(|| tool.calls() == 1).await;
    server.signal("TERM").await;
    assert_eq!(waiting.await.unwrap().headers()["x-belay-in-doubt"], "true");
}

#[tokio::test]
async fn a_post_whose_stream_is_cut_is_in_doubt_and_one_whose_stream_ends_is_not() {
    let events = || {
        Reply::status(200)
            .header("content-type", "text/event-stream")
            .body("data: 1\n\n")
            .pause(ms(50))
    };
    let proxy = Proxy::start(vec![events(), events().then_hang_up()], vec![streamed()]).await;
    for calls in [1, 2, 2] {
        _ = send(proxy.post("/tools/site/pay", &json!({})).header("x-belay-run", "1"))
            .await
            .text()
            .await;
        assert_eq!(proxy.main.calls(), calls);
    }
}
