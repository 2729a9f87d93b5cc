//! A protected client as a member of a `reqwest-middleware` chain.

use std::pin::pin;

use futures_util::future::{Either, select};
use futures_util::{FutureExt, StreamExt, stream};
use http::{Extensions, Request, Response};
use reqwest_middleware::{Error, Middleware, Next};
use tokio::sync::{mpsc, oneshot};
use tower::{Layer, service_fn};
use tower_belay::{Delivery, Failure, Kind};

use crate::client::reqwest::{from_reqwest, to_reqwest, to_reqwest_response};
use crate::client::{Client, ClientLayer};
use crate::dialect::Reply;
use crate::wire::{Body, Replay, errors};

/// A [`ClientLayer`] for `reqwest-middleware`.
///
/// Each attempt on the primary goes through the middleware after this one, and then through your
/// own client with its default headers. A backup uses the transport that it was given.
///
/// As with reqwest, a backend's error status comes back as a response; the [`Failure`] is in its
/// extensions. Any other failure is an `Error::Middleware`.
///
/// ```
/// use tower_belay_http::{ClientLayer, Dialect, ReqwestMiddleware, Upstream};
///
/// let protection = ClientLayer::new(Upstream::new("web", Dialect::http()));
/// let client = reqwest_middleware::ClientBuilder::new(reqwest::Client::new())
///     .with(ReqwestMiddleware::new(&protection))
///     .build();
/// ```
#[derive(Clone, Debug)]
pub struct ReqwestMiddleware(Client);

/// The way back to `handle`, which alone can use the rest of the chain: that is only borrowed.
#[derive(Clone)]
struct Onward(mpsc::UnboundedSender<(reqwest::Request, oneshot::Sender<Sent>)>);

type Sent = Result<reqwest::Response, Error>;

impl ReqwestMiddleware {
    /// Protects each request with `layer`.
    pub fn new(layer: &ClientLayer) -> Self {
        Self(layer.layer(service_fn(send_onward)))
    }
}

async fn send_onward(mut request: Request<Replay>) -> Result<Response<Body>, Failure> {
    let ended = || Failure::new(Kind::Unreachable).with_message("the middleware chain has ended");
    let (onward, (reply, replied)) =
        (request.extensions_mut().remove::<Onward>(), oneshot::channel());
    let request = to_reqwest(request, true)?;
    let url = request.url().clone();
    let sent = onward.and_then(|onward| onward.0.send((request, reply)).ok());
    sent.ok_or_else(|| ended().with_delivery(Delivery::NotSent))?;
    match replied.await.map_err(|_| ended())? {
        Ok(response) => Ok(from_reqwest(response, &url)),
        Err(Error::Reqwest(error)) => Err(errors::failure(error)),
        Err(Error::Middleware(error)) => Err(errors::failure(error)),
    }
}

#[async_trait::async_trait]
impl Middleware for ReqwestMiddleware {
    async fn handle(
        &self,
        request: reqwest::Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Sent {
        let (url, (onward, mut attempts)) = (request.url().clone(), mpsc::unbounded_channel());
        let mut request = Request::<reqwest::Body>::try_from(request)?;
        request.extensions_mut().extend(extensions.clone());
        request.extensions_mut().insert(Onward(onward));

        let attempts = stream::poll_fn(|cx| attempts.poll_recv(cx));
        let relay = attempts.for_each_concurrent(None, |(request, mut reply)| {
            let (next, mut extensions) = (next.clone(), extensions.clone());
            async move {
                // An attempt that has timed out must not go on.
                let sending = next.run(request, &mut extensions);
                let sent = match select(sending, pin!(reply.closed())).await {
                    Either::Left((sent, _)) => sent,
                    Either::Right(_) => return,
                };
                _ = reply.send(sent);
            }
        });
        let relay = pin!(relay.then(|()| std::future::pending()));
        let (result, _) = select(self.0.send(request), relay).await.factor_first();
        let response = result.or_else(|failure| {
            let reply = Reply::error_to_pass_on(&failure).map(Reply::to_response);
            let Some(mut response) = reply else { return Err(Error::middleware(failure)) };
            response.extensions_mut().insert(failure);
            Ok(response.map(Body::from))
        });
        Ok(to_reqwest_response(response?, url))
    }
}
