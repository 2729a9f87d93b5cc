//! Handlers that make protected calls of their own. These run in memory, on the paused clock.

use axum::extract::State;
use axum::{Router, routing};
use futures_util::stream;
use http_body::Frame;
use http_body_util::StreamBody;
use tokio::time::sleep;
use tower::{ServiceExt, service_fn};
use tower_belay::budget::KeyedBudgets;
use tower_belay::{Budget, Effect, Kind, Limit, Meter, Run, Stack, Usage};
use tower_belay_http::{Error, Replay, ServerLayer};
use tower_belay_test::{Script, Step};

use crate::*;

async fn status(app: Router) -> u16 {
    app.oneshot(get("/")).await.expect("infallible").status().as_u16()
}

#[tokio::test(start_paused = true)]
async fn an_agents_run_counts_against_its_tenant() {
    let meter = Meter::tokens(|(): &()| Usage::new(100, 0), |(): &()| None);
    let model = Stack::llm(Effect::Repeatable)
        .meter(meter)
        .named("model")
        .layer(Script::new([Step::ok(())]));
    let handler = async move || {
        let work = async {
            for _ in 0..6 {
                model.clone().oneshot(()).await?;
            }
            Ok::<_, Error>("done")
        };
        Run::agent().build().unwrap().scope(work).await
    };
    let budgets =
        KeyedBudgets::new(Budget::builder().max_tokens(200), Duration::from_hours(1), 9).unwrap();
    let guard = ServerLayer::new("api").tenants(budgets.clone(), |_| Some("acme".into()));

    assert_eq!(status(Router::new().route("/", routing::get(handler)).layer(guard)).await, 429);
    assert_eq!(budgets.get("acme").unwrap().spent(Limit::Tokens), 200);
}

/// A model whose answer takes 45 s: all before it begins, or spread over a stream.
fn slow_model(streams: bool) -> Client {
    let transport = service_fn(move |_: Request<Replay>| async move {
        let word = |finish| {
            format!(
                "data: {{\"choices\":[{{\"index\":0,\"delta\":{{\"content\":\"a\"}},\"finish_reason\":{finish}}}]}}\n\n"
            )
        };
        let words = [word("null"), word("null"), word("null"), word("\"stop\"")];
        let waits = if streams { [0, 15, 15, 15] } else { [45, 0, 0, 0] };
        let frames = futures_util::StreamExt::then(
            stream::iter(waits.into_iter().zip(words)),
            async |(wait, word)| {
                sleep(Duration::from_secs(wait)).await;
                Ok::<_, Failure>(Frame::data(bytes::Bytes::from(word)))
            },
        );
        Response::builder()
            .header("content-type", "text/event-stream")
            .body(StreamBody::new(frames))
    });
    ClientLayer::new(Upstream::new("model", Dialect::openai())).layer(transport)
}

#[tokio::test(start_paused = true)]
async fn a_handlers_default_time_does_not_run_during_its_model_call() {
    let handler = async |State(model): State<Client>| {
        Ok::<_, Error>(text(model.send(chat(true)).await?).await?)
    };
    for streams in [false, true] {
        let app = Router::new().route("/", routing::get(handler)).with_state(slow_model(streams));
        assert_eq!(status(app.clone().layer(ServerLayer::new("api"))).await, 200);
        assert_eq!(
            status(app.layer(ServerLayer::new("api").timeout(Duration::from_secs(30)))).await,
            504
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_does_not_repeat_a_put_whose_handler_has_paid() {
    for later in [Kind::ServerError, Kind::Timeout, Kind::RateLimited] {
        let bank = Script::new([Step::ok(())]);
        let pay = Stack::new(Effect::Once).named("bank").layer(bank.clone());
        let handler = async move || {
            pay.oneshot(()).await.and(Err::<(), _>(later.into())).map_err(Error::from)
        };
        let server = Router::new().route("/", routing::put(handler)).layer(ServerLayer::new("api"));
        // Only the headers cross a wire.
        let server =
            ServiceExt::<Request<Replay>>::map_response(server, |mut response: Response<_>| {
                response.extensions_mut().clear();
                response
            });
        let client = ClientLayer::new(web()).then(web(), server.clone()).layer(server);

        let failure =
            client.send(Request::put("/").body(Body::default()).unwrap()).await.unwrap_err();
        assert_eq!((bank.calls(), failure.is_in_doubt()), (1, true), "{later}");
    }
}

#[tokio::test(start_paused = true)]
async fn nor_one_that_it_answers_with_a_4xx() {
    for status in [401, 404, 408, 429] {
        let bank = Script::new([Step::ok(())]);
        let pay = Stack::new(Effect::Once).named("bank").layer(bank.clone());
        let handler =
            async move || (pay.oneshot(()).await, http::StatusCode::from_u16(status).unwrap()).1;
        let server =
            Router::new().route("/", routing::post(handler)).layer(ServerLayer::new("api"));
        let client = ClientLayer::new(web()).then(web(), server.clone()).layer(server);

        let failure = client.send(post("/", "")).await.unwrap_err();
        assert_eq!((bank.calls(), failure.is_in_doubt()), (1, true), "{status}");
    }
}
