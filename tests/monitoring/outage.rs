//! Over real HTTP: the backends, the receivers and the scrape.

use crate::*;

const KEY: &str = "sk-marker-0123456789";
const HOOK: &str = "hook-marker-0123456789";
const MARKUP: &str =
    "<!channel> <at user_id=\"all\"></at> <@all> <script>alert(1)</script> & [a](b)";

fn quick() -> RetryPolicy {
    let millisecond = Duration::from_millis(1);
    RetryPolicy::builder()
        .backoff(Backoff::exponential(millisecond, millisecond))
        .build()
        .expect("valid")
}

async fn provider(replies: impl IntoIterator<Item = Reply>) -> Provider {
    Provider::new(replies).await.expect("a free port")
}

fn bodies(receiver: &Provider) -> Vec<Value> {
    receiver.requests().iter().map(|it| serde_json::from_slice(it.body()).expect("JSON")).collect()
}

fn secret_url(receiver: &Provider) -> String {
    receiver.url(&format!("/hook/{HOOK}?key={HOOK}"))
}

#[tokio::test]
async fn an_outage_and_its_recovery() {
    let (lines, _guard) = log(tracing::Level::TRACE, FmtSpan::CLOSE);
    let generic = provider([Reply::status(204)]).await;
    let slack = provider([Reply::status(200).body("ok")]).await;
    let throttled = Reply::json(200, &json!({ "code": 11232, "msg": "slow down" }));
    let feishu = provider([throttled, Reply::json(200, &json!({ "code": 0 }))]).await;
    let wecom = provider([Reply::json(200, &json!({ "errcode": 0, "errmsg": "ok" }))]).await;
    let monitor = (Monitor::builder().prometheus().delivery(Effect::Once, quick()))
        .receiver(Webhook::new(&secret_url(&generic)).unwrap())
        .receiver(Webhook::slack(&secret_url(&slack)).unwrap())
        .receiver(Webhook::feishu(&secret_url(&feishu), Some("secret")).unwrap())
        .receiver(Webhook::wecom(&secret_url(&wecom)).unwrap());
    let monitor = monitor.start().unwrap();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let base = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, monitor.router::<()>()).into_future());
    let scrape =
        async |path| reqwest::get(format!("{base}{path}")).await.unwrap().text().await.unwrap();

    let (primary, backup) =
        (provider([Reply::chat("Oslo.")]).await, provider([Reply::chat("Oslo.")]).await);
    let upstream = |name, host: &Provider| {
        let breaker = BreakerPolicy::builder().cooldown(secs(2)).build().unwrap();
        let endpoint =
            Endpoint::new(&host.url(&format!("/v1?key={KEY}"))).unwrap().bearer(KEY).unwrap();
        let upstream = Upstream::new(name, Dialect::openai())
            .endpoint(endpoint)
            .events(monitor.events("chat"));
        upstream.stack(|stack| stack.retry(quick()).breaker(breaker))
    };
    let http = Reqwest::new().unwrap();
    let layer =
        ClientLayer::new(upstream("main", &primary)).then(upstream("spare", &backup), http.clone());
    let (chat, run) = (
        layer.layer(http).json("/chat/completions"),
        Run::builder().max_tokens(90_000).build().unwrap(),
    );
    monitor.watch("today", run.budget());
    let ask = async |times| {
        for _ in 0..times {
            run.scope(chat.post(&json!({}))).await.unwrap();
        }
    };

    ask(4).await;
    primary.switch_to([Reply::chat_error(500, "oops", &format!("{MARKUP} {KEY}"))]);
    ask(4).await;
    let (metrics, page, status) =
        (scrape("/metrics").await, scrape("/status").await, scrape("/status.json").await);
    for (series, value) in [
        (r#"belay_calls_total{tool="chat",outcome="primary"}"#, 4.0),
        (r#"belay_calls_total{tool="chat",outcome="fallback"}"#, 4.0),
        (r#"belay_fallbacks_total{tool="chat",source="spare"}"#, 4.0),
        (r#"belay_failure_ratio{tool="chat",view="unprotected"}"#, 0.5),
        (r#"belay_failure_ratio{tool="chat",view="caller"}"#, 0.0),
        (r#"belay_attempts_total{tool="chat",backend="main",outcome="turned_away"}"#, 2.0),
        (r#"belay_failures_total{tool="chat",backend="main",kind="server_error"}"#, 5.0),
        (r#"belay_breaker_state{tool="chat",backend="main"}"#, 2.0),
        (r#"belay_call_duration_seconds_count{tool="chat"}"#, 8.0),
        (r#"belay_attempt_duration_seconds_bucket{tool="chat",backend="main",le="+Inf"}"#, 9.0),
        (r#"belay_tokens_total{tool="chat",backend="spare",direction="output"}"#, 40.0),
        (r#"belay_budget_limit{budget="today",resource="tokens"}"#, 90_000.0),
    ] {
        assert_eq!(metric(&metrics, series), value, "{series}");
    }
    assert!(
        page.contains("1 incident") && page.contains("&lt;script&gt;") && !page.contains("<script")
    );
    assert_eq!(
        serde_json::from_str::<Value>(&status).unwrap()["incidents"][0]["answering"],
        "spare"
    );

    primary.switch_to([Reply::chat("Oslo.")]);
    sleep(secs(2)).await;
    ask(2).await;
    assert!(monitor.shutdown(PATIENCE).await);
    assert_eq!(
        metric(&scrape("/metrics").await, r#"belay_breaker_state{tool="chat",backend="main"}"#),
        0.0
    );

    let [generic, slack, feishu, wecom] =
        [generic, slack, feishu, wecom].map(|receiver| bodies(&receiver));
    assert_eq!([generic.len(), slack.len(), feishu.len(), wecom.len()], [2, 2, 3, 2]);
    assert_eq!(
        [&generic[0]["kind"], &generic[1]["kind"], &generic[0]["incident"]["backend"]],
        ["alert", "recovery", "main"]
    );
    assert_eq!(generic[0]["incident"]["id"], generic[1]["incident"]["id"]);
    assert_eq!([&feishu[1]["msg_type"], &wecom[0]["msgtype"]], ["text", "text"]);
    assert!(
        feishu[1]["timestamp"].is_string()
            && feishu[1]["sign"].is_string()
            && slack[0]["mrkdwn"] == false
    );
    for alert in [&slack[0]["text"], &feishu[1]["content"]["text"], &wecom[0]["text"]["content"]] {
        let text = alert.as_str().unwrap();
        assert!(
            text.contains("the breaker of main opened")
                && text.contains("Since 2")
                && text.contains("instead: spare")
        );
        assert!(text.contains("script") && !text.contains('<') && !text.contains("@all"), "{text}");
    }
    let ours =
        lines.all().into_iter().filter(|line| line.contains("tower_belay")).collect::<String>();
    let everything = format!("{metrics}{page}{status}{generic:?}{slack:?}{ours}");
    assert!(ours.contains("[redacted]") && !everything.contains(KEY) && !everything.contains(HOOK));
}

#[tokio::test]
async fn a_failed_post_is_counted_without_its_url_and_is_not_repeated_if_it_may_have_arrived() {
    let echo = Reply::status(404).body(format!("Cannot POST /hook/{HOOK}"));
    let bad_key = Reply::json(200, &json!({ "errcode": 93000, "errmsg": "bad key" }));
    for (reply, kind) in
        [(echo, Kind::NotFound), (bad_key, Kind::Auth), (Reply::hang_up(), Kind::Unreachable)]
    {
        let receiver = provider([reply]).await;
        let webhook = Webhook::wecom(&secret_url(&receiver)).unwrap();
        let monitor = Monitor::builder().receiver(webhook.clone()).start().unwrap();
        let failure = monitor.post(Notice::message("长".repeat(1_000))).await.unwrap_err();

        assert_eq!((failure.kind(), receiver.calls()), (kind, 1));
        assert!(!format!("{failure:#} {failure:?} {webhook:?}").contains(HOOK));
        assert_eq!(bodies(&receiver)[0]["text"]["content"], "长".repeat(681) + "…");
    }
}
