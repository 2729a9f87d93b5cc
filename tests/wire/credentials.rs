use tower_belay::Kind;

use crate::*;

const MARKER: &str = "sk-marker-0123456789";

#[tokio::test]
async fn each_backend_gets_only_its_own_credentials() {
    let (primary, backup) =
        (provider([Reply::status(500)]).await, provider([Reply::chat("Oslo.")]).await);
    let first = endpoint(&primary).bearer("first-key").unwrap();
    let second = endpoint(&backup).header("x-api-key", "second-key").unwrap();
    let client =
        chain([model("a", &primary).endpoint(first), model("b", &backup).endpoint(second)]);

    let request = Request::post(format!("/chat/completions?key={MARKER}&alt=sse"))
        .header("authorization", format!("Bearer {MARKER}"))
        .header("cookie", MARKER);
    client.send(request.body(Body::from("{}")).unwrap()).await.unwrap();

    let [first, second] = [primary, backup].map(|provider| format!("{:?}", provider.requests()));
    assert!(
        first.contains("first-key") && !first.contains("second-key") && !first.contains(MARKER)
    );
    assert!(
        second.contains("second-key") && !second.contains("first-key") && !second.contains(MARKER)
    );
    assert!(second.contains("/v1/chat/completions?alt=sse"));
}

#[tokio::test]
async fn a_tool_keeps_its_ordinary_parameters_and_gets_none_of_the_callers_keys() {
    let host = provider([Reply::status(200)]).await;
    let request = get(&format!("/row?key=7&api_key={MARKER}&ACCESS_TOKEN={MARKER}"));
    chain([web().endpoint(endpoint(&host))]).send(request).await.unwrap();
    assert_eq!(host.requests()[0].uri().query(), Some("key=7"));
}

#[test]
fn a_transport_does_not_print_its_default_headers() {
    let key = [(http::header::AUTHORIZATION, MARKER.parse().unwrap())];
    let builder = reqwest::Client::builder().default_headers(key.into_iter().collect());
    assert!(!format!("{:?}", Reqwest::from_builder(builder).unwrap()).contains(MARKER));
}

#[tokio::test]
async fn a_failure_holds_no_key_even_when_the_server_echoes_it() {
    let echo = Reply::chat_error(401, "invalid_api_key", &format!("Bad key: {MARKER}"))
        .header("x-echo", MARKER);
    let in_stream =
        Reply::chat_stream().body(format!("data: {{\"error\":{{\"message\":\"{MARKER}\"}}}}\n\n"));
    let hosts =
        [provider([echo]).await, provider([in_stream]).await, provider([Reply::hang_up()]).await];
    let (_socket, refused) = refusing();

    for url in hosts.iter().map(|host| host.url("")).chain([refused]) {
        let in_query = Request::post(format!("{url}/?key={MARKER}"));
        let in_header = Request::post(&url).header("authorization", format!("Bearer {MARKER}"));
        for request in [in_query, in_header] {
            let client = chain([Upstream::new("m", Dialect::openai()).stack(quick)]);
            let failure = client.send(request.body(Body::default()).unwrap()).await.unwrap_err();
            let reply = tower_belay_http::Reply::of(&failure).map(|it| (it.headers(), it.body()));
            let everything = format!("{failure:#} {failure:?} {reply:?} {client:?}");
            assert!(!everything.contains(MARKER), "{everything}");
        }
    }
}

#[tokio::test]
async fn a_path_cannot_climb_out_of_the_base_url() {
    let host = provider([Reply::status(200)]).await;
    let client = chain([web().endpoint(endpoint(&host))]);
    for path in
        ["/../admin", "/a/%2E%2e/%2e./admin", "/..%2fadmin", "/..;/admin", "/a\\..\\..\\admin"]
    {
        assert_eq!(
            client.send(get(path)).await.unwrap_err().kind(),
            Kind::InvalidRequest,
            "{path}"
        );
    }
    assert_eq!(host.calls(), 0);
}

#[tokio::test]
async fn a_redirect_is_not_followed_with_the_key() {
    let elsewhere = provider([Reply::chat("Oslo.")]).await;
    let moved = provider([Reply::status(307).header("location", &elsewhere.url("/"))]).await;
    assert_eq!(
        chain([model("m", &moved)]).send(chat(false)).await.unwrap_err().kind(),
        Kind::NotFound
    );
    assert_eq!(elsewhere.calls(), 0);
}

#[tokio::test]
async fn an_expired_key_is_fetched_again_once_for_all_callers_before_the_backup_is_asked() {
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    let expired = || Reply::chat_error(401, "invalid_api_key", "Expired.").after(ms(50));
    let main =
        provider([vec![expired(); 5], vec![Reply::chat("Oslo."); 5], vec![expired()]].concat())
            .await;
    let (spare, fetches) =
        (provider([Reply::chat("Bergen.")]).await, std::sync::Arc::new(AtomicU32::new(0)));
    let count = fetches.clone();
    let fetch = move || {
        std::future::ready(Ok::<_, Failure>(format!("key-{}", count.fetch_add(1, Relaxed).min(1))))
    };
    let renewing = model("main", &main).endpoint(endpoint(&main).model("main").bearer_from(fetch));
    let client = chain([renewing, model("spare", &spare)]);

    let answers =
        futures_util::future::try_join_all((0..5).map(|_| client.send(chat(false)))).await.unwrap();
    assert!(answers.iter().all(|it| source(it) == "main") && fetches.load(Relaxed) == 2);
    assert!(main.requests()[5..].iter().all(|it| it.headers()["authorization"] == "Bearer key-1"));
    assert_eq!((source(&client.send(chat(false)).await.unwrap()), main.calls()), ("spare", 11));
}

#[tokio::test]
async fn a_key_goes_in_the_header_that_its_provider_wants() {
    let gemini = [tower_belay_http::ModelApi::Gemini];
    for (dialect, speaks, path, header) in [
        (Dialect::openai(), &[][..], "/v1/chat/completions", "authorization"),
        (Dialect::anthropic(), &[], "/v1/messages", "x-api-key"),
        (Dialect::azure(), &[], "/v1/chat/completions", "api-key"),
        (Dialect::gemini(), &gemini, "/v1/models/a:generateContent", "x-goog-api-key"),
        (Dialect::vertex(), &gemini, "/v1/models/a:generateContent", "authorization"),
    ] {
        let backend = provider([Reply::status(400)]).await;
        let plain = endpoint(&backend).speaks(speaks.iter().copied());
        let fetched = plain.clone().key_from(async || Ok::<_, Failure>("key-123456".to_owned()));
        for endpoint in [plain.key("key-123456").unwrap(), fetched] {
            let client = chain([Upstream::new("model", dialect.clone()).endpoint(endpoint)]);
            client.send(post(path, "{}")).await.unwrap_err();
        }
        let requests = backend.requests();
        let headers = requests.iter().flat_map(|it| it.headers());
        let with_key = headers.filter(|(_, value)| value.as_bytes().ends_with(b"key-123456"));
        assert_eq!(Vec::from_iter(with_key.map(|(name, _)| name)), [header; 2]);
    }
}

#[tokio::test]
async fn a_secret_in_the_url_is_in_no_failure_whose_server_echoes_it() {
    for (base, echo, secret) in [
        ("/bot12:AAHdqTcv-CH1vGWJxfSeof", "Cannot POST /bot12:AAHdqTcv-CH1vGWJxfSeof/7", "AAHdq"),
        (
            "/services/T0/B0/kQxWpLmZrTyUaBcD",
            r"no \\/services\\/T0\\/B0\\/kQxWpLmZrTyUaBcD",
            "kQxW",
        ),
        ("/h/1b9d6bcd-bbfd-4b2d-9b5d-ab8dfbbd4bed", "1b9d6bcd-bbfd-4b2d-9b5d-ab8dfbbd4bed", "1b9d"),
        ("/hook/a_wVUONdsS_SNenpiKMZyg", "no hook a_wVUONdsS_SNenpiKMZyg", "SNenp"),
        ("/bot123456789:ab-cd", "Cannot POST /bot123456789:ab-cd/7", "ab-cd"),
        ("/catch/123456/bq3x9z/", "Cannot POST /catch/123456/bq3x9z/7", "bq3x9z"),
        ("/run?code=0123456789abcdef", "bad code 0123456789abcdef", "abcdef"),
        ("/run?sig=ab%2Bcd%2Fef1", "bad signature ab+cd/ef1", "ef1"),
    ] {
        let host = provider([Reply::chat_error(401, "no", &format!("{echo} for {MARKER}"))]).await;
        let client = chain([web().endpoint(Endpoint::new(&host.url(base)).unwrap())]);
        let failure = client.send(get(&format!("/{MARKER}"))).await.unwrap_err();
        let reply = tower_belay_http::Reply::of(&failure).unwrap().body();
        let everything = format!("{failure:#} {failure:?} {reply:?}");
        assert!(!everything.contains(secret), "{everything}");
        assert!(format!("{reply:?}").contains(MARKER), "the caller's own id is no secret");
    }
}

#[tokio::test]
async fn a_token_in_a_requests_own_url_is_in_no_failure_either() {
    let host = provider([Reply::chat_error(404, "no", &format!("Cannot GET /{MARKER}01/x"))]).await;
    let failure = chain([web()]).send(get(&host.url(&format!("/{MARKER}01/x")))).await.unwrap_err();
    assert!(failure.to_string().contains("Cannot GET [redacted]/x"), "{failure}");
}
