use std::sync::{Arc, Mutex};

use http::{HeaderValue, header};
use hyper_util::rt::TokioExecutor;
use tower::{ServiceBuilder, ServiceExt};
use tower_belay::breaker::State;
use tower_belay::event::What;
use tower_belay::{Delivery, Events, Kind, Limit, RepairLayer, Run, Stop};
use tower_belay_http::{Replay, Report, RespondLayer};
use tower_http::set_header::SetRequestHeaderLayer;

use crate::*;

#[tokio::test]
async fn one_dead_host_leaves_the_others_alone() {
    let (dead, well) = (provider([Reply::status(500)]).await, provider([Reply::status(200)]).await);
    let client = chain([web().stack(classic)]);
    for _ in 0..10 {
        client.send(get(&dead.url("/"))).await.unwrap_err();
        client.send(get(&well.url("/"))).await.unwrap();
    }
    assert_eq!((dead.calls(), well.calls()), (5, 10));
}

#[tokio::test]
async fn missing_pages_do_not_shut_a_host() {
    let host = provider([Reply::status(404)]).await;
    let client = chain([web()]);
    for _ in 0..10 {
        assert_eq!(client.send(get(&host.url("/"))).await.unwrap_err().kind(), Kind::NotFound);
    }
    assert_eq!(host.calls(), 10);
}

#[tokio::test]
async fn no_credit_gets_one_request_then_the_backup_and_an_open_breaker() {
    let broke = provider([Reply::chat_error(429, "insufficient_quota", "Top up.")]).await;
    let backup = provider([Reply::chat("Oslo.")]).await;
    let opened = Arc::new(Mutex::new(Vec::new()));
    let seen = opened.clone();
    let events = Events::new().listen(move |event| {
        seen.lock().unwrap().extend(event.kind().filter(|_| event.what() == What::Opened));
    });
    let client = chain([model("broke", &broke).events(events), model("backup", &backup)]);
    for _ in 0..3 {
        assert_eq!(source(&client.send(chat(false)).await.unwrap()), "backup");
    }
    assert_eq!(broke.calls(), 1);
    assert_eq!(*opened.lock().unwrap(), [Kind::QuotaExhausted]);
}

#[tokio::test]
async fn a_content_filter_goes_to_the_caller_and_blames_nobody() {
    let primary = provider([Reply::chat_error(400, "content_filter", "No.")]).await;
    let backup = provider([Reply::chat("Oslo.")]).await;
    let client = chain([model("primary", &primary), model("backup", &backup)]);
    for _ in 0..6 {
        assert_eq!(client.send(chat(false)).await.unwrap_err().kind(), Kind::ContentFilter);
    }
    assert_eq!((primary.calls(), backup.calls()), (6, 0));
}

#[tokio::test]
async fn a_hint_is_never_undercut() {
    let times = Arc::new(Mutex::new(Vec::new()));
    let seen = times.clone();
    let throttled = Provider::from_fn(move |_| {
        seen.lock().unwrap().push(tokio::time::Instant::now());
        Reply::rate_limited(ms(60))
    });
    let throttled = throttled.await.unwrap();
    chain([model("m", &throttled)]).send(chat(false)).await.unwrap_err();
    let times = times.lock().unwrap();
    assert_eq!(times.len(), 3);
    assert!(times.windows(2).all(|pair| pair[1] - pair[0] >= ms(60)));
}

#[tokio::test]
async fn absurd_hints_neither_panic_nor_hang() {
    for (hint, requests) in [("-5", 3), ("NaN", 3), ("1e400", 3), (&*"9".repeat(25), 1)] {
        let host = provider([Reply::status(429).header("retry-after", hint)]).await;
        let failure = chain([web()]).send(get(&host.url("/"))).await.unwrap_err();
        assert_eq!((failure.kind(), host.calls()), (Kind::RateLimited, requests), "{hint}");
    }
}

#[tokio::test]
async fn a_post_that_may_have_run_is_neither_retried_nor_sent_to_a_backup() {
    for reply in [Reply::hang_up(), Reply::status(500), Reply::status(503), Reply::status(504)] {
        let (tool, backup) = (provider([reply]).await, provider([Reply::status(200)]).await);
        let client = chain([web().endpoint(endpoint(&tool)), web().endpoint(endpoint(&backup))]);
        let failure = client.send(post("/pay", "1")).await.unwrap_err();
        assert!(failure.is_in_doubt(), "{failure:?}");
        assert_eq!((tool.calls(), backup.calls()), (1, 0));
    }
}

#[tokio::test]
async fn a_post_that_was_refused_a_connection_is_retried() {
    let (_socket, url) = refusing();
    let failure = chain([web()]).send(post(&url, "1")).await.unwrap_err();
    let facts = (failure.kind(), failure.delivery(), failure.attempts(), failure.stop());
    assert_eq!(facts, (Kind::Unreachable, Delivery::NotSent, 3, Some(Stop::AttemptsUsed)));
}

#[tokio::test]
async fn a_keyed_post_is_retried_with_its_key_and_stays_on_its_backend() {
    let (tool, backup) = (provider([Reply::hang_up()]).await, provider([Reply::status(200)]).await);
    let client = chain([web().endpoint(endpoint(&tool)), web().endpoint(endpoint(&backup))]);
    let mut request = post("/pay", "1");
    request.headers_mut().insert("idempotency-key", HeaderValue::from_static("order-7"));

    assert!(client.send(request).await.unwrap_err().is_in_doubt());
    let keys: Vec<_> =
        tool.requests().iter().map(|it| it.headers()["idempotency-key"].clone()).collect();
    assert_eq!((keys, backup.calls()), (vec![HeaderValue::from_static("order-7"); 3], 0));
}

#[tokio::test]
async fn the_backup_sees_neither_the_primarys_model_nor_a_repair() {
    let (primary, backup) =
        (provider([Reply::chat("")]).await, provider([Reply::chat("Oslo.")]).await);
    let repair = RepairLayer::new(|request: &Request<Replay>, _: &Failure| {
        Some(request.clone().map(|_| r#"{"repaired":true}"#.into()))
    });
    let picky = model("first", &primary).inspect(|it| it.reject(Kind::Empty));
    let client = chain([picky.stack(|it| it.repair(repair)), model("second", &backup)]);

    let original = r#"{ "seed": 1e3, "model" : "any", "big": 12345678901234567890123 }"#;
    client.send(post("/chat/completions", original)).await.unwrap();
    assert_eq!(primary.requests()[1].body(), r#"{"model":"first","repaired":true}"#);
    assert_eq!(backup.requests()[0].body(), &original.replace("any", "second"));
    assert_eq!(backup.requests()[0].uri(), "/v1/chat/completions");
}

#[tokio::test]
async fn a_truncated_answer_is_labelled_and_passed_on() {
    let message = serde_json::json!({ "content": "Os" });
    let short = provider([Reply::chat_message(&message, "length")]).await;
    let response = chain([model("m", &short)]).send(chat(false)).await.unwrap();
    assert_eq!(response.extensions().get::<Report>().unwrap().flaw(), Some(Kind::Truncated));
    assert_eq!(short.calls(), 1);
}

#[tokio::test]
async fn a_rejected_answer_is_paid_for_and_a_refused_request_is_not() {
    let primary = provider([Reply::status(503), Reply::chat("")]).await;
    let backup = provider([Reply::chat("Oslo.")]).await;
    let picky = model("primary", &primary).inspect(|it| it.reject(Kind::Empty));
    let run = Run::builder().max_tokens(1_000).build().unwrap();

    let response =
        run.scope(chain([picky, model("backup", &backup)]).send(chat(false))).await.unwrap();
    assert_eq!(response.extensions().get::<Report>().unwrap().attempts(), 3);
    assert_eq!((run.budget().spent(Limit::Tokens), run.budget().reserved(Limit::Tokens)), (60, 0));
}

#[tokio::test]
async fn when_everything_fails_the_caller_can_have_the_providers_own_reply() {
    let refusal =
        Reply::chat_error(400, "context_length_exceeded", "Too long.").header("x-request-id", "r1");
    let (primary, backup) = (provider([refusal]).await, provider([Reply::status(503)]).await);
    let client = chain([model("primary", &primary), model("backup", &backup)]);

    let Ok(response) = RespondLayer::new().layer(client).oneshot(chat(false)).await;
    assert_eq!(response.status(), 400);
    assert_eq!(response.headers()["x-request-id"], "r1");
    assert_eq!(response.headers()["x-should-retry"], "false");
    assert_eq!(response.extensions().get::<Failure>().unwrap().attempts(), 4);
    assert!(text(response).await.unwrap().contains("Too long."));
}

#[tokio::test]
async fn a_caller_who_leaves_closes_the_connection_and_nothing_follows() {
    let (primary, backup) =
        (provider([Reply::hang()]).await, provider([Reply::chat("Oslo.")]).await);
    let call = tokio::spawn(chain([model("a", &primary), model("b", &backup)]).send(chat(false)));
    eventually(|| primary.in_flight() == 1).await;
    call.abort();
    eventually(|| primary.in_flight() == 0).await;
    assert_eq!((primary.calls(), backup.calls()), (1, 0));
}

#[tokio::test]
async fn hyper_util_works_beside_tower_http_layers() {
    let host = provider([Reply::hang_up(), Reply::status(200).body("found")]).await;
    let layer = ClientLayer::new(web());
    let breaker = layer.breakers()[0].clone();
    let client = ServiceBuilder::new()
        .layer(SetRequestHeaderLayer::overriding(header::ACCEPT, HeaderValue::from_static("a/b")))
        .layer(layer)
        .layer(SetRequestHeaderLayer::overriding(header::FROM, HeaderValue::from_static("below")))
        .service(hyper_util::client::legacy::Client::builder(TokioExecutor::new()).build_http());

    assert_eq!(text(client.oneshot(get(&host.url("/"))).await.unwrap()).await.unwrap(), "found");
    let retry = &host.requests()[1];
    assert_eq!(
        [&retry.headers()[header::ACCEPT], &retry.headers()[header::FROM]],
        ["a/b", "below"]
    );
    assert_eq!(breaker.keys()[0].1.state(), State::Closed);
}

#[tokio::test]
async fn reqwest_requests_get_reqwest_responses() {
    let host = provider([Reply::status(502), Reply::status(200).body("found")]).await;
    let request = reqwest::Client::new().get(host.url("/a?b=c")).build().unwrap();
    let response = chain([web()]).execute(request).await.unwrap();
    assert_eq!(response.url().as_str(), host.url("/a?b=c"));
    assert_eq!(response.extensions().get::<Provenance>().unwrap().source(), "web");
    assert_eq!(response.text().await.unwrap(), "found");
}

#[tokio::test]
async fn a_failure_of_the_key_or_model_opens_a_dedicated_breaker_and_one_of_the_request_does_not() {
    for (status, code, message, requests) in [
        (404, "model_not_found", "No.", 1),
        (404, "unknown_url", "No.", 3),
        (404, "", "This model is only supported in v1/responses.", 3),
        (403, "", "This key is switched off.", 1),
        (402, "", "Insufficient Balance", 1),
        (404, "model_not_found", "The model `text-embeddings-9` does not exist.", 1),
        (403, "", "Forbidden.", 3),
        (403, "PERMISSION_DENIED", "You do not have permission to access the File abc.", 3),
        (402, "", "This request requires more credits, or fewer max_tokens.", 3),
        (404, "", "The model could not download the image at that URL.", 3),
        (403, "", "You are not allowed to generate embeddings from this model", 3),
    ] {
        let host = provider([Reply::chat_error(status, code, message)]).await;
        let client = chain([model("m", &host)]);
        for _ in 0..3 {
            client.send(chat(false)).await.unwrap_err();
        }
        assert_eq!(host.calls(), requests, "{message}");
    }
}

#[tokio::test]
async fn creating_a_job_at_a_models_api_is_not_repeated_or_given_a_model() {
    for path in ["/v1/batches", "/batch/jobs", "/models/m:batchGenerateContent", "/async-invoke"] {
        let host = provider([Reply::status(500)]).await;
        assert!(chain([model("m", &host)]).send(post(path, "{}")).await.unwrap_err().is_in_doubt());
        assert_eq!((host.calls(), &host.requests()[0].body()[..]), (1, &b"{}"[..]));
    }
    for path in ["/deployments/batch/chat/completions", "/tunedModels/m:generateContent"] {
        let host = provider([Reply::status(500), Reply::chat("Oslo.")]).await;
        assert!(chain([model("m", &host)]).send(post(path, "{}")).await.is_ok(), "{path}");
    }
}

#[tokio::test]
async fn listing_models_or_uploading_a_file_costs_no_tokens() {
    let host = provider([Reply::json(200, &serde_json::json!({ "object": "list" }))]).await;
    let (client, run) = (chain([model("m", &host)]), Run::builder().max_tokens(9).build().unwrap());
    for request in [get("/models"), post("/files", "longer than the budget")] {
        run.scope(client.send(request)).await.unwrap();
    }
    assert_eq!(run.budget().spent(Limit::Tokens), 0);
}

#[tokio::test]
async fn an_upstreams_own_key_is_used_in_place_of_the_host() {
    let host = provider([Reply::status(500)]).await;
    let client =
        chain([web().stack(|it| classic(it).keyed(9, |request| request.uri().path().into()))]);
    for (path, kind) in [
        ("/a", Kind::ServerError),
        ("/a", Kind::ServerError),
        ("/a", Kind::CircuitOpen),
        ("/b", Kind::ServerError),
    ] {
        assert_eq!(client.send(get(&host.url(path))).await.unwrap_err().kind(), kind);
    }
}

#[tokio::test]
async fn a_later_refusal_is_not_passed_on_for_a_request_that_may_have_run() {
    let tool = provider([Reply::hang_up(), Reply::status(429)]).await;
    let request = Request::post(tool.url("/")).header("idempotency-key", "1").body(Body::default());
    let Ok(response) = RespondLayer::new().layer(chain([web()])).oneshot(request.unwrap()).await;
    assert_eq!(response.status(), 502);
}

#[tokio::test]
async fn an_oddly_typed_field_does_not_hide_a_requests_limit() {
    let (host, run) =
        (provider([Reply::chat("Oslo.")]).await, Run::builder().max_tokens(9_000).build().unwrap());
    let request = post("/chat/completions", r#"{"stream":1,"n":0,"max_tokens":32000.0}"#);
    run.scope(chain([model("m", &host)]).send(request)).await.unwrap();
    let sent: serde_json::Value = serde_json::from_slice(host.requests()[0].body()).unwrap();
    assert!(sent["max_tokens"].as_u64().unwrap() < 9_000);
}

#[tokio::test]
async fn a_denial_opens_a_dedicated_breaker_once_different_requests_have_drawn_it() {
    for (different, sent) in [(1, 20), (20, 5)] {
        let host = provider([Reply::chat_error(403, "", "Forbidden.")]).await;
        let client = chain([model("m", &host)]);
        for number in 0..20 {
            let body = format!(r#"{{"seed":{}}}"#, number % different);
            client.send(post("/chat/completions", body)).await.unwrap_err();
        }
        assert_eq!(host.calls(), sent);
    }
}

#[tokio::test]
async fn a_bad_image_or_an_unheld_body_does_not_send_the_others_to_the_backup() {
    for (reply, padding) in [
        (Reply::chat_error(500, "", "Failed to fetch the image URL."), 0),
        (Reply::chat_error(404, "model_not_found", "There is no model `any`."), 100),
    ] {
        let (main, spare) = (provider([reply]).await, provider([Reply::chat("Spare.")]).await);
        let http = Reqwest::new().unwrap();
        let layer =
            ClientLayer::new(model("main", &main)).then(model("spare", &spare), http.clone());
        let client = layer.replay(tower_belay_http::ReplayLayer::new().limit(99)).layer(http);
        for _ in 0..20 {
            _ = client
                .send(post("/chat/completions", "{}".to_owned() + &" ".repeat(padding)))
                .await;
        }
        main.switch_to([Reply::chat("Main.")]);
        assert_eq!(source(&client.send(chat(false)).await.unwrap()), "main");
    }
}

#[tokio::test]
async fn a_denial_of_this_request_is_never_answered_from_the_cache() {
    let down = provider([Reply::status(503)]).await;
    for (status, is_recalled) in [(403, false), (404, false), (401, true), (503, true)] {
        let (site, http) = (provider([Reply::status(status)]).await, Reqwest::new().unwrap());
        let alone = ClientLayer::new(web()).fallback(|chain| chain.or_recall(Remembers));
        let with_backup = alone.clone().then(web().endpoint(endpoint(&down)), http.clone());
        for client in [alone.layer(http.clone()), with_backup.layer(http)] {
            assert_eq!(client.send(get(&site.url("/"))).await.is_ok(), is_recalled, "{status}");
        }
    }
}

#[tokio::test]
async fn a_named_flaw_goes_on_to_a_backup_whose_own_is_passed_on_as_degraded() {
    use tower_belay::Quality;

    let choice = serde_json::json!({ "message": { "content": "Os" }, "finish_reason": "length" });
    let backend = provider([Reply::json(200, &serde_json::json!({ "choices": [choice] }))]).await;
    let http = Reqwest::new().unwrap();
    for (own, quality) in [(None, Quality::Degraded), (Some(Quality::Full), Quality::Full)] {
        let last = own.into_iter().fold(model("c", &backend), Upstream::quality);
        let layer = ClientLayer::new(model("a", &backend)).also_on(Kind::Truncated);
        let layer = layer.then(model("b", &backend), http.clone()).then(last, http.clone());
        let response = layer.layer(http.clone()).send(chat(false)).await.unwrap();
        let provenance = response.extensions().get::<Provenance>().unwrap();
        assert_eq!((provenance.source(), provenance.quality()), ("c", quality));
        assert_eq!(response.extensions().get::<Report>().unwrap().flaw(), Some(Kind::Truncated));
    }
    assert_eq!(backend.calls(), 6);
}
