//! gRPC, as tonic speaks it.

mod deadline;
mod layer;
mod messages;
mod status;

pub(crate) use self::deadline::{announce, bounded_run};
pub use self::layer::{Grpc, GrpcLayer};
pub(crate) use self::messages::MessageReader;
pub(crate) use self::status::status_for;
