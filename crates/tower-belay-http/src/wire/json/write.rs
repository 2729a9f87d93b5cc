//! Writes JSON out of pieces of other JSON, which are copied as they were written.

use std::borrow::Cow;

use super::Json;

/// A value that can be written. One that is absent is left out of its object or array.
pub(crate) trait Write {
    fn write(&self, out: &mut Vec<u8>);

    fn is_absent(&self) -> bool {
        false
    }

    fn to_json(&self) -> Vec<u8> {
        let mut out = Vec::new();
        self.write(&mut out);
        out
    }
}

/// `object! { "type": "text", "text": value }`
macro_rules! object {
    ($($key:literal: $value:expr),* $(,)?) => {
        $crate::wire::json::Object::default()$(.with($key, $value))*
    };
}
pub(crate) use object;

#[derive(Default)]
pub(crate) struct Object(Array);

impl Object {
    pub(crate) fn with(mut self, key: &str, value: impl Write) -> Self {
        self.set(key, value);
        self
    }

    pub(crate) fn set(&mut self, key: &str, value: impl Write) {
        if !value.is_absent() {
            self.0.push(key);
            self.0.0.push(b':');
            value.write(&mut self.0.0);
        }
    }

    pub(crate) fn with_nulls(self, keys: &[&str]) -> Self {
        keys.iter().fold(self, |object, key| object.with(key, NULL))
    }

    /// With all of `other`'s fields, which must be new.
    pub(crate) fn and(mut self, mut other: Self) -> Self {
        self.0.append(&mut other.0);
        self
    }

    pub(crate) fn non_empty(self) -> Option<Self> {
        self.0.non_empty().map(Self)
    }
}

#[derive(Default)]
pub(crate) struct Array(Vec<u8>);

impl Array {
    pub(crate) fn bytes(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn push(&mut self, value: impl Write) {
        if !value.is_absent() {
            self.0.extend((!self.is_empty()).then_some(b','));
            value.write(&mut self.0);
        }
    }

    /// Moves all of `other`'s elements here.
    pub(crate) fn append(&mut self, other: &mut Self) {
        self.push(Verbatim(&std::mem::take(&mut other.0)));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn non_empty(self) -> Option<Self> {
        (!self.is_empty()).then_some(self)
    }
}

impl<T: Write> FromIterator<T> for Array {
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
        let mut array = Self::default();
        values.into_iter().for_each(|it| array.push(it));
        array
    }
}

/// One string made of several, whose escapes need no decoding.
#[derive(Default)]
pub(crate) struct Text(Vec<u8>);

impl Text {
    /// `separator` is written as it would be inside quotes.
    pub(crate) fn push(&mut self, separator: &str, string: Json<'_>) {
        self.extend(separator, string.inside_quotes().unwrap_or_default());
    }

    pub(crate) fn append(&mut self, separator: &str, more: &Self) {
        self.extend(separator, &more.0);
    }

    fn extend(&mut self, separator: &str, inside: &[u8]) {
        if !self.0.is_empty() && !inside.is_empty() {
            self.0.extend_from_slice(separator.as_bytes());
        }
        self.0.extend_from_slice(inside);
    }

    /// `None` if it is not Unicode.
    pub(crate) fn decoded(&self) -> Option<String> {
        serde_json::from_slice(&self.to_json()).ok()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn is_blank(&self) -> bool {
        !matches!(self.0.trim_ascii_start(), [b'!'..=b'[' | b']'..=b'~', ..])
            && self.decoded().is_some_and(|it| it.trim().is_empty())
    }

    pub(crate) fn non_empty(self) -> Option<Self> {
        (!self.is_empty()).then_some(self)
    }
}

/// Anything but a string is empty.
impl From<Json<'_>> for Text {
    fn from(string: Json<'_>) -> Self {
        Self(string.inside_quotes().unwrap_or_default().into())
    }
}

impl From<&str> for Text {
    fn from(text: &str) -> Self {
        Json(&text.to_json()).into()
    }
}

/// A value that is written as `null` if it is absent.
pub(crate) struct OrNull<T>(pub(crate) T);

impl<T: Write> Write for OrNull<T> {
    fn write(&self, out: &mut Vec<u8>) {
        if self.0.is_absent() { NULL.write(out) } else { self.0.write(out) }
    }
}

/// Text that is JSON already. Unlike a [`Json`], it is written even if it is `null`.
pub(crate) struct Verbatim<'a>(pub(crate) &'a [u8]);

pub(crate) const NULL: Verbatim<'_> = Verbatim(b"null");

impl Write for Verbatim<'_> {
    fn write(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self.0);
    }

    fn is_absent(&self) -> bool {
        self.0.is_empty()
    }
}

impl Write for Json<'_> {
    fn write(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self.0);
    }

    fn is_absent(&self) -> bool {
        self.is_null()
    }
}

impl<T: Write> Write for Option<T> {
    fn write(&self, out: &mut Vec<u8>) {
        self.iter().for_each(|value| value.write(out));
    }

    fn is_absent(&self) -> bool {
        self.as_ref().is_none_or(T::is_absent)
    }
}

impl<T: Write + ?Sized> Write for &T {
    fn write(&self, out: &mut Vec<u8>) {
        T::write(self, out);
    }

    fn is_absent(&self) -> bool {
        T::is_absent(self)
    }
}

impl Write for Object {
    fn write(&self, out: &mut Vec<u8>) {
        enclose(out, b"{}", &self.0.0);
    }
}

impl Write for Array {
    fn write(&self, out: &mut Vec<u8>) {
        enclose(out, b"[]", &self.0);
    }
}

impl Write for Text {
    fn write(&self, out: &mut Vec<u8>) {
        enclose(out, b"\"\"", &self.0);
    }
}

fn enclose(out: &mut Vec<u8>, [open, close]: &[u8; 2], inside: &[u8]) {
    out.reserve(inside.len() + 2);
    out.push(*open);
    out.extend_from_slice(inside);
    out.push(*close);
}

macro_rules! by_serde {
    ($($type:ty),*) => {$(
        impl Write for $type {
            fn write(&self, out: &mut Vec<u8>) {
                serde_json::to_writer(out, self).expect("a vector takes any bytes");
            }
        }
    )*};
}

by_serde!(str, String, Cow<'_, str>, bool, u64, usize, serde_json::Value);
