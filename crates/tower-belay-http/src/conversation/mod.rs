//! One form for requests and answers, and a codec for each API. There is no I/O here.
//!
//! What a turn becomes depends only on the turns before it, so that prompt caches survive.

mod answer;
mod api;
mod calls;
mod chat;
mod draft;
#[cfg(feature = "repair")]
pub(crate) mod expected;
#[cfg(feature = "repair")]
pub(crate) mod heard;
#[cfg(feature = "repair")]
pub(crate) mod history;
pub(crate) mod ids;
mod messages;
mod quirks;
mod request;
pub(crate) mod responses;
mod schema;
pub(crate) mod seal;
mod target;

pub(crate) use self::answer::{Answer, Caller, Event, Listener, Speaker, malformed};
pub(crate) use self::api::Codec;
pub use self::api::ModelApi;
#[cfg(feature = "repair")]
pub(crate) use self::calls::BROKEN_CALL;
pub(crate) use self::draft::Draft;
pub(crate) use self::quirks::{Ids, Quirks};
pub(crate) use self::request::{Unsupported, unsupported};
pub(crate) use self::target::{LATER_SYSTEM, Target};
