//! async-openai on top of a protected client.

use std::task::{Context, Poll};

use async_openai::error::OpenAIError;
use async_openai::middleware::HttpRequestFactory;
use futures_util::future::BoxFuture;
use tower::Service;

use crate::client::Client;

/// A [`Client`] in the form that async-openai's `with_http_service` takes.
///
/// Supplying it removes async-openai's own retries; a later `with_http_client` would bring them
/// back. A failure arrives as `OpenAIError::Boxed`, and `Failure::from` unboxes it.
///
/// ```
/// # fn build(protected: tower_belay_http::Client) {
/// use tower_belay_http::OpenAiService;
///
/// let openai = async_openai::Client::new().with_http_service(OpenAiService::new(protected));
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct OpenAiService(Client);

impl OpenAiService {
    /// Sends async-openai's requests through `client`.
    pub fn new(client: Client) -> Self {
        Self(client)
    }
}

impl Service<HttpRequestFactory> for OpenAiService {
    type Response = reqwest::Response;
    type Error = OpenAIError;
    type Future = BoxFuture<'static, Result<reqwest::Response, OpenAIError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), OpenAIError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, factory: HttpRequestFactory) -> Self::Future {
        let client = self.0.clone();
        Box::pin(async move {
            let response = client.execute(factory.build().await?).await;
            response.map_err(|failure| OpenAIError::Boxed(failure.into()))
        })
    }
}
