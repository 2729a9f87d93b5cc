//! An idempotency key stays its client's own, and with the backend that may have acted on it.

use crate::server::provider;
use crate::tools::{CLIENTS, leave_once_throttled, one_backend, pay};
use crate::*;

#[tokio::test]
async fn two_clients_equal_keys_do_not_meet_at_the_backend() {
    let headers = [
        "idempotency-key",
        "x-idempotency-key",
        "paypal-request-id",
        "idempotencykey",
        "idempotency-token",
    ];
    for clients in [CLIENTS, "client_tokens_env = ['TOKEN', 'SPARE_KEY']"] {
        let proxy = Proxy::with(clients, "", vec![Reply::status(200)], vec![streamed()]).await;
        for token in [TOKEN, SPARE_KEY, TOKEN] {
            let request = proxy.post("/tools/site/pay", &json!({})).bearer_auth(token);
            send(headers.iter().fold(request, |it, name| it.header(*name, "1"))).await;
        }
        for name in headers {
            let keys =
                Vec::from_iter(proxy.main.requests().iter().map(|it| it.headers()[name].clone()));
            assert!(keys[0] != keys[1] && keys[0] == keys[2], "{name}: {keys:?}");
        }
    }
}

#[tokio::test]
async fn a_tokens_keys_stay_the_same_when_other_tokens_come_and_go() {
    let mut keys = Vec::new();
    for tokens in ["['TOKEN']", "['TOKEN', 'SPARE_KEY']", "['SPARE_KEY', 'TOKEN']"] {
        let clients = format!("client_tokens_env = {tokens}");
        let proxy = Proxy::with(&clients, "", vec![Reply::status(200)], vec![streamed()]).await;
        let request = proxy.post("/tools/site/pay", &json!({})).bearer_auth(TOKEN);
        send(request.header("idempotency-key", "1")).await;
        keys.push(proxy.main.requests()[0].headers()["idempotency-key"].clone());
    }
    assert!(keys[0] == keys[1] && keys[1] == keys[2], "{keys:?}");
}

/// Two backends of one tool, as a primary and a backup or as a pool.
async fn two_backends(first: &Provider, second: &Provider, is_pool: bool) -> Server {
    let chain = if is_pool { "['both']\npools.both.backends = ['a', 'b']" } else { "['a', 'b']" };
    let config = format!(
        "budget.state_file = 'state'\ndefaults.attempts = 1
        backends.a.url = '{}'\nbackends.b.url = '{}'\ntools.t.backends = {chain}",
        first.url("/"),
        second.url("/"),
    );
    Server::start(&config, &[]).await
}

#[tokio::test]
async fn a_key_stays_with_the_backend_that_may_have_acted_on_it_even_after_a_crash() {
    for (is_pool, header) in
        [(false, "idempotency-key"), (true, "idempotency-key"), (false, "x-idempotency-key")]
    {
        let (a, b) = (provider([Reply::hang_up()]).await, provider([Reply::hang_up()]).await);
        let mut server = two_backends(&a, &b, is_pool).await;
        assert_eq!(send(pay(&server, header, "1")).await.headers()["x-belay-in-doubt"], "true");
        let (home, other) = if a.calls() == 1 { (&a, &b) } else { (&b, &a) };
        home.switch_to([Reply::status(429)]);
        other.switch_to([Reply::status(200)]);
        for _ in 0..2 {
            assert_eq!(send(pay(&server, header, "1")).await.status(), 429);
            server = server.crash_and_restart().await.unwrap_or_else(|it| panic!("{}", it.0));
        }
        home.switch_to([Reply::status(201)]);
        assert_eq!(send(pay(&server, header, "1")).await.status(), 201);
        assert_eq!((home.calls(), other.calls()), (4, 0));
        assert_eq!(home.requests()[3].headers()[header], "1");
    }
}

#[tokio::test]
async fn a_key_stays_with_a_backup_that_answered_or_was_left_and_is_free_if_nobody_acted() {
    let refusals = std::iter::repeat_n(Reply::status(401), 3);
    let a = provider(refusals.chain([Reply::status(200)])).await;
    let b =
        provider([Reply::status(401), Reply::status(201), Reply::hang(), Reply::status(201)]).await;
    let server = two_backends(&a, &b, false).await;
    let pay = |key| pay(&server, "idempotency-key", key);
    assert_eq!(send(pay("refused")).await.status(), 401);
    assert_eq!(send(pay("answered")).await.status(), 201);
    tokio::select! {
        _ = pay("left").send() => panic!("it was answered"),
        () = eventually(|| b.calls() == 3) => {}
    }
    for (key, status) in [("answered", 201), ("left", 201), ("refused", 200)] {
        assert_eq!(send(pay(key)).await.status(), status, "{key}");
    }
}

#[tokio::test]
async fn a_key_follows_its_backend_through_a_reload_and_is_in_doubt_once_that_has_gone() {
    let a = provider([Reply::hang_up(), Reply::status(201)]).await;
    let b = provider([Reply::status(200)]).await;
    let mut server = two_backends(&a, &b, false).await;
    let delete = |server: &Server, tool: &str| {
        send(server.request("DELETE", &format!("/tools/{tool}/1")).header("idempotency-key", "1"))
    };
    assert_eq!(delete(&server, "t").await.headers()["x-belay-in-doubt"], "true");
    let rest = format!(
        "budget.state_file = 'state'\nbackends.renamed.url = '{}'\nbackends.b.url = '{}'
        tools.other.backends = ['b']",
        a.url("/"),
        b.url("/")
    );
    let with_both = format!("{rest}\ntools.t.backends = ['b', 'renamed']");
    server.reload(&with_both).await;
    assert_eq!(delete(&server, "t").await.status(), 201);
    server.reload(&format!("{rest}\ntools.t.backends = ['b']")).await;
    assert!(body(delete(&server, "t").await).await.contains("no longer a backend"));
    a.kill().await;
    server.reload(&with_both).await;
    assert_eq!(
        (delete(&server, "t").await.headers()["x-belay-in-doubt"].as_bytes(), b.calls()),
        (&b"true"[..], 0)
    );
    assert_eq!(delete(&server, "other").await.status(), 200);
}

#[tokio::test]
async fn a_key_whose_client_left_between_attempts_stays_only_where_it_may_have_run() {
    let throttled = || Reply::status(429).header("retry-after", "15");
    for (first, backups_calls) in [(throttled(), 1), (Reply::hang_up(), 0)] {
        let (a, b) = (provider([first, throttled()]).await, provider([Reply::status(200)]).await);
        let config = format!(
            "backends.a.url = '{}'\nbackends.b.url = '{}'\ntools.t.backends = ['a', 'b']",
            a.url("/"),
            b.url("/"),
        );
        let top = "access_log = true\ndefaults.max_wait_with_backup = '1m'";
        let mut server = Server::start(&format!("{top}\n{config}"), &[]).await;
        let request = pay(&server, "idempotency-key", "1");
        leave_once_throttled(&mut server, request).await;
        a.switch_to([Reply::status(404)]);
        send(pay(&server, "idempotency-key", "1")).await;
        assert_eq!(b.calls(), backups_calls);
    }
}

#[tokio::test]
async fn a_once_tools_key_is_refused_while_it_is_under_way_and_after_it_has_succeeded() {
    let tool = provider([Reply::hang(), Reply::status(200)]).await;
    let server =
        Server::start(&format!("{}\ntools.t.effect = 'once'", one_backend(&tool)), &[]).await;
    let _waiting = tokio::spawn(pay(&server, "idempotency-key", "1").send());
    eventually(|| tool.calls() == 1).await;
    for (key, run, status, calls) in [
        ("1", None, 500, 1),
        ("1", Some("a"), 500, 1),
        ("2", Some("a"), 200, 2),
        ("2", Some("a"), 500, 2),
        ("2", None, 500, 2),
        ("3", Some("a"), 200, 3),
    ] {
        let request = pay(&server, "idempotency-key", key);
        let response =
            send(run.into_iter().fold(request, |it, run| it.header("x-belay-run", run))).await;
        assert_eq!((response.status().as_u16(), tool.calls()), (status, calls));
    }
}

#[tokio::test]
async fn a_key_whose_request_was_refused_for_its_run_is_still_new() {
    let tool = provider([Reply::hang_up(), Reply::status(200)]).await;
    let server =
        Server::start(&format!("{}\ntools.t.effect = 'once'", one_backend(&tool)), &[]).await;
    for (key, run, calls) in [("1", "a", 1), ("2", "a", 1), ("1", "b", 1), ("2", "b", 2)] {
        send(pay(&server, "idempotency-key", key).header("x-belay-run", run)).await;
        assert_eq!(tool.calls(), calls, "{key} {run}");
    }
}

#[tokio::test]
async fn a_put_with_a_key_of_any_name_goes_to_no_backup_once_it_may_have_run() {
    for (header, backups_calls) in [("x-idempotency-key", 0), ("paypal-request-id", 0), ("x-id", 2)]
    {
        let (a, b) = (provider([Reply::hang_up()]).await, provider([Reply::status(200)]).await);
        let server = two_backends(&a, &b, false).await;
        for _ in 0..2 {
            send(server.request("PUT", "/tools/t/1").header(header, "1")).await;
        }
        assert_eq!(b.calls(), backups_calls, "{header}");
    }
}
