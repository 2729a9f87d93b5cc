//! A gRPC server and client of strings, with no generated code.

mod client;
mod server;

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use http::uri::PathAndQuery;
use tonic::client::GrpcService;
use tonic::metadata::MetadataMap;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic::{Status, Streaming};
use tonic_prost::ProstCodec;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Service, service_fn};
use tower_belay::Effect;
use tower_belay_http::{Grpc, GrpcLayer};

use crate::*;

type Answer = Result<BoxStream<'static, Result<String, Status>>, Status>;
type Methods =
    BoxCloneSyncService<Request<tonic::body::Body>, Response<tonic::body::Body>, Infallible>;

const METHOD: PathAndQuery = PathAndQuery::from_static("/test.Echo/Say");

/// The first message and the metadata of each call.
#[derive(Clone, Default)]
struct Calls(Arc<Mutex<Vec<(String, MetadataMap)>>>);

impl Calls {
    fn all(&self) -> Vec<(String, MetadataMap)> {
        self.0.lock().expect("no panic").clone()
    }

    fn len(&self) -> usize {
        self.all().len()
    }
}

/// `handler` gets the call's index and its messages.
fn methods(
    handler: impl Fn(usize, BoxStream<'static, Result<String, Status>>) -> BoxFuture<'static, Answer>
    + Clone
    + Send
    + Sync
    + 'static,
) -> (Methods, Calls) {
    let calls = Calls::default();
    let record = calls.clone();
    let method = service_fn(move |mut request: tonic::Request<Streaming<String>>| {
        let (record, handler) = (record.clone(), handler.clone());
        async move {
            let first = request.get_mut().message().await?.unwrap_or_default();
            let index = record.len();
            record.0.lock().expect("no panic").push((first.clone(), request.metadata().clone()));
            let messages = stream::iter([Ok(first)]).chain(request.into_inner());
            handler(index, messages.boxed()).await.map(tonic::Response::new)
        }
    });
    let methods = service_fn(move |request| {
        let (method, mut grpc) = (method.clone(), tonic::server::Grpc::new(ProstCodec::default()));
        async move { Ok(grpc.streaming(method, request).await) }
    });
    (Methods::new(methods), calls)
}

/// Echoes, unless `fault` has an answer for the call with that index.
fn echo_unless(
    fault: impl Fn(usize) -> Option<Answer> + Clone + Send + Sync + 'static,
) -> (Methods, Calls) {
    methods(move |index, messages| std::future::ready(fault(index).unwrap_or(Ok(messages))).boxed())
}

fn in_trailers(status: Status) -> Answer {
    Ok(stream::iter([Err(status)]).boxed())
}

fn with_pushback(mut status: Status, millis: &'static str) -> Status {
    status.metadata_mut().insert("grpc-retry-pushback-ms", millis.parse().expect("ASCII"));
    status
}

fn serve<S, B>(service: S) -> Channel
where
    S: Service<
            Request<tonic::body::Body>,
            Response = Response<B>,
            Error = Infallible,
            Future: Send,
        >,
    S: Clone + Send + 'static,
    B: http_body::Body<Data = bytes::Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).expect("a free port");
    let url = format!("http://{}", incoming.local_addr().expect("an address"));
    tokio::spawn(Server::builder().serve_with_incoming(service, incoming.with_nodelay(Some(true))));
    channel(url)
}

fn channel(url: String) -> Channel {
    Channel::from_shared(url).expect("a valid URL").connect_lazy()
}

fn upstream(name: &str) -> Upstream {
    Upstream::grpc(name, Effect::Repeatable).stack(quick)
}

fn protect(channel: Channel) -> Grpc {
    GrpcLayer::new(upstream("primary")).layer(channel)
}

async fn say<T>(
    channel: T,
    request: impl tonic::IntoRequest<String>,
) -> Result<tonic::Response<String>, Status>
where
    T: GrpcService<tonic::body::Body>,
    T::ResponseBody: http_body::Body<Error: Into<BoxError>> + Send + 'static,
{
    let mut client = tonic::client::Grpc::new(channel);
    client.ready().await.map_err(|error| Status::from_error(error.into()))?;
    client.unary(request.into_request(), METHOD, ProstCodec::default()).await
}

async fn converse(
    channel: Grpc,
    messages: impl futures_util::Stream<Item = String> + Send + 'static,
) -> Result<Streaming<String>, Status> {
    let (mut client, request) = (tonic::client::Grpc::new(channel), tonic::Request::new(messages));
    Ok(client.streaming(request, METHOD, ProstCodec::default()).await?.into_inner())
}

fn hello() -> String {
    "hello".to_owned()
}
