//! The [`tower_belay`] layers, made native to HTTP, gRPC and LLM providers.
//!
//! Over HTTP most failures arrive as `Ok`, bodies cannot be cloned, and a stream can die after its
//! 200. This crate deals with all three. Start from the edge that you have:
//!
//! | To protect | Use | Feature |
//! |---|---|---|
//! | any `Service<http::Request<_>>`, such as hyper-util's client | [`ClientLayer`] | |
//! | reqwest | [`ClientLayer`] over [`Reqwest`] | `reqwest` |
//! | reqwest-middleware | [`ReqwestMiddleware`] | `reqwest-middleware` |
//! | rig | a [`Client`] as its HTTP client | `rig` |
//! | async-openai | [`OpenAiService`] | `async-openai` |
//! | a tonic client | [`GrpcLayer`] | `tonic` |
//! | an MCP server | [`mcp::McpLayer`] | `mcp` |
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

// Each module imports only from those above it in this list.
mod wire;

mod dialect;

mod model;

#[cfg(feature = "translate")]
mod conversation;

#[cfg(feature = "translate")]
mod translate;

#[cfg(feature = "translate")]
mod resume;

#[cfg(feature = "repair")]
mod repair;

mod inspect;

mod client;

#[cfg(feature = "mcp")]
pub mod mcp;

mod relay;
mod server;

mod adapters;
#[cfg(feature = "tonic")]
mod grpc;

#[cfg(test)]
mod testing;

#[cfg(feature = "async-openai")]
pub use adapters::OpenAiService;
#[cfg(feature = "reqwest-middleware")]
pub use adapters::ReqwestMiddleware;
#[cfg(feature = "reqwest")]
pub use client::Reqwest;
pub use client::{
    Client, ClientLayer, DoubtLayer, Doubts, Endpoint, HttpFallback, HttpStack, JsonClient, Piece,
    Pieces, Upstream,
};
#[cfg(feature = "translate")]
pub use client::{Translate, TranslateLayer};
#[cfg(feature = "translate")]
pub use conversation::ModelApi;
pub use dialect::{Api, Dialect, Error, Reply, Rule};
#[cfg(feature = "tonic")]
pub use grpc::{Grpc, GrpcLayer};
pub use inspect::{Hold, Inspect, InspectLayer};
pub use model::{Owner, Records, Report, StoredIds, strict_token_meter, token_meter};
pub use relay::{Relay, RelayLayer};
#[cfg(feature = "repair")]
pub use repair::{CheckLayer, Inspected, LastResortLayer, LoopLayer, UnstickLayer};
pub use server::{Respond, RespondLayer, Respondable};
#[cfg(any(feature = "axum", feature = "tonic"))]
pub use server::{Server, ServerLayer};
pub use wire::{
    Body, BufferLimit, ConnectionSettings, Connections, HttpService, Replay, ReplayLayer, Replaying,
};
