//! The [`tower_belay`] layers, made native to HTTP, gRPC and LLM providers.
//!
//! Over HTTP most failures arrive as `Ok`, bodies cannot be cloned, and a stream can die after its
//! 200. This crate deals with all three. Start from the edge that you have:
//!
//! | To protect | Use | Feature |
//! |---|---|---|
//! | any `Service<http::Request<_>>`, such as hyper-util's client | [`ClientLayer`] | |
//! | reqwest | [`ClientLayer`] over [`Reqwest`] | `reqwest` |
//! | async-openai | [`OpenAiService`] | `async-openai` |
//! | a tonic client | [`GrpcLayer`] | `tonic` |
//! | an axum router or a tonic server | [`ServerLayer`] | `axum` or `tonic` |
//!
//! Each is made of three public adapters with the core's layers between them, so you can build your
//! own:
//!
//! ```
//! use tower::ServiceBuilder;
//! use tower_belay::{BreakerLayer, Effect, RetryLayer};
//! use tower_belay_http::{Dialect, InspectLayer, ReplayLayer, RespondLayer};
//!
//! # let transport = tower::service_fn(async |_: http::Request<tower_belay_http::Replay>| {
//! #     Ok::<_, std::io::Error>(http::Response::new(String::new()))
//! # });
//! let client = ServiceBuilder::new()
//!     .layer(RespondLayer::new()) // a failure becomes a response again
//!     .layer(ReplayLayer::new()) // the request becomes cloneable
//!     .layer(RetryLayer::new(Effect::Repeatable))
//!     .layer(BreakerLayer::new("github"))
//!     .layer(InspectLayer::new(Dialect::github())) // a bad response becomes a failure
//!     .service(transport);
//! # _ = tower::ServiceExt::oneshot(client, http::Request::new(String::new()));
//! ```

mod body;
mod clients;
mod dialect;
mod endpoint;
mod error;
mod events;
#[cfg(feature = "tonic")]
mod grpc;
mod inspect;
mod media;
mod model_request;
mod relay;
mod replay;
mod reply;
mod report;
mod respond;
mod secrets;
#[cfg(any(feature = "axum", feature = "tonic"))]
mod server;
mod splice;
mod transport;
mod upstream;

pub use body::Body;
#[cfg(feature = "async-openai")]
pub use clients::async_openai::OpenAiService;
#[cfg(feature = "reqwest")]
pub use clients::reqwest::Reqwest;
pub use clients::{Client, ClientLayer, HttpFallback, JsonClient};
pub use dialect::{Dialect, Rule};
pub use endpoint::Endpoint;
pub use error::Error;
#[cfg(feature = "tonic")]
pub use grpc::{Grpc, GrpcLayer};
pub use inspect::{Hold, Inspect, InspectLayer};
pub use model_request::token_meter;
pub use relay::{Api, Relay, RelayLayer};
pub use replay::{Replay, ReplayLayer, Replaying};
pub use reply::Reply;
pub use report::Report;
pub use respond::{Answer, Respond, RespondLayer};
#[cfg(any(feature = "axum", feature = "tonic"))]
pub use server::{Server, ServerLayer};
pub use upstream::{HttpStack, Upstream};
