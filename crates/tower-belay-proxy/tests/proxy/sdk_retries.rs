//! A side effect, when an official SDK retries by itself.

use crate::server::provider;
use crate::tools::{one_backend, pay};
use crate::*;

const RETRIES: &str = "x-stainless-retry-count";

#[tokio::test]
async fn an_sdks_retry_is_refused_after_a_success_that_it_missed_and_sent_after_a_refusal() {
    for header in ["x-belay-run", "x-other"] {
        let replies = vec![Reply::status(409), Reply::status(200), Reply::status(400)];
        let proxy = Proxy::start(replies, vec![streamed()]).await;
        for (retries, calls) in [(0, 1), (1, 2), (2, 2), (0, 3), (2, 3)] {
            let request = proxy.post("/tools/site/pay", &json!({})).header(header, "1");
            send(request.header(RETRIES, retries)).await;
            assert_eq!(proxy.main.calls(), calls, "{header}");
        }
    }
}

#[tokio::test]
async fn with_no_run_a_doubt_refuses_only_an_sdks_retries_and_outlasts_an_equal_call() {
    let replies = vec![Reply::hang_up(), Reply::status(409), Reply::status(200)];
    let proxy = Proxy::start(replies, vec![streamed()]).await;
    for (retries, calls) in [(0, 1), (1, 1), (0, 2), (2, 2), (0, 3)] {
        send(proxy.post("/tools/site/pay", &json!({})).header(RETRIES, retries)).await;
        assert_eq!(proxy.main.calls(), calls);
    }
}

#[tokio::test]
async fn an_sdks_retry_is_refused_while_its_first_try_is_under_way_and_after_a_crash() {
    let tool = provider([Reply::hang(), Reply::status(200)]).await;
    let server = Server::start(&one_backend(&tool), &[]).await;
    let _waiting = tokio::spawn(pay(&server, RETRIES, "0").send());
    eventually(|| tool.calls() == 1).await;
    assert_eq!(send(pay(&server, RETRIES, "1")).await.headers()["x-belay-in-doubt"], "true");
    let Ok(server) = server.crash_and_restart().await else { panic!("it did not start") };
    assert_eq!(send(pay(&server, RETRIES, "2")).await.headers()["x-belay-in-doubt"], "true");
    assert_eq!((send(pay(&server, RETRIES, "0")).await.status().as_u16(), tool.calls()), (200, 2));
}

#[tokio::test]
async fn an_sdks_retry_of_a_success_is_refused_after_a_crash_and_a_new_call_is_sent() {
    let tool = provider([Reply::status(200)]).await;
    let mut server = Server::start(&one_backend(&tool), &[]).await;
    for (retries, calls) in [("0", 1), ("1", 1), ("0", 2)] {
        send(pay(&server, "x-belay-run", "1").header(RETRIES, retries)).await;
        assert_eq!(tool.calls(), calls);
        server = server.crash_and_restart().await.unwrap_or_else(|it| panic!("{}", it.0));
    }
}
