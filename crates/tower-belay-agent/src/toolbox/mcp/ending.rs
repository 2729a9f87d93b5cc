//! What a call's result or error means to the model.

use rmcp::ServiceError;
use rmcp::model::{CallToolResult, ContentBlock, ResourceContents};
use rmcp::transport::streamable_http_client::StreamableHttpError;
use serde_json::{Value, json};
use tower_belay::{Delivery, Failure, Kind};
use tower_belay_http::mcp::{failure_of, failure_of_status};

use crate::toolbox::result::{Image, Output};

const URL_TO_VISIT: i32 = -32042;

pub(super) fn classify(error: &ServiceError) -> Failure {
    let kind = match error {
        ServiceError::McpError(error) => return failure_of(error.code.0.into(), &error.message),
        // An HTTP transport's error prints its URL, which can hold a key.
        ServiceError::TransportSend(error) => {
            let lost = || Failure::new(Kind::Unreachable).with_message("the call had no reply");
            return error.error.downcast_ref().and_then(over_http).unwrap_or_else(lost);
        }
        ServiceError::TransportClosed => Kind::Unreachable,
        ServiceError::Timeout { .. } => Kind::Timeout,
        _ => Kind::Unknown,
    };
    Failure::new(kind).with_message(error.to_string())
}

fn over_http(error: &StreamableHttpError<reqwest::Error>) -> Option<Failure> {
    Some(match error {
        StreamableHttpError::HttpStatus(it) => {
            failure_of_status(it.status, it.retry_after.as_deref())
        }
        StreamableHttpError::AuthRequired(_) => failure_of_status(401, None),
        StreamableHttpError::InsufficientScope(_) => failure_of_status(403, None),
        StreamableHttpError::SessionExpired => Failure::new(Kind::Unreachable)
            .with_message("the session has expired")
            .with_delivery(Delivery::Rejected),
        // rmcp gives the other statuses only in words.
        StreamableHttpError::UnexpectedServerResponse(words) => {
            failure_of_status(words.strip_prefix("HTTP ")?.get(..3)?.parse().ok()?, None)
        }
        StreamableHttpError::Client(it) if it.is_connect() => Failure::new(Kind::Unreachable)
            .with_message("the server could not be reached")
            .with_delivery(Delivery::NotSent),
        _ => return None,
    })
}

/// A failure would lose the URL, which the model has to pass on.
pub(super) fn for_the_user(error: &ServiceError) -> Option<CallToolResult> {
    let ServiceError::McpError(error) = error else { return None };
    let (why, data) = (&error.message, error.data.as_ref().unwrap_or(&Value::Null));
    let told =
        || format!("The tool was not run, because the user must first visit a URL. {why} {data}");
    (error.code.0 == URL_TO_VISIT).then(|| unfinished(told()))
}

pub(super) fn unfinished(why: String) -> CallToolResult {
    CallToolResult::error(vec![ContentBlock::text(why)])
}

pub(super) fn output(result: CallToolResult) -> Output {
    let is_error = result.is_error == Some(true);
    let (mut texts, mut images) = (Vec::new(), Vec::new());
    for block in result.content {
        texts.push(match block {
            ContentBlock::Text(block) => block.text,
            ContentBlock::Image(image) => {
                let named = format!("[an image, {}]", image.mime_type);
                images.push(Image { media_type: image.mime_type, base64: image.data });
                named
            }
            // Base64 would crowd out the text, and no model can read it.
            ContentBlock::Audio(sound) => format!("[a sound, {}]", sound.mime_type),
            ContentBlock::Resource(embedded) => match embedded.resource {
                ResourceContents::BlobResourceContents { uri, .. } => format!("[a file, {uri}]"),
                other => serde_json::to_string(&other).unwrap_or_default(),
            },
            other => serde_json::to_string(&other).unwrap_or_default(),
        });
    }
    let data = match result.structured_content {
        None => texts.join("\n").into(),
        Some(structured) => {
            // Servers repeat it as text, and Python's wrap a plain result in an object.
            let is_copy = |text: &String| {
                let read = serde_json::from_str::<Value>(text).ok();
                let is_it = |it: &Value| it.as_str() == Some(text) || read.as_ref() == Some(it);
                let fields = structured.as_object().filter(|it| it.len() == 1);
                is_it(&structured) || fields.is_some_and(|it| it.values().any(is_it))
            };
            texts.retain(|text| !is_copy(text));
            match texts.is_empty() {
                true => structured,
                // The text comes first, since the end of a long result is cut.
                false => json!({ "content": texts.join("\n"), "structured": structured }),
            }
        }
    };
    Output { data, images, is_error, is_repeat: false }
}

#[cfg(test)]
mod tests {
    use rmcp::transport::streamable_http_client::{AuthRequiredError, HttpStatusError};

    use super::*;

    #[tokio::test]
    async fn an_http_refusal_or_a_failed_connection_leaves_no_doubt() {
        let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let refused = reqwest::get(format!("http://{closed}")).await.unwrap_err();
        for (error, kind) in [
            (HttpStatusError::new(429, Some("7".into())).into(), Kind::RateLimited),
            (StreamableHttpError::AuthRequired(AuthRequiredError::new(String::new())), Kind::Auth),
            (
                StreamableHttpError::UnexpectedServerResponse("HTTP 401 Unauthorized: no".into()),
                Kind::Auth,
            ),
            (StreamableHttpError::Client(refused), Kind::Unreachable),
        ] {
            let failure = over_http(&error).unwrap();
            assert!(failure.kind() == kind && failure.delivery() != Delivery::PossiblyExecuted);
            assert_eq!(
                failure.retry_after().map(|it| it.as_secs()),
                (kind == Kind::RateLimited).then_some(7)
            );
        }
    }
}
