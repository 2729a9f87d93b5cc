//! Carries a model's reasoning through a caller that speaks another API.
//!
//! Some models refuse a conversation that lacks their own reasoning, and most refuse another's. So it
//! is marked on its way to the caller, given back to its author, and taken out for any other backend.

use super::request::{Seal, Thought};
use crate::wire::json::{Json, Text};

/// Begins a signature, or a reasoning item's encrypted content, that is of our making.
pub(crate) const MARK: &str = "belay:";
/// A field of a chat turn. It has a line for each thought: its author, its length in
/// `reasoning_content` or `-` if it is redacted, and its seal.
pub(crate) const SIGNATURES: &str = "belay_signatures";
const REDACTED: &str = "!";

impl Seal {
    pub(super) fn new(data: Json<'_>, is_redacted: bool) -> Self {
        Self { data: data.as_str().unwrap_or_default().into(), is_redacted }
    }

    /// For a caller that has one field for each thought's seal.
    pub(super) fn marked(&self, tag: &str) -> String {
        format!("{MARK}{tag}:{}{}", if self.is_redacted { REDACTED } else { "" }, self.data)
    }

    /// The same, with the thought after it, for callers that may not send its text back as it was.
    pub(super) fn marked_with(&self, tag: &str, thought: &Text) -> Text {
        let mut marked = Text::from(&*self.marked(tag));
        marked.append(r"\n", thought);
        marked
    }

    /// For a chat caller. `length` is that of the thought's text.
    pub(super) fn line(&self, tag: &str, length: usize) -> String {
        let length = if self.is_redacted { "-".into() } else { length.to_string() };
        format!("{tag} {length} {}\n", self.data)
    }
}

impl Thought {
    pub(super) fn unmarked(text: Text, marked: Json<'_>) -> Self {
        let marked = marked.as_str().unwrap_or_default();
        let Some((tag, data)) = marked.strip_prefix(MARK).and_then(|it| it.split_once(':')) else {
            return Self { text, ..Self::default() };
        };
        let (data, text) =
            data.split_once('\n').map_or((data, text), |(data, own)| (data, own.into()));
        let hidden = data.strip_prefix(REDACTED);
        let seal = Seal { data: hidden.unwrap_or(data).into(), is_redacted: hidden.is_some() };
        Self { text, author: Some(tag.into()), seal }
    }

    /// The thoughts that a chat turn's `reasoning` came from, if its `lines` account for all of it.
    pub(super) fn from_lines(mut reasoning: &str, lines: &str) -> Option<Vec<Self>> {
        let thought = |line: &str| {
            let (tag, rest) = line.split_once(' ')?;
            let (length, data) = rest.split_once(' ')?;
            let (is_redacted, text) = (length == "-", reasoning);
            let length = if is_redacted { 0 } else { length.parse().ok()? };
            reasoning = text.get(length..)?;
            let seal = Seal { data: data.into(), is_redacted };
            Some(Self { text: text[..length].into(), author: Some(tag.into()), seal })
        };
        lines.lines().map(thought).collect::<Option<_>>().filter(|_| reasoning.is_empty())
    }
}
