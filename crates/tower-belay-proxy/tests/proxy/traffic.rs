//! Pools, hedging and limits on a backend's load.

use crate::*;

fn source(response: &reqwest::Response) -> &str {
    response.headers()["x-belay-source"].to_str().expect("ASCII")
}

#[tokio::test]
async fn a_list_of_keys_is_a_pool_whose_members_stand_in_at_full_quality() {
    let llm =
        Provider::from_fn(|request| match request.headers()["authorization"].to_str().unwrap() {
            key if key.ends_with(MAIN_KEY) => Reply::chat_error(401, "invalid_api_key", "Expired."),
            _ => Reply::chat("Oslo."),
        });
    let llm = llm.await.unwrap();
    let tables = format!(
        r#"backends.keys = {{ url = "{0}", model = "big", api_key_env = ["MAIN_KEY", "SPARE_KEY"] }}
        backends.third = {{ url = "{0}", model = "big", api_key_env = "TOKEN" }}
        pools.all.backends = ["keys", "third"]
        routes.pooled.backends = ["all"]"#,
        llm.url("/v1")
    );
    let proxy = Proxy::with("", &tables, vec![Reply::hang()], vec![Reply::hang()]).await;
    let mut homes = std::collections::BTreeMap::new();
    for run in (0..12).chain(0..12) {
        let response = send(proxy.chat("pooled", false).header("x-belay-run", run)).await;
        assert_eq!(response.headers()["x-belay-quality"], "full");
        assert_eq!(homes.entry(run).or_insert(source(&response).to_owned()), source(&response));
    }
    assert_eq!(
        std::collections::BTreeSet::from_iter(homes.values()),
        [&"keys#2".into(), &"third".into()].into()
    );
    assert_eq!(llm.calls(), 25);
    assert!(body(send(proxy.get("/status")).await).await.contains("keys#1 needs an operator"));
}

#[tokio::test]
async fn a_slow_backend_is_hedged_and_a_full_one_queues_and_both_show() {
    let slow = Provider::new([Reply::chat_stream().text("Oslo").then_hang()]).await.unwrap();
    let tables = format!(
        r#"routes.hedged = {{ backends = ["main", "spare"], hedge_after = "50ms" }}
        backends.one = {{ url = "{}", max_concurrent = 1, max_queue = 1, idle_timeout = "1m" }}
        routes.narrow.backends = ["one"]"#,
        slow.url("/v1")
    );
    let proxy = Proxy::with("", &tables, vec![Reply::hang()], vec![Reply::chat("Oslo.")]).await;
    assert_eq!(source(&send(proxy.chat("hedged", false)).await), "spare");

    let _stream = send(proxy.chat("narrow", true)).await;
    let [first, second] = [(); 2].map(|()| tokio::spawn(send(proxy.chat("narrow", true))));
    let refused = tokio::select!(it = first => it, it = second => it).unwrap();
    assert!(refused.status() == 503 && refused.headers().contains_key("retry-after"));
    let metrics = body(send(proxy.get("/metrics")).await).await;
    for line in [
        r#"belay_hedges_total{tool="hedged",backend="spare"} 1"#,
        r#"belay_queued{tool="narrow",backend="one"} 1"#,
        r#"belay_held_back_total{tool="narrow",backend="one"} 1"#,
    ] {
        assert!(metrics.contains(line), "no {line} in {metrics}");
    }
    assert!(body(send(proxy.get("/status")).await).await.contains("1 waiting"));
}

#[tokio::test]
async fn a_bad_setting_is_refused_by_name() {
    for (lines, words) in [
        ("backends.a.max_concurrent = 0", "backends.a.max_concurrent"),
        ("backends.a.requests_per_minute = -1", "backends.a.requests_per_minute"),
        ("backends.a.api_key_env = []", "backends.a.api_key_env"),
        ("routes.r.hedge_after = 2", r#"routes.r.hedge_after: must be "auto""#),
        ("backends.a.speaks = 'chat'", "backends.a.speaks: must be a list"),
        ("backends.a.refuses = ['top_p']", "say what it speaks"),
        ("backends.a.api_key_file = 'sk-marker'", "backends.a.api_key_file: cannot be read"),
        ("routes.r.resume_prompt = 'Go on.'", "routes.r.resume_prompt"),
        ("routes.r.also_on = ['filter']", "line 3: routes.r.also_on[0]: unknown variant `filter`"),
        (
            "[routes.gpt-4.1]\nbackends = ['a']",
            r#"line 3: this route's name needs quotes: write [routes."gpt-4.1"]"#,
        ),
        ("[routes.claude-*]", r#"write [routes."claude-*"]"#),
        ("routes.s.backends = [“a”]", "line 3: it has curly quotes"),
        ("routes.s.backends\u{a0}= ['a']", "line 3: it has a non-breaking space"),
        (
            "clients.c = { token_env = 'TOKEN', routes = ['s'] }",
            "clients.c.routes: there is no route",
        ),
        (
            "clients = { c.token_env = 'TOKEN', d.token_env = 'TOKEN' }",
            "clients.d.token_env: another client",
        ),
        ("pools.p.backends = []", "pools.p.backends: is empty"),
        ("pools.p.backends = ['b']", r#"pools.p.backends: there is no backend "b""#),
        ("pools.a.backends = ['a']", "pools.a: a backend has this name too"),
        ("pools.p.backends = ['p']", "a pool cannot hold a pool"),
        (
            "backends.a.tokens_per_minute = 9\ntools.t.backends = ['a']",
            "backends.a.tokens_per_minute",
        ),
    ] {
        let config =
            format!("backends.a.url = 'http://127.0.0.1:1'\nroutes.r.backends = ['a']\n{lines}");
        let (mut command, _folder) = belay("check", config);
        let said = String::from_utf8(command.output().await.unwrap().stderr).unwrap();
        assert!(said.contains(words), "{lines}: {said}");
    }
}
