//! Reads JSON where it lies. No tree is built, so memory does not depend on the text's shape.
//!
//! A path is keys joined by `/`, with `*` for any element of an array: `choices/*/delta/content`.

mod cursor;
mod paths;
mod scan;
#[cfg(test)]
mod tests;
#[cfg(feature = "translate")]
mod walk;
#[cfg(feature = "translate")]
mod write;

use std::borrow::Cow;
use std::ops::Range;

pub(crate) use self::cursor::{Cursor, Invalid};
pub(crate) use self::paths::Paths;
#[cfg(feature = "translate")]
pub(crate) use self::write::{Array, NULL, Object, OrNull, Text, Verbatim, Write, object};

/// The text of one valid JSON value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Json<'a>(&'a [u8]);

impl Default for Json<'_> {
    fn default() -> Self {
        Self::NULL
    }
}

impl<'a> Json<'a> {
    pub(crate) const NULL: Self = Self(b"null");

    pub(crate) fn parse(text: &'a [u8]) -> Result<Self, Invalid> {
        let mut cursor = Cursor::new(text);
        let value = cursor.value()?;
        cursor.end().map(|()| value)
    }

    pub(crate) fn text(self) -> &'a [u8] {
        self.0
    }

    /// Where it is in `whole`, which it must have been read from.
    pub(crate) fn range_in(self, whole: &[u8]) -> Range<usize> {
        let start = self.0.as_ptr().addr() - whole.as_ptr().addr();
        start..start + self.0.len()
    }

    pub(crate) fn is_null(self) -> bool {
        self.0 == b"null"
    }

    pub(crate) fn is_true(self) -> bool {
        self.0 == b"true"
    }

    pub(crate) fn is_object(self) -> bool {
        self.0.starts_with(b"{")
    }

    /// What is between a string's quotes, with its escapes as they are.
    pub(crate) fn inside_quotes(self) -> Option<&'a [u8]> {
        self.0.strip_prefix(b"\"")?.strip_suffix(b"\"")
    }

    pub(crate) fn as_str(self) -> Option<Cow<'a, str>> {
        match self.inside_quotes()? {
            inside if inside.contains(&b'\\') => {
                serde_json::from_slice(self.0).ok().map(Cow::Owned)
            }
            inside => str::from_utf8(inside).ok().map(Cow::Borrowed),
        }
    }

    /// A string, or a number as it is written.
    pub(crate) fn as_text(self) -> Option<Cow<'a, str>> {
        self.as_str().or_else(|| self.number().map(Cow::Borrowed))
    }

    pub(crate) fn as_u64(self) -> Option<u64> {
        self.number()?.parse().ok()
    }

    fn number(self) -> Option<&'a str> {
        matches!(self.0, [b'-' | b'0'..=b'9', ..]).then(|| str::from_utf8(self.0).ok())?
    }

    /// Whether it holds anything other than nulls, `false` and blank strings.
    pub(crate) fn says_anything(self) -> bool {
        fn says(cursor: &mut Cursor<'_>, depth: u8) -> Result<(), Invalid> {
            let blank = |value: Json<'_>| match value.inside_quotes() {
                Some([b'!'..=b'[' | b']'..=b'~', ..]) => false,
                Some(_) => value.as_str().is_some_and(|it| it.trim().is_empty()),
                None => matches!(value.0, b"null" | b"false"),
            };
            match cursor.peek() {
                Some(b'{') if depth < 32 => cursor.object(|_, cursor| says(cursor, depth + 1)),
                Some(b'[') if depth < 32 => cursor.array(|cursor| says(cursor, depth + 1)),
                // An error is the way to stop early.
                _ => blank(cursor.value()?).then_some(()).ok_or(Invalid(0)),
            }
        }
        says(&mut Cursor::trusting_strings(self.0), 0).is_err()
    }

    /// Visits each field, if it is an object.
    pub(crate) fn fields(self, mut visit: impl FnMut(&[u8], Self)) {
        let field = |key: &[u8], cursor: &mut Cursor<'a>| cursor.value().map(|it| visit(key, it));
        _ = Cursor::trusting_strings(self.0).object(field);
    }

    /// Visits each element, if it is an array.
    pub(crate) fn elements(self, mut visit: impl FnMut(Self)) {
        _ = Cursor::trusting_strings(self.0).array(|cursor| cursor.value().map(&mut visit));
    }

    /// Visits each value at `path`. Every call reads the text again: see [`Paths`] for many at once.
    pub(crate) fn each(self, path: &str, visit: &mut dyn FnMut(Self)) {
        match path.split_once('/').unwrap_or((path, "")) {
            _ if path.is_empty() => visit(self),
            ("*", rest) => self.elements(|element| element.each(rest, visit)),
            (name, rest) => self.fields(|key, value| {
                if key == name.as_bytes() {
                    value.each(rest, visit);
                }
            }),
        }
    }

    /// The first answer that `pick` gives for a value at `path`.
    pub(crate) fn find<T>(self, path: &str, pick: impl Fn(Self) -> Option<T>) -> Option<T> {
        let mut found = None;
        self.each(path, &mut |value| found = found.take().or_else(|| pick(value)));
        found
    }
}
