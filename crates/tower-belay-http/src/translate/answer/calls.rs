//! Gathers the pieces of a chat stream's tool calls, which may be interleaved, until each is whole.

use std::collections::VecDeque;

use tower_belay::Failure;

use super::malformed;
use crate::wire::json::Json;

const MOST_OPEN: usize = 256;
const MOST_BYTES: usize = 8 << 20;

#[derive(Default)]
pub(super) struct Call {
    index: Option<u64>,
    pub(super) id: String,
    pub(super) name: String,
    arguments: String,
    /// A piece of them was not Unicode.
    is_garbled: bool,
    /// JSON that the backend wants back with this call.
    pub(super) extra: String,
}

impl Call {
    /// Adds a piece, or all of it.
    pub(super) fn extend(&mut self, piece: Json<'_>) {
        let [id, function, extra] = piece.pick(["id", "function", "extra_content"]);
        let [name, arguments] = function.pick(["name", "arguments"]);
        let written = |value: Json<'_>| match value.as_str() {
            Some(text) => text.into_owned(),
            None if value.is_object() => String::from_utf8_lossy(value.text()).into(),
            None => String::new(),
        };
        for (known, value) in [(&mut self.id, id), (&mut self.extra, extra)] {
            if known.is_empty() {
                *known = written(value);
            }
        }
        // Some servers repeat the name in every piece, and some send it in pieces.
        let name = written(name);
        if name != self.name && (self.name.is_empty() || self.arguments.is_empty()) {
            self.name += &name;
        }
        self.is_garbled |= arguments.is_string() && arguments.as_str().is_none();
        self.arguments += &written(arguments);
    }

    /// `None` if a limit on tokens cut the call short.
    pub(super) fn input(&self, was_cut: bool) -> Result<Option<Json<'_>>, Failure> {
        match self.whole_input() {
            _ if self.is_garbled => Err(malformed("a tool call's arguments are not Unicode")),
            Some(input) if !self.name.is_empty() => Ok(Some(input)),
            _ if was_cut => Ok(None),
            None if !self.name.is_empty() && self.arguments.trim().is_empty() => {
                Ok(Json::parse(b"{}").ok())
            }
            _ => Err(malformed("a tool call has no name, or arguments that are not a JSON object")),
        }
    }

    fn whole_input(&self) -> Option<Json<'_>> {
        let text =
            Some(self.arguments.trim()).filter(|it| it.starts_with('{') && it.ends_with('}'))?;
        Json::parse(text.as_bytes()).ok()
    }

    fn len(&self) -> usize {
        self.id.len() + self.name.len() + self.arguments.len() + self.extra.len()
    }
}

#[derive(Default)]
pub(super) struct OpenCalls(VecDeque<Call>);

impl OpenCalls {
    /// Takes in a piece, and gives the calls that it shows to be over.
    pub(super) fn push(&mut self, piece: Json<'_>) -> Result<Vec<Call>, Failure> {
        let [index, id, function] = piece.pick(["index", "id", "function"]);
        let (index, id, is_named) =
            (index.as_u64(), id.as_str().unwrap_or_default(), function.get("name").has_text());
        // Some servers give every call the same index, or none.
        let open = self.0.iter_mut().rfind(|call| call.index == index).filter(|call| {
            match id.is_empty() {
                true => !(is_named && call.whole_input().is_some()),
                false => call.id.is_empty() || call.id == id || !is_named,
            }
        });
        let mut over = Vec::new();
        match open {
            Some(call) => call.extend(piece),
            None if id.is_empty() && !function.says_anything() => {}
            None => {
                over.extend(std::iter::from_fn(|| {
                    self.0.pop_front_if(|it| it.whole_input().is_some())
                }));
                self.0.push_back_mut(Call { index, ..Call::default() }).extend(piece);
            }
        }
        match self.0.len() <= MOST_OPEN && self.0.iter().map(Call::len).sum::<usize>() <= MOST_BYTES
        {
            true => Ok(over),
            false => Err(malformed("the unfinished tool calls are over 256, or over 8 MiB")),
        }
    }

    pub(super) fn take(&mut self) -> VecDeque<Call> {
        std::mem::take(&mut self.0)
    }
}
