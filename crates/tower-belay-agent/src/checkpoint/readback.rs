//! Checks that a result will come back from its JSON as it went in.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::{RawValue, to_raw_value};
use serde_value::{Value, to_value};

/// The JSON of `result`, or why it would not give the same result back.
pub(super) fn to_json<T: Serialize + DeserializeOwned>(
    result: &T,
) -> Result<Box<RawValue>, String> {
    let json = to_raw_value(result).map_err(|error| format!("it is not JSON: {error}"))?;
    let read: T = serde_json::from_str(json.get())
        .map_err(|error| format!("its JSON cannot be read back: {error}"))?;
    // JSON cannot be compared in its place: it has one `null` for `None`, `Some(None)` and NaN.
    match to_value(result).ok().map(unordered) == to_value(&read).ok().map(unordered) {
        true => Ok(json),
        false => {
            Err("its JSON reads back as another value, as that of NaN or `Some(None)` does".into())
        }
    }
}

/// A set may come back in any order.
fn unordered(value: Value) -> Value {
    match value {
        Value::Seq(items) => {
            let mut items: Vec<_> = items.into_iter().map(unordered).collect();
            items.sort();
            Value::Seq(items)
        }
        Value::Map(map) => {
            Value::Map(map.into_iter().map(|(key, it)| (key, unordered(it))).collect())
        }
        Value::Option(inner) => Value::Option(inner.map(|it| unordered(*it).into())),
        Value::Newtype(inner) => Value::Newtype(unordered(*inner).into()),
        other => other,
    }
}
