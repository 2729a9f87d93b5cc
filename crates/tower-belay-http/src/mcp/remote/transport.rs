//! Sends one HTTP request. An error's status becomes a failure, and any other body is left unread.

use std::time::Duration;

use futures_util::FutureExt;
use http::{Request, Response};
use http_body_util::BodyExt;
use tower::{BoxError, Service, ServiceExt, service_fn};
use tower_belay::{Failure, Kind};

use super::Received;
use crate::client::Endpoint;
use crate::client::addressed::Addressed;
use crate::client::slash::with_other_slash;
use crate::dialect::{Dialect, Found, LARGEST_ERROR, Reply, Sent};
use crate::mcp::judgement::doubting;
use crate::wire::secrets::Secrets;
use crate::wire::{Body, HttpService, Replay, errors};

const TIME_FOR_AN_ERROR: Duration = Duration::from_secs(2);

pub(super) fn over<S, B>(endpoint: Endpoint, transport: S) -> HttpService
where
    S: Service<Request<Replay>, Response = Response<B>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + Sync + 'static,
    B: http_body::Body<Error: Into<BoxError>> + Send + 'static,
{
    let transport = transport.map_response(|it| it.map(Body::new)).map_err(errors::failure);
    let transport = HttpService::new(transport);
    let judged = service_fn(move |request| send(transport.clone(), request).boxed());
    HttpService::new(Addressed::new(Some(endpoint.into()), judged))
}

async fn send(transport: HttpService, mut request: Request<Replay>) -> Received {
    let mut response = transport.clone().oneshot(request.clone()).await?;
    // No other redirect is followed.
    if let Some(moved) = with_other_slash(&request, &response) {
        *request.uri_mut() = moved;
        response = transport.oneshot(request.clone()).await?;
    }
    if response.status().is_success() {
        return Ok(response);
    }
    let ((head, mut body), mut text) = (response.into_parts(), Vec::new());
    let read = async {
        while text.len() < LARGEST_ERROR
            && let Some(Ok(frame)) = body.frame().await
        {
            text.extend(frame.into_data().unwrap_or_default());
        }
    };
    _ = tokio::time::timeout(TIME_FOR_AN_ERROR, read).await;
    let sent = Sent { secrets: Secrets::of(&request), prompt: None };
    let (failure, scope) =
        Dialect::http().judge_error(Found::UnderStatus(head.status), &head.headers, &text, &sent);
    let failure = match head.status.is_redirection() {
        true => Failure::new(Kind::NotFound)
            .with_message("the server redirects to another URL, which is not followed")
            .with_delivery(tower_belay::Delivery::PossiblyExecuted),
        false => scope.mark(doubting(head.status.as_u16(), failure)),
    };
    Err(failure.with_source(Reply::new(head.status, head.headers, text.into(), &sent.secrets)))
}
