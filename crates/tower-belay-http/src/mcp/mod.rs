//! Protects an MCP server's tools, whatever language its client is in.
//!
//! [`McpLayer`] works on raw JSON-RPC, so every method and field passes as it came, in either era of
//! the protocol. It wraps a [`ChildServer`], a [`RemoteServer`], or any service of [`Exchange`]s. The
//! result [serves](Mcp::serve) one client over a pair of pipes, or many as an HTTP service.
//!
//! ```no_run
//! use tower::Layer;
//! use tower_belay::Effect;
//! use tower_belay_http::mcp::{ChildServer, McpLayer};
//!
//! # async fn run(input: tokio::io::Empty, output: tokio::io::Sink) -> std::io::Result<()> {
//! let server = ChildServer::start(tokio::process::Command::new("mcp-server-git"))?;
//! let layer = McpLayer::new("git").tool_effect("git_diff*", Effect::Repeatable);
//! layer.layer(server).serve(input, output).await
//! # }
//! ```
//!
//! Reads go through the standard stack. A write is sent once, and if its reply is lost, the same call
//! is refused for a while. A call that fails ends in a tool result that the model can read.
//!
//! - **Readiness**: it is always ready, and waits for a server in its future.
//! - **Cloning** is needed of the server. Clones of the layer share their breakers, sessions and doubts.
//! - **Cancellation** of a write that has been sent leaves it in doubt.
//! - **Cost** is a few allocations for each message, and a digest of a write's arguments.

// Each module imports only from those above it in this list.
mod message;

mod gather;
mod judgement;
mod tools;

mod session;

mod exchange;

mod child;
mod hint;
mod remote;
mod replica;

mod calls;

mod layer;

mod serve;

#[cfg(test)]
mod tests;

pub use self::child::ChildServer;
pub use self::exchange::{Exchange, Response};
pub use self::judgement::{Trust, failure_of, failure_of_status};
pub use self::layer::{Mcp, McpLayer};
pub use self::message::RpcMessage;
pub use self::remote::RemoteServer;
pub use self::replica::{McpStack, Replica};
