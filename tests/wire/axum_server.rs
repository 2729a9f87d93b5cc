use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::{Router, routing};
use http::StatusCode;
use serde_json::Value;
use tower::{ServiceBuilder, ServiceExt};
use tower_belay::{
    BreakerLayer, Budget, BudgetLayer, Effect, FallbackLayer, Kind, Limit, RetryLayer, Run, Stop,
};
use tower_belay_http::{Error, InspectLayer, Replay, ReplayLayer, RespondLayer, ServerLayer};

use crate::*;

async fn serve(app: Router) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.expect("a free port");
    let url = format!("http://{}", listener.local_addr().expect("an address"));
    tokio::spawn(axum::serve(listener, app).into_future());
    url
}

fn guard() -> ServerLayer {
    ServerLayer::new("api").stack(quick)
}

/// Each on a connection of its own.
async fn fetch(url: &str) -> reqwest::Response {
    reqwest::get(url).await.expect("a response")
}

/// A handler for any method that always answers `status`, and its count of calls.
fn counted(status: StatusCode) -> (routing::MethodRouter, Arc<AtomicUsize>) {
    let calls = Arc::new(AtomicUsize::new(0));
    let count = calls.clone();
    let handler = move || {
        count.fetch_add(1, Relaxed);
        std::future::ready((status, "the handler's own words"))
    };
    (routing::any(handler), calls)
}

#[tokio::test]
async fn a_failing_route_trips_across_connections_and_leaves_its_neighbour_alone() {
    let (failing, calls) = counted(StatusCode::INTERNAL_SERVER_ERROR);
    let app = Router::new().route("/users/{id}", failing).route("/well", routing::get("fine"));
    let url = serve(app.layer(guard().stack(classic))).await;
    for id in 0..3 {
        fetch(&format!("{url}/users/{id}")).await;
    }

    let refused = fetch(&format!("{url}/users/4")).await;
    assert_eq!((refused.status().as_u16(), calls.load(Relaxed)), (503, 5));
    assert!(
        (1..=30)
            .contains(&refused.headers()["retry-after"].to_str().unwrap().parse::<u8>().unwrap())
    );
    assert_eq!(refused.json::<Value>().await.unwrap()["error"]["code"], "circuit_open");
    assert_eq!(fetch(&format!("{url}/well")).await.text().await.unwrap(), "fine");
}

#[tokio::test]
async fn only_safe_methods_are_handled_again_and_only_then_is_the_caller_told_to_stop() {
    let (failing, calls) = counted(StatusCode::BAD_GATEWAY);
    let url = serve(Router::new().route("/", failing).layer(guard())).await;

    let posted = reqwest::Client::new().post(&url).body("1").send().await.unwrap();
    assert_eq!((calls.load(Relaxed), posted.headers().get("x-should-retry")), (1, None));
    let got = fetch(&url).await;
    assert_eq!((calls.load(Relaxed), got.status().as_u16()), (4, 502));
    assert_eq!(got.headers()["x-should-retry"], "false");
    assert_eq!(got.text().await.unwrap(), "the handler's own words");
}

#[tokio::test]
async fn a_4xx_is_an_answer() {
    for status in [StatusCode::NOT_FOUND, StatusCode::UNAUTHORIZED, StatusCode::TOO_MANY_REQUESTS] {
        let (handler, calls) = counted(status);
        let url = serve(Router::new().route("/", handler).layer(guard())).await;
        for _ in 0..20 {
            assert_eq!(fetch(&url).await.status(), status);
        }
        assert_eq!(calls.load(Relaxed), 20);
    }
}

#[tokio::test]
async fn a_hanging_post_gets_a_504_that_forbids_a_retry() {
    let app = Router::new().route("/", routing::post(std::future::pending::<()>));
    let url = serve(app.layer(guard().timeout(ms(30)))).await;
    let response = reqwest::Client::new().post(url).send().await.unwrap();
    assert_eq!(
        (response.status().as_u16(), &response.headers()["x-should-retry"]),
        (504, &"false".parse().unwrap())
    );
}

#[tokio::test]
async fn each_request_has_a_run_of_its_own_and_a_handler_can_use_the_question_mark() {
    let reflect = async |axum::extract::Path(times): axum::extract::Path<u8>| {
        let run = Run::current().expect("a run");
        (0..times).try_for_each(|_| run.budget().reflect())?;
        Ok::<_, Error>("done")
    };
    let app = Router::new().route("/{times}", routing::get(reflect));
    let url = serve(app.layer(guard().run(Run::builder().max_reflections(2)).unwrap())).await;
    for (times, status) in [(2, 200), (3, 429), (2, 200)] {
        assert_eq!(fetch(&format!("{url}/{times}")).await.status(), status);
    }
}

#[tokio::test]
async fn two_hops_over_a_dead_backend_make_three_requests() {
    let dead = provider([Reply::status(500)]).await;
    let mut url = dead.url("");
    for _ in 0..2 {
        let (client, next) = (chain([web()]), url);
        let relay = move || {
            let response = client.send(get(&next));
            async { Ok::<_, Error>(text(response.await?).await?) }
        };
        url = serve(Router::new().route("/", routing::get(relay)).layer(guard())).await;
    }
    let failure = chain([web()]).send(get(&url)).await.unwrap_err();
    assert_eq!((dead.calls(), failure.stop()), (3, Some(Stop::ServerDeclined)));
}

#[tokio::test]
async fn a_backends_bad_key_is_not_the_callers_401() {
    let handler = async || Err::<(), Error>(Failure::new(Kind::Auth).into());
    let url = serve(Router::new().route("/", routing::get(handler)).layer(guard())).await;
    assert_eq!(fetch(&url).await.status(), 502);
}

#[tokio::test]
async fn a_stack_built_by_hand_goes_under_router_layer() {
    let (failing, calls) = counted(StatusCode::INTERNAL_SERVER_ERROR);
    let spare = tower::service_fn(async |_: Request<Replay>| {
        Ok::<_, Failure>(Response::new(Body::from("spare")))
    });
    let budget = Budget::builder().max_calls(2).build().unwrap();
    let stack = ServiceBuilder::new()
        .layer(RespondLayer::new())
        .layer(ReplayLayer::new())
        .layer(BudgetLayer::new().budget(&budget))
        .layer(FallbackLayer::new(Effect::Repeatable, "handler").then("spare", spare.boxed_clone()))
        .layer(RetryLayer::new(Effect::Repeatable).policy(quick_retries()))
        .layer(BreakerLayer::new("handler"))
        .layer(InspectLayer::handlers());
    let url = serve(Router::new().route("/", failing).layer(stack)).await;

    for _ in 0..2 {
        assert_eq!(fetch(&url).await.text().await.unwrap(), "spare");
    }
    assert_eq!(fetch(&url).await.status(), 429);
    assert_eq!((calls.load(Relaxed), budget.spent(Limit::Calls)), (5, 2));
}

#[tokio::test]
async fn a_post_handler_is_not_run_again_whatever_its_backend_or_its_caller_says() {
    let calls = Arc::new(AtomicUsize::new(0));
    let count = calls.clone();
    let handler = move || {
        count.fetch_add(1, Relaxed);
        std::future::ready(Err::<(), Error>(Failure::new(Kind::Overloaded).into()))
    };
    let url = serve(Router::new().route("/", routing::post(handler)).layer(guard())).await;
    let response =
        reqwest::Client::new().post(url).header("idempotency-key", "1").send().await.unwrap();
    assert_eq!((response.status().as_u16(), calls.load(Relaxed)), (503, 1));
}

#[tokio::test]
async fn a_post_handler_that_is_refused_halfway_is_not_sent_again_or_elsewhere() {
    let throttled = Failure::new(Kind::RateLimited).with_retry_after(ms(1));
    for (refusal, status) in [
        (throttled, 429),
        (Kind::CircuitOpen.into(), 503),
        (Limit::Tokens.reached(), 429),
        (Kind::ContextOverflow.into(), 413),
    ] {
        let calls = Arc::new(AtomicUsize::new(0));
        let count = calls.clone();
        let handler = move || {
            count.fetch_add(1, Relaxed);
            std::future::ready(Err::<(), Error>(refusal.clone().into()))
        };
        let url = serve(Router::new().route("/", routing::post(handler)).layer(guard())).await;

        let failure = chain([web(), web()]).send(post(&url, "pay")).await.unwrap_err();
        let reply = tower_belay_http::Reply::of(&failure).unwrap();
        assert_eq!((failure.is_in_doubt(), calls.load(Relaxed)), (true, 1), "{failure}");
        assert_eq!(reply.status(), status);
        assert_eq!(reply.headers()["x-should-retry"], "false");
    }
}

#[tokio::test]
async fn a_streamed_answer_is_made_inside_the_requests_run() {
    let reflections = || {
        let reflect = |_| Run::current().map(|run| run.budget().reflect().is_ok());
        let chunks = (0..3).map(reflect).map(|it| Ok::<_, Failure>(format!("{it:?} ")));
        std::future::ready(axum::body::Body::from_stream(futures_util::stream::iter(chunks)))
    };
    let layer = guard().run(Run::builder().max_reflections(2)).unwrap();
    let url = serve(Router::new().route("/", routing::get(reflections)).layer(layer)).await;
    assert_eq!(fetch(&url).await.text().await.unwrap(), "Some(true) Some(true) Some(false) ");
}

#[test]
fn io_and_boxed_errors_keep_their_kind_in_a_handlers_error() {
    let timed_out = std::io::Error::from(std::io::ErrorKind::TimedOut);
    let boxed = tower::BoxError::from(Failure::new(Kind::Auth));
    assert_eq!(Error::from(timed_out).failure().kind(), Kind::Timeout);
    assert_eq!(Error::from(boxed).failure().kind(), Kind::Auth);
}

#[test]
fn nonsense_limits_are_refused_before_the_first_request() {
    assert_eq!(guard().run(Run::builder().max_calls(0)).unwrap_err().setting(), "max_calls");
}

#[tokio::test]
async fn a_caller_cannot_trip_a_route_by_labelling_its_request_as_grpc() {
    let url = serve(Router::new().route("/", routing::get("fine")).layer(guard())).await;
    for _ in 0..6 {
        let response =
            reqwest::Client::new().get(&url).header("content-type", "application/grpc").send();
        assert_eq!(response.await.unwrap().text().await.unwrap(), "fine");
    }
}

async fn status_of(app: &Router, path: &str) -> u16 {
    app.clone().oneshot(get(path)).await.expect("it is infallible").status().as_u16()
}

#[tokio::test(start_paused = true)]
async fn by_default_a_route_is_refused_only_once_it_is_evidently_dead() {
    let (failing, calls) = counted(StatusCode::INTERNAL_SERVER_ERROR);
    let app = Router::new().route("/", failing).layer(ServerLayer::new("api"));
    let statuses = futures_util::future::join_all((0..600).map(async |number| {
        tokio::time::sleep(ms(100 * number)).await;
        status_of(&app, "/").await
    }));
    let statuses = statuses.await;
    assert!(statuses[..30].iter().all(|status| *status == 500));
    assert!(statuses.iter().filter(|status| **status == 503).count() > 480);
    assert!(calls.load(Relaxed) < 120);
}

#[tokio::test(start_paused = true)]
async fn a_handlers_time_is_not_all_spent_on_a_hung_primary() {
    let hung = tower::service_fn(|_| std::future::pending::<Result<Response<Body>, Failure>>());
    let well = tower::service_fn(async |_| Ok::<_, Failure>(Response::new(Body::from("{}"))));
    let upstream = |name| Upstream::new(name, Dialect::openai());
    let model = ClientLayer::new(upstream("hung")).then(upstream("well"), well).layer(hung);
    let handler = async move || model.send(chat(false)).await.map(drop).map_err(Error::from);
    let app = Router::new().route("/", routing::get(handler)).layer(ServerLayer::new("api"));
    assert_eq!(status_of(&app, "/").await, 200);
}

#[tokio::test]
async fn each_tenant_has_its_own_limits_and_a_request_without_one_is_refused() {
    let handler = async || {
        let tool = ServiceBuilder::new().layer(BudgetLayer::new());
        Ok::<_, Error>(tool.service_fn(async |()| Ok::<_, Failure>("done")).oneshot(()).await?)
    };
    let limits = Budget::builder().max_calls(2);
    let budgets = tower_belay::budget::KeyedBudgets::new(limits, Duration::MAX, 10).unwrap();
    let guard = guard().tenants(budgets, |request| request.uri.query().map(Into::into));
    let url = serve(Router::new().route("/", routing::get(handler)).layer(guard)).await;
    for (query, status) in [("?a", 200), ("?a", 200), ("?a", 429), ("?b", 200), ("", 400)] {
        assert_eq!(fetch(&format!("{url}/{query}")).await.status(), status, "{query}");
    }
}

#[tokio::test]
async fn a_providers_words_reach_our_callers_only_if_the_author_says_so() {
    let llm = provider([Reply::chat_error(400, "bad", "Not for org-1234.")]).await;
    let client = chain([model("llm", &llm)]);
    let handler = |change: fn(Error) -> Error| {
        let client = client.clone();
        routing::get(async move || {
            client.send(chat(false)).await.map(drop).map_err(|it| change(it.into()))
        })
    };
    let own = async || Error::from(Failure::new(Kind::InvalidRequest).with_message("org-1234?"));
    let app = Router::new()
        .route("/plain", handler(|it| it).layer(guard()))
        .route("/bare", handler(|it| it))
        .route("/own", routing::get(own).layer(guard()))
        .route("/one", handler(Error::quote_backend).layer(guard()))
        .route("/all", handler(|it| it).layer(guard().quote_backends()));
    let url = serve(app).await;
    for (path, quotes) in
        [("plain", false), ("bare", false), ("own", true), ("one", true), ("all", true)]
    {
        let body = fetch(&format!("{url}/{path}")).await.text().await.unwrap();
        assert_eq!(body.contains("org-1234"), quotes, "{path}: {body}");
    }
    let status = tonic::Status::from(Error::from(client.send(chat(false)).await.unwrap_err()));
    assert_eq!(status.message(), "llm: invalid request: details withheld");
}
