//! OpenAI's Responses.

mod echo;
mod listen;
mod read;
mod speak;
mod tools;
mod write;

pub(super) use self::echo::Echo;
pub(super) use self::listen::Items;
pub(super) use self::read::read;
pub(crate) use self::speak::output_text;
pub(super) use self::speak::{Voice, write_answer, write_usage};
pub(super) use self::write::write;

/// The least `max_output_tokens` that OpenAI takes.
pub(crate) const LEAST_LIMIT: u64 = 16;
