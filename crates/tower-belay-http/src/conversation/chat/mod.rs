//! OpenAI's chat completions.

mod listen;
mod read;
mod speak;
mod write;

pub(super) use self::listen::Chunks;
pub(super) use self::read::read;
pub(super) use self::speak::{Voice, write_answer, write_usage};
pub(super) use self::write::write;
