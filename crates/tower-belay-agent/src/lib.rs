//! What an agent needs around the [`tower_belay`] layers.
//!
//! | For | Use |
//! |---|---|
//! | a whole agent that survives its process | `Agent` |
//! | running a model's tool calls | [`Toolbox`] |
//! | getting a Rust value from a model | [`StructuredLayer`] |
//! | serving an earlier answer in an outage | [`LastGood`] |
//! | not paying twice after a crash | [`checkpoint`] |
//! | working through many items | [`batch`] |
//!
//! The `sqlite` feature, on by default, has the built-in checkpoint store. `runner` has the
//! `Agent`, and `axum` makes a response of its updates. `mcp` imports the tools
//! of MCP servers, and `files` reads a folder of text files as a batch's inputs.

pub mod batch;
pub mod checkpoint;

mod cache;
#[cfg(feature = "runner")]
mod runner;
mod schema;
mod status;
mod structured;
mod toolbox;
mod util;

pub use batch::Batch;
pub use cache::LastGood;
#[cfg(feature = "runner")]
pub use runner::{Agent, Answer, JobEnd, JobStatus, Message, Update, Updates, Waiting};
pub use status::Status;
pub use structured::{Structured, StructuredLayer};
pub use toolbox::{
    Counter, Format, Snapshot, StreamedCalls, Tool, ToolCall, ToolContext, ToolResult, Toolbox,
    ToolboxBuilder, Turn,
};
#[cfg(feature = "mcp")]
pub use toolbox::{McpServer, McpTool};
