//! A route's settings for rescuing a conversation, and how their work is labelled.

use crate::server::{answer, provider};
use crate::*;

#[tokio::test]
async fn a_repair_a_flaw_and_a_cached_answer_are_named_in_the_headers_the_log_and_the_metrics() {
    let main = provider([Reply::chat(""), answer(), answer(), Reply::status(401)]).await;
    let config = format!(
        "access_log = true\nbackends.a.url = '{}'\nroutes.plain.backends = ['a']\n\
         routes.smart = {{ backends = ['a'], repair = true, unstick = true, max_repeats = 3, last_good = '1h', default_answer = 'Later.' }}",
        main.url("/v1")
    );
    let mut server = Server::start(&config, &[]).await;
    let ask = |server: &Server, model, format| {
        let turns = json!([{ "role": "user", "content": "Hi." }]);
        let body =
            json!({ "model": model, "messages": turns, "response_format": { "type": format } });
        send(server.request("POST", "/v1/chat/completions").json(&body))
    };
    assert_eq!(ask(&server, "smart", "text").await.headers()["x-belay-repaired"], "reply");
    assert_eq!(server.logged().await["repaired"], json!(["reply"]));
    assert_eq!(ask(&server, "plain", "json_object").await.headers()["x-belay-flaw"], "malformed");
    assert_eq!(server.logged().await["flaw"], "malformed");

    server.reload(&config).await;
    let cached = ask(&server, "smart", "text").await;
    assert!(
        cached.headers()["x-belay-source"] == "cache"
            && cached.headers().contains_key("x-belay-age")
    );
    let metrics = body(send(server.request("GET", "/metrics")).await).await;
    for line in [
        r#"belay_repairs_total{tool="smart",change="reply"} 1"#,
        r#"belay_flaws_total{tool="plain",kind="malformed"} 1"#,
    ] {
        assert!(metrics.contains(line), "{line}");
    }
    assert!(!metrics.contains(r#"belay_calls_total{tool="smart",outcome="failed"}"#));
}
