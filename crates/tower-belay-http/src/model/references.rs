//! The ids in a request of things that a backend has stored.

use super::request::name;
use crate::wire::json::Json;

/// No conversation names so many.
const MOST_IDS: usize = 20_000;

/// How a request depends on an id.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Need {
    /// It continues this response or conversation.
    Continues,
    /// It stands for an item of an earlier response.
    Item,
    /// A file, a container or a store of vectors, which may have been made elsewhere.
    Attachment,
    /// The request holds what the id names too, so any backend can serve it.
    Mention,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct References {
    ids: Vec<(String, Need)>,
    pub(crate) has_too_many: bool,
}

impl References {
    /// `id` is a string, or an object that has one.
    pub(super) fn add(&mut self, id: Json<'_>, need: Need) {
        if id.is_object() {
            id.each("id", &mut |it| self.add_text(it, need));
            id.each("file_ids/*", &mut |it| self.add_text(it, need));
        }
        self.add_text(id, need);
    }

    fn add_text(&mut self, id: Json<'_>, need: Need) {
        self.has_too_many |= self.ids.len() == MOST_IDS;
        self.ids.extend(name(id).filter(|_| !self.has_too_many).map(|it| (it, need)));
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = (&str, Need)> {
        self.ids.iter().map(|(id, need)| (&**id, *need))
    }

    pub(crate) fn continued(&self) -> impl Iterator<Item = &str> {
        self.all().filter(|it| it.1 == Need::Continues).map(|it| it.0)
    }
}
