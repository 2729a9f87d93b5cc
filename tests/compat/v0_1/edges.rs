use axum::Router;
use axum::routing::get;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower::{BoxError, Layer, ServiceExt};
use tower_belay::{Effect, Run};
use tower_belay_fleet::{Fleet, Period};
use tower_belay_http::{
    ClientLayer, Dialect, Endpoint, Error, GrpcLayer, Hold, Reqwest, ServerLayer, Upstream,
};
use tower_belay_test::{Provider, Reply};

#[tokio::test]
async fn an_axum_handler_calls_a_model_with_a_backup() -> Result<(), BoxError> {
    let main = Provider::new([Reply::chat_error(401, "invalid_api_key", "Expired.")]).await?;
    let spare = Provider::new([Reply::chat("Oslo.")]).await?;
    let upstream = |name, host: &Provider| {
        let endpoint = Endpoint::new(&host.url("/v1"))?.model("any").bearer("key")?;
        Ok::<_, BoxError>(
            Upstream::new(name, Dialect::openai())
                .endpoint(endpoint)
                .inspect(|it| it.hold(Hold::Whole)),
        )
    };
    let layer = ClientLayer::new(upstream("main", &main)?)
        .then(upstream("spare", &spare)?, Reqwest::new()?);
    let model = layer.layer(Reqwest::new()?).json("/chat/completions");

    let handler = async move || {
        Ok::<_, Error>(model.post(&serde_json::json!({})).await?.provenance.source().to_owned())
    };
    let app =
        Router::new().route("/", get(handler)).layer(ServerLayer::new("api").run(Run::agent())?);
    let response = app.oneshot(http::Request::new(String::new())).await?;
    assert_eq!(axum::body::to_bytes(response.into_body(), 99).await?, "spare");
    Ok(())
}

#[tokio::test]
async fn a_tonic_client() -> Result<(), BoxError> {
    let (_reporter, server) = tonic_health::server::health_reporter();
    let mut client = HealthClient::new(
        GrpcLayer::new(Upstream::grpc("health", Effect::Repeatable)).layer(server),
    );
    assert_eq!(client.check(HealthCheckRequest::default()).await?.into_inner().status, 1);
    Ok(())
}

#[tokio::test]
async fn a_fleet_node_that_starts_alone() -> Result<(), BoxError> {
    let not_redis = Provider::new([Reply::hang_up()]).await?;
    let url = not_redis.url("").replace("http", "redis");
    not_redis.kill().await;
    let fleet = Fleet::builder(&url).prefix("app").reporters(3).connect().await?;
    fleet.share(&Upstream::new("web", Dialect::http()).breaker());
    let budget = fleet.budget("acme", Period::Month).max_tokens(9).chunks(3).fail_open().build()?;
    assert_eq!((budget.limit(tower_belay::Limit::Tokens), fleet.is_connected()), (Some(9), false));
    fleet.shutdown().await;
    Ok(())
}
