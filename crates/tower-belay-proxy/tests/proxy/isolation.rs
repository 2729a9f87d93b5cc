//! One client, one large request or a log that nobody reads is nobody else's problem.

use futures_util::future::join_all;

use crate::server::{answer, provider};
use crate::*;

const ANN: &str = TOKEN;
const BOT: &str = SPARE_KEY;

fn team(slow: &Provider, idle: &Provider, more: &str) -> String {
    format!(
        "client_tokens_env = ['MAIN_KEY']
        backends = {{ slow.url = '{}', idle = {{ url = '{}', pass_headers = ['X-Team-*'] }} }}
        routes = {{ slow.backends = ['slow'], idle.backends = ['idle'] }}
        tools.idle.backends = ['idle']
        clients.ann.token_env = 'TOKEN'
        clients.bot.token_env = 'SPARE_KEY'\n{more}",
        slow.url("/v1"),
        idle.url("/v1")
    )
}

#[tokio::test]
async fn a_flood_leaves_the_others_their_share_of_requests_and_of_bytes() {
    for (limit, bytes) in [("max_requests = 12", 1), ("max_buffered_bytes = 1200000", 100_000)] {
        let (slow, idle) =
            (provider([Reply::hang()]).await, provider([answer().after(ms(100))]).await);
        let proxy = Server::start(&team(&slow, &idle, &format!("limits.{limit}")), &[]).await;
        let ask = |route, token| {
            let request = json!({ "model": route, "input": "x".repeat(bytes) });
            send(proxy.request("POST", "/v1/chat/completions").bearer_auth(token).json(&request))
        };
        let mut flood = tokio::task::JoinSet::from_iter((0..30).map(|_| ask("slow", BOT)));
        let refusal = body(flood.join_next().await.unwrap().unwrap()).await;
        assert!(refusal.contains(&format!("limits.{}", &limit[..12])), "{refusal}");
        assert!(
            join_all((0..3).map(|_| ask("idle", ANN))).await.iter().all(|it| it.status() == 200)
        );
    }
}

#[tokio::test]
async fn a_client_sees_only_its_own_spending_and_an_operator_sees_every_clients() {
    let (slow, idle) = (
        provider([Reply::chat_error(400, "bad", "a private error")]).await,
        provider([answer()]).await,
    );
    let numbers = Vec::from_iter((0..250).map(|it| format!("C{it}")));
    let many: String = numbers
        .iter()
        .map(|it| format!("clients.{it} = {{ token_env = '{it}', max_calls = 9 }}\n"))
        .collect();
    let variables = Vec::from_iter(numbers.iter().map(|it| (&**it, &**it)));
    let proxy = Server::start_with(&team(&slow, &idle, &many), &variables, &[]).await;
    for (route, token) in [("idle", ANN), ("idle", BOT), ("slow", BOT)] {
        send(proxy.chat(route, false).bearer_auth(token)).await;
    }
    for path in ["/status", "/status.json", "/metrics"] {
        let page = body(send(proxy.request("GET", path).bearer_auth(ANN)).await).await;
        assert!(
            page.contains("client/ann")
                && !["client/bot", "overall", "private"].iter().any(|it| page.contains(it)),
            "{page}"
        );
        let page = body(send(proxy.request("GET", path).bearer_auth(MAIN_KEY)).await).await;
        assert!(
            page.contains("client/bot")
                && numbers.iter().all(|it| page.contains(&format!("client/{it}")))
        );
    }
}

#[tokio::test]
async fn only_known_and_named_headers_reach_a_backend() {
    let idle = provider([answer()]).await;
    let proxy = Server::start(&team(&idle, &idle, ""), &[]).await;
    let private = [
        "x-forwarded-email",
        "cf-access-jwt-assertion",
        "x-amzn-oidc-data",
        "anthropic-workspace-id",
    ];
    for (request, known) in [
        (proxy.chat("idle", false), "anthropic-beta"),
        (proxy.request("GET", "/tools/idle"), "if-match"),
    ] {
        let passing = [known, "x-team-name"];
        send(
            private
                .iter()
                .chain(&passing)
                .fold(request, |it, name| it.header(*name, "1"))
                .bearer_auth(ANN),
        )
        .await;
        let sent = idle.requests().pop().unwrap();
        assert!(passing.iter().all(|it| sent.headers().contains_key(*it)));
        assert!(!private.iter().any(|it| sent.headers().contains_key(*it)));
    }
}

#[tokio::test]
async fn a_head_is_refused_once_it_is_too_large_and_a_body_may_be_as_large_as_anthropic_takes() {
    let proxy = Proxy::start(vec![answer()], vec![answer()]).await;
    let refusal = proxy.raw(&format!("GET /healthz HTTP/1.1\r\nx: {}", "x".repeat(40_000))).await;
    assert!(refusal.starts_with("HTTP/1.1 431"), "{refusal}");
    let request = json!({ "model": "live", "input": "x".repeat(9_000_000) });
    assert_eq!(send(proxy.post("/v1/embeddings", &request)).await.status(), 200);
}

#[cfg(unix)]
#[tokio::test]
async fn with_both_outputs_in_a_full_pipe_a_warning_holds_up_nothing() {
    use std::io::BufRead;

    let (backend, (reader, writer)) =
        (provider([Reply::status(500)]).await, std::io::pipe().unwrap());
    let config = format!(
        "listen = '127.0.0.1:0'\naccess_log = true\nbackends.a = {{ url = '{}', attempts = 1 }}\nroutes.r.backends = ['a']",
        backend.url("/v1")
    );
    let (mut command, _folder) = belay("serve", config);
    let _child = command.stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
    let mut lines = std::io::BufReader::new(reader).lines();
    let url = format!("http://{}", lines.next().unwrap().unwrap().split_once("http://").unwrap().1);
    let client = reqwest::Client::builder().timeout(ms(20_000)).build().unwrap();
    for _ in 0..400 {
        send(client.get(format!("{url}/{}", "x".repeat(200)))).await;
    }
    for _ in 0..10 {
        send(client.post(format!("{url}/v1/chat/completions")).json(&json!({ "model": "r" })))
            .await;
        assert_eq!(send(client.get(format!("{url}/healthz"))).await.status(), 200);
    }
}
