//! Other people's clients, on top of ours and below it.

use tower_belay::{Effect, Kind};
use tower_belay_http::ReqwestMiddleware;

use crate::*;

fn with_default_header() -> reqwest::Client {
    let headers = [(http::header::FROM, http::HeaderValue::from_static("ops"))];
    reqwest::Client::builder()
        .default_headers(headers.into_iter().collect())
        .build()
        .expect("a client")
}

fn through(layer: &ClientLayer) -> reqwest_middleware::ClientWithMiddleware {
    reqwest_middleware::ClientBuilder::new(with_default_header())
        .with(ReqwestMiddleware::new(layer))
        .build()
}

fn senders(provider: &Provider) -> Vec<bool> {
    provider.requests().iter().map(|it| it.headers().contains_key("from")).collect()
}

#[tokio::test]
async fn a_users_own_client_keeps_its_default_headers() {
    let site = provider([Reply::status(503), Reply::status(200)]).await;
    let client = ClientLayer::new(web()).layer(Reqwest::from(with_default_header()));
    client.send(get(&site.url("/"))).await.unwrap();
    assert_eq!(senders(&site), [true, true]);
}

#[tokio::test]
async fn the_middleware_retries_through_the_users_client_and_a_backup_has_its_own() {
    let (down, spare) =
        (provider([Reply::status(503)]).await, provider([Reply::chat("Oslo.")]).await);
    let layer = ClientLayer::new(model("down", &down))
        .then(model("spare", &spare), Reqwest::new().unwrap());
    let response =
        through(&layer).post(down.url("/v1/chat/completions")).body("{}").send().await.unwrap();
    assert_eq!(response.extensions().get::<Provenance>().unwrap().source(), "spare");
    assert!(response.text().await.unwrap().contains("Oslo."));
    assert_eq!((senders(&down), senders(&spare)), (vec![true; 3], vec![false]));
}

#[tokio::test]
async fn the_middleware_gives_an_error_status_as_a_response_and_cancels_what_times_out() {
    let site = provider([Reply::status(404).body("gone"), Reply::hang()]).await;
    let client = through(&ClientLayer::new(web().stack(|it| it.timeout(ms(300)))));
    let missing = client.get(site.url("/")).send().await.unwrap();
    assert_eq!((missing.status().as_u16(), missing.text().await.unwrap()), (404, "gone".into()));

    let error = client.get(site.url("/")).with_extension(Effect::Once).send().await.unwrap_err();
    let failure = Failure::from(tower::BoxError::from(error));
    assert_eq!((failure.kind(), failure.is_in_doubt(), site.calls()), (Kind::Timeout, true, 2));
    eventually(|| site.in_flight() == 0).await;
}

#[cfg(feature = "rig")]
#[tokio::test]
async fn a_rig_agent_is_retried_streams_and_sees_a_providers_error() {
    use futures_util::TryStreamExt;
    use rig_agent::core::providers::openai::OpenAIConfig;

    let streamed = Reply::chat_stream().text("Bergen.").finish("stop");
    let refused = Reply::chat_error(400, "invalid_request_error", "No such parameter.");
    let llm =
        provider([Reply::status(503), Reply::chat("Oslo."), Reply::hang_up(), streamed, refused])
            .await;
    let openai = OpenAIConfig::new("unused").connect(chain([model("llm", &llm)]));
    let agent = rig_agent::AgentBuilder::new(openai.chat("any")).build();

    assert_eq!(agent.prompt("?").await.unwrap().output(), "Oslo.");
    let items: Vec<_> = agent.prompt("?").stream().try_collect().await.unwrap();
    assert!(format!("{items:?}").contains("Bergen."));
    assert!(agent.prompt("?").await.unwrap_err().to_string().contains("No such parameter."));
    assert_eq!(llm.calls(), 5);
}
