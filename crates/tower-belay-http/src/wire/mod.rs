//! Bytes: bodies, replay, connections, framing, compression, JSON text, and the bound on memory.

mod body;
mod buffer;
#[cfg(feature = "translate")]
pub(crate) mod cache;
mod connections;
pub(crate) mod decode;
pub(crate) mod errors;
pub(crate) mod framing;
#[cfg(feature = "tonic")]
pub(crate) mod grpc_timeout;
pub(crate) mod idempotency;
pub(crate) mod json;
mod limit;
pub(crate) mod media;
pub(crate) mod redact;
mod replay;
pub(crate) mod secrets;
mod spellings;
pub(crate) mod splice;
pub(crate) mod unnamed_secrets;

use std::any::Any;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use self::body::Body;
pub(crate) use self::buffer::Buffer;
pub use self::connections::{ConnectionSettings, Connections};
pub use self::limit::BufferLimit;
pub(crate) use self::replay::Sends;
pub use self::replay::{Replay, ReplayLayer, Replaying};

/// A protected HTTP service, with its type erased.
pub type HttpService = tower::util::BoxCloneSyncService<
    http::Request<Replay>,
    http::Response<Body>,
    tower_belay::Failure,
>;

/// Our locks guard state that is valid between any two statements, so poisoning means nothing.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// `value` as a `T`, if it is one, so that a body of our own is not wrapped a second time.
fn downcast<T: 'static, V: 'static>(value: V) -> Result<T, V> {
    let mut value = Some(value);
    let same = (&mut value as &mut dyn Any).downcast_mut::<Option<T>>().and_then(Option::take);
    same.ok_or_else(|| value.expect("it is taken only if it is a `T`"))
}
