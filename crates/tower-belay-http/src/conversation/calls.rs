//! Gathers the pieces of a stream's tool calls, which may be interleaved, until each is whole.

use std::collections::VecDeque;

use tower_belay::Failure;

use super::answer::{Event, malformed};
use super::request::{Call, Seal};
use crate::wire::json::Json;

pub(crate) const BROKEN_CALL: &str =
    "a tool call has no name, or arguments that are not a JSON object";

const MOST_OPEN: usize = 256;
const MOST_BYTES: usize = 8 << 20;

/// Some of a call, or all of it.
#[derive(Default)]
pub(super) struct Piece<'a> {
    pub(super) index: Option<u64>,
    pub(super) id: Json<'a>,
    pub(super) name: Json<'a>,
    pub(super) arguments: Json<'a>,
    /// The arguments as a whole, which stand unless pieces of them come.
    pub(super) stated: Json<'a>,
    /// JSON that the backend wants back with this call.
    pub(super) extra: Json<'a>,
}

#[derive(Default)]
struct Open {
    index: Option<u64>,
    id: String,
    name: String,
    arguments: String,
    stated: String,
    extra: String,
    /// A piece of the arguments was not Unicode.
    is_garbled: bool,
}

fn written(value: Json<'_>) -> String {
    match value.as_str() {
        Some(text) => text.into_owned(),
        None if value.is_object() => String::from_utf8_lossy(value.text()).into(),
        None => String::new(),
    }
}

fn is_object(text: &str) -> bool {
    let text = text.trim();
    text.starts_with('{') && text.ends_with('}') && Json::parse(text.as_bytes()).is_ok()
}

impl Open {
    fn extend(&mut self, piece: &Piece) {
        for (known, value) in [(&mut self.id, piece.id), (&mut self.extra, piece.extra)] {
            if known.is_empty() {
                *known = written(value);
            }
        }
        // Some servers repeat the name in every piece, and some send it in pieces.
        let name = written(piece.name);
        if name != self.name && (self.name.is_empty() || self.arguments.is_empty()) {
            self.name += &name;
        }
        self.is_garbled |= [piece.arguments, piece.stated]
            .iter()
            .any(|it| it.is_string() && it.as_str().is_none());
        self.arguments += &written(piece.arguments);
        if !piece.stated.is_null() {
            self.stated = written(piece.stated);
        }
    }

    /// With no id to hold its pieces together, a new name is a new call.
    fn is_other_than(&self, name: Json<'_>) -> bool {
        self.id.is_empty() && !self.name.is_empty() && self.name != written(name)
    }

    fn is_whole(&self) -> bool {
        is_object(&self.arguments)
    }

    /// Gives nothing if a limit or a filter cut the call short.
    fn finish(self, was_cut: bool, events: &mut Vec<Event>) -> Result<(), Failure> {
        let (is_named, is_whole) = (!self.name.is_empty(), self.is_whole());
        let is_blank = matches!(self.arguments.trim(), "" | "null");
        let arguments = match () {
            () if self.is_garbled => {
                return Err(malformed("a tool call's arguments are not Unicode"));
            }
            () if is_named && is_whole => self.arguments.trim().into(),
            () if was_cut => return Ok(()),
            () if is_named && is_object(&self.stated) => self.stated.trim().into(),
            () if is_named && is_blank && self.stated.trim().is_empty() => "{}".into(),
            () => return Err(malformed(BROKEN_CALL)),
        };
        if !self.extra.is_empty() {
            // It may have to travel on one line.
            let data = self.extra.replace(['\n', '\r'], " ");
            events.push(Event::Sealed(Seal { data, is_redacted: false }));
        }
        events.push(Event::Call(Call { id: self.id, name: self.name, arguments }));
        Ok(())
    }

    fn len(&self) -> usize {
        [&self.id, &self.name, &self.arguments, &self.stated, &self.extra]
            .map(String::len)
            .iter()
            .sum()
    }
}

#[derive(Default)]
pub(super) struct OpenCalls(VecDeque<Open>);

impl OpenCalls {
    /// Takes in a piece, and gives the calls that it shows to be over.
    pub(super) fn push(&mut self, piece: &Piece, events: &mut Vec<Event>) -> Result<(), Failure> {
        let (id, is_named) = (piece.id.as_str().unwrap_or_default(), piece.name.has_text());
        // Some servers give every call the same index, or none.
        let open =
            self.0.iter_mut().rfind(|call| call.index == piece.index).filter(|call| {
                match id.is_empty() {
                    true => !is_named || !(call.is_whole() || call.is_other_than(piece.name)),
                    false => call.id.is_empty() || call.id == id || !is_named,
                }
            });
        match open {
            Some(call) => call.extend(piece),
            None if id.is_empty() && !is_named && !piece.arguments.says_anything() => {}
            None => {
                self.give_whole(events)?;
                self.0.push_back_mut(Open { index: piece.index, ..Open::default() }).extend(piece);
            }
        }
        match self.0.len() <= MOST_OPEN && self.0.iter().map(Open::len).sum::<usize>() <= MOST_BYTES
        {
            true => Ok(()),
            false => Err(malformed("the unfinished tool calls are over 256, or over 8 MiB")),
        }
    }

    pub(super) fn has(&self, index: Option<u64>) -> bool {
        self.0.iter().any(|it| it.index == index)
    }

    pub(super) fn give_whole(&mut self, events: &mut Vec<Event>) -> Result<(), Failure> {
        while let Some(call) = self.0.pop_front_if(|it| it.is_whole()) {
            call.finish(false, events)?;
        }
        Ok(())
    }

    /// Gives all that are left. Only the last can be one that was cut without a trace.
    pub(super) fn give_all(
        &mut self,
        was_cut: bool,
        events: &mut Vec<Event>,
    ) -> Result<(), Failure> {
        while let Some(call) = self.0.pop_front() {
            let may_be_cut = self.0.is_empty() || !call.arguments.trim().is_empty();
            call.finish(was_cut && may_be_cut, events)?;
        }
        Ok(())
    }
}
