//! What an agent needs around the [`tower_belay`] layers.
//!
//! | For | Use |
//! |---|---|
//! | running a model's tool calls | [`Toolbox`] |
//! | getting a Rust value from a model | [`StructuredLayer`] |
//! | serving an earlier answer in an outage | [`LastGood`] |
//! | not paying twice after a crash | [`checkpoint`] |
//! | working through many items | [`batch`] |
//!
//! The `sqlite` feature, on by default, has the built-in checkpoint store. `mcp` imports the tools
//! of MCP servers, and `files` reads a folder of text files as a batch's inputs.

pub mod batch;
pub mod checkpoint;

mod cache;
mod schema;
mod status;
mod structured;
mod toolbox;
mod util;

pub use batch::Batch;
pub use cache::LastGood;
pub use status::Status;
pub use structured::{Structured, StructuredLayer};
pub use toolbox::{
    Counter, Format, Snapshot, StreamedCalls, Tool, ToolCall, ToolResult, Toolbox, ToolboxBuilder,
    Turn,
};
#[cfg(feature = "mcp")]
pub use toolbox::{McpServer, McpTool};
