//! Model APIs: what a request asks for, what an answer amounts to, and what both cost.

mod apis;
mod background;
mod conversation;
pub(crate) mod doubt;
mod effect;
mod estimate;
mod findings;
mod issued;
#[cfg(feature = "translate")]
pub(crate) mod items;
mod meter;
mod output;
pub(crate) mod path;
mod prompt;
pub(crate) mod records;
mod references;
mod report;
mod request;
mod response;
pub(crate) mod sent_keys;
mod skim;
mod stream;
mod stream_asked;
mod tally;
pub(crate) mod text;
pub(crate) mod usage;

pub(crate) use self::background::Background;
#[cfg(feature = "mcp")]
pub(crate) use self::conversation::NamedRun;
pub(crate) use self::conversation::{conversation_of, remember_run, run_of};
pub(crate) use self::effect::effect;
pub(crate) use self::issued::{Issued, StoredTokens};
pub use self::issued::{Owner, StoredIds};
pub(crate) use self::meter::Granted;
pub use self::meter::{strict_token_meter, token_meter};
pub(crate) use self::output::Home;
pub use self::records::Records;
pub(crate) use self::references::Need;
#[cfg(feature = "translate")]
pub(crate) use self::report::Dropped;
pub use self::report::Report;
pub(crate) use self::request::{ModelRequest, asks_for_stream};
pub(crate) use self::skim::Skim;
pub(crate) use self::stream::{Progress, Stage, cut_short};
pub(crate) use self::stream_asked::{StreamAsked, listen_for_stream, note_stream};
pub(crate) use self::tally::{Asked, Tally};
