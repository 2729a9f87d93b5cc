//! Changes one field of a JSON object in its bytes, so that order, spacing and numbers all survive.

use std::fmt;

use serde::Deserializer as _;
use serde::de::{MapAccess, Visitor};
use serde_json::value::RawValue;

/// The text of the field called `name`. The outer `None` means that `json` is not an object.
pub(crate) fn field<'a>(json: &'a [u8], name: &str) -> Option<Option<&'a str>> {
    struct Find<'n>(&'n str);

    impl<'de> Visitor<'de> for Find<'_> {
        type Value = Option<&'de str>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
            let mut found = None;
            while let Some((key, value)) = map.next_entry::<String, &RawValue>()? {
                found = if key == self.0 { Some(value.get()) } else { found };
            }
            Ok(found)
        }
    }
    serde_json::Deserializer::from_slice(json).deserialize_map(Find(name)).ok()
}

/// `json` with its field `name` set to `value`, which is JSON text.
pub(crate) fn with_field(json: &[u8], name: &str, value: &[u8]) -> Option<Vec<u8>> {
    if let Some(old) = field(json, name)? {
        let start = old.as_ptr().addr() - json.as_ptr().addr();
        return Some([&json[..start], value, &json[start + old.len()..]].concat());
    }
    let fields = json.trim_ascii_start().strip_prefix(b"{")?;
    let comma: &[u8] = if fields.trim_ascii() == b"}" { b"" } else { b"," };
    Some([format!("{{\"{name}\":").as_bytes(), value, comma, fields].concat())
}
