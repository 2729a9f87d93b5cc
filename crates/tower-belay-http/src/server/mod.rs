//! The server edge.

#[cfg(any(feature = "axum", feature = "tonic"))]
mod layer;
mod respond;

#[cfg(any(feature = "axum", feature = "tonic"))]
pub use self::layer::{Server, ServerLayer};
pub use self::respond::{Respond, RespondLayer, Respondable};
