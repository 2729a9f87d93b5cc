#![cfg(unix)]

use crate::server::{answer, provider};
use crate::*;

#[tokio::test]
async fn twenty_reloads_lose_no_request_and_no_stream_and_an_open_breaker_stays_open() {
    let (dead, spare) = (provider([Reply::status(500)]).await, provider([answer()]).await);
    let slow =
        provider([Reply::chat_stream().text("Os").pause(ms(1_500)).text("lo.").finish("stop")])
            .await;
    let config = |round: u32| {
        format!(
            "defaults = {{ attempts = 1, timeout = '{}s', breaker_failures = 1, breaker_cooldown = '1h' }}
            backends = {{ dead.url = '{}', spare.url = '{}', slow.url = '{}' }}
            routes = {{ smart.backends = ['dead', 'spare'], slow.backends = ['slow'] }}
            budget.max_calls = {}",
            60 + round, dead.url("/v1"), spare.url("/v1"), slow.url("/v1"), 1_000 + round,
        )
    };
    let mut server = Server::start(&config(0), &[]).await;
    send(server.chat("smart", false)).await;
    let (mut streams, mut calls) = (Vec::new(), Vec::new());
    for round in 1..=20 {
        streams.push(send(server.chat("slow", true)).await);
        calls.extend((0..5).map(|_| tokio::spawn(send(server.chat("smart", false)))));
        let is_bad = round % 4 == 1;
        let said =
            server.reload(&(config(round) + if is_bad { "\nnonsense = 1" } else { "" })).await;
        assert_eq!(said.contains("old settings stay: line 6"), is_bad, "{said}");
    }
    for call in calls {
        assert_eq!(call.await.unwrap().headers()["x-belay-source"], "spare");
    }
    for stream in streams {
        assert!(body(stream).await.ends_with("data: [DONE]\n\n"));
    }
    assert_eq!(dead.calls(), 1);
    assert!(body(send(server.request("GET", "/status")).await).await.contains("121 of 1020 calls"));
}

#[tokio::test]
async fn a_key_file_is_read_again_and_a_new_key_gets_a_new_breaker() {
    let llm =
        Provider::from_fn(|request| match request.headers()["authorization"] == "Bearer sk-new" {
            true => answer(),
            false => Reply::chat_error(401, "invalid_api_key", "Expired."),
        });
    let llm = llm.await.unwrap();
    let config = format!(
        "backends.a = {{ url = '{}', model = 'm', api_key_file = 'key', breaker_cooldown = '1h' }}\nroutes.r.backends = ['a']",
        llm.url("/v1")
    );
    let mut server = Server::start(&config, &[("key", "sk-old\n")]).await;
    assert_eq!(send(server.chat("r", false)).await.status(), 401);
    server.write("key", "sk-new sk-newer");
    assert!(
        server
            .reload(&config)
            .await
            .ends_with("backends.a.api_key_file: must hold one key, and nothing else, but has ' '")
    );
    server.write("key", "\u{feff}sk-new\r\n");
    assert!(
        server
            .reload(&format!("{config}\nbudget.state_file = 's'"))
            .await
            .ends_with("needs a restart")
    );
    server.reload(&config).await;
    assert_eq!(send(server.chat("r", false)).await.status(), 200);
}

#[tokio::test]
async fn what_outlasts_the_drain_ends_in_an_error_that_its_client_can_read() {
    let llm = provider([Reply::chat_stream().text("Os").then_hang(), Reply::hang()]).await;
    let config = format!(
        "limits.drain_timeout = '50ms'\nbackends.a.url = '{}'\nroutes.r.backends = ['a']",
        llm.url("/v1")
    );
    let mut server = Server::start(&config, &[]).await;
    let (stream, waiting) =
        (send(server.chat("r", true)).await, tokio::spawn(send(server.chat("r", false))));
    eventually(|| llm.calls() == 2).await;
    server.signal("TERM").await;
    let stream = body(stream).await;
    assert!(
        stream.contains("event: error") && stream.contains("belay is shutting down"),
        "{stream}"
    );
    assert!(
        waiting.await.unwrap().status().is_server_error()
            && server.child.wait().await.unwrap().success()
    );
}
