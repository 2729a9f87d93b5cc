use async_openai::config::OpenAIConfig;
use async_openai::error::OpenAIError;
use async_openai::types::chat::{CreateChatCompletionRequest, CreateChatCompletionRequestArgs};
use futures_util::StreamExt;
use tower_belay::Kind;
use tower_belay_http::OpenAiService;

use crate::*;

fn sdk(client: Client) -> async_openai::Client<OpenAIConfig> {
    // Nothing goes to this base, as each upstream has an endpoint.
    let config = OpenAIConfig::new().with_api_base("http://127.0.0.1:1/v1");
    async_openai::Client::with_config(config).with_http_service(OpenAiService::new(client))
}

fn question() -> CreateChatCompletionRequest {
    CreateChatCompletionRequestArgs::default().model("any").build().expect("a valid request")
}

#[tokio::test]
async fn its_own_retries_are_out_of_the_way() {
    let host = provider([Reply::rate_limited(ms(1))]).await;
    let error = sdk(chain([model("m", &host)])).chat().create(question()).await.unwrap_err();
    let OpenAIError::Boxed(failure) = error else { panic!("{error:?}") };
    assert_eq!((Failure::from(failure).kind(), host.calls()), (Kind::RateLimited, 3));
}

#[tokio::test]
async fn it_reads_a_backups_answer() {
    let (primary, backup) =
        (provider([Reply::status(500)]).await, provider([Reply::chat("Oslo.")]).await);
    let sdk = sdk(chain([model("a", &primary), model("b", &backup)]));
    let answer = sdk.chat().create(question()).await.unwrap();
    assert_eq!(answer.choices[0].message.content.as_deref(), Some("Oslo."));
}

#[tokio::test]
async fn a_cut_stream_is_an_error_and_not_a_short_answer() {
    let host = provider([Reply::chat_stream(), Reply::chat_stream().text("Os")]).await;
    let stream = sdk(chain([model("m", &host)])).chat().create_stream(question()).await.unwrap();
    let chunks: Vec<_> = stream.collect().await;
    assert_eq!(chunks.iter().map(Result::is_ok).collect::<Vec<_>>(), [true, true, false]);
    assert_eq!(host.calls(), 2);
}
