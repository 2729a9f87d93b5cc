//! Takes JSON apart, for code that rebuilds it.

use super::{Cursor, Invalid, Json};

impl<'a> Json<'a> {
    /// For text that has been checked, or that we wrote.
    pub(crate) fn trusted(text: &'a [u8]) -> Self {
        Self(text)
    }

    /// The value of `key`, without reading what follows it.
    pub(crate) fn first(self, key: &str) -> Self {
        let found = self.try_fields(|name, value| if name == key { Err(value) } else { Ok(()) });
        found.err().unwrap_or_default()
    }

    pub(crate) fn is_false(self) -> bool {
        self.0 == b"false"
    }

    /// The values of `keys`, in one pass. One that is missing is `null`.
    pub(crate) fn pick<const N: usize>(self, keys: [&str; N]) -> [Self; N] {
        let mut values = [Self::NULL; N];
        self.fields(|key, value| {
            keys.iter()
                .position(|it| it.as_bytes() == key)
                .into_iter()
                .for_each(|at| values[at] = value);
        });
        values
    }

    pub(crate) fn get(self, key: &str) -> Self {
        self.pick([key])[0]
    }

    /// The text of a string that needs no escapes, such as a type or a role. Anything else is empty.
    pub(crate) fn word(self) -> &'a str {
        self.inside_quotes().and_then(|it| str::from_utf8(it).ok()).unwrap_or_default()
    }

    pub(crate) fn is_string(self) -> bool {
        self.inside_quotes().is_some()
    }

    /// Whether it is a string with anything in it, even if only a space.
    pub(crate) fn has_text(self) -> bool {
        self.inside_quotes().is_some_and(|it| !it.is_empty())
    }

    pub(crate) fn is_array(self) -> bool {
        self.0.starts_with(b"[")
    }

    pub(crate) fn as_f64(self) -> Option<f64> {
        self.number()?.parse().ok()
    }

    /// Visits each element until one fails.
    pub(crate) fn try_elements<E>(
        self,
        mut visit: impl FnMut(Self) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut result = Ok(());
        _ = Cursor::trusting_strings(self.0).array(|cursor| {
            result = visit(cursor.value()?);
            result.as_ref().map(drop).map_err(|_| Invalid(0))
        });
        result
    }

    /// Visits each field until one fails.
    pub(crate) fn try_fields<E>(
        self,
        mut visit: impl FnMut(&str, Self) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut result = Ok(());
        _ = Cursor::trusting_strings(self.0).object(|key, cursor| {
            result = visit(&String::from_utf8_lossy(key), cursor.value()?);
            result.as_ref().map(drop).map_err(|_| Invalid(0))
        });
        result
    }

    /// A copy of an object, without the fields in `left_out`.
    pub(crate) fn without(self, left_out: &[&str]) -> super::Object {
        let mut copy = super::Object::default();
        self.fields(|key, value| {
            let key = String::from_utf8_lossy(key);
            if !left_out.contains(&&*key) {
                copy.set(&key, super::Verbatim(value.0));
            }
        });
        copy
    }
}
