//! A JSON Schema, as it is shown to a model and as it is checked.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tower_belay::repair;

pub(crate) struct Schema {
    pub(crate) json: Value,
    checker: Option<repair::Schema>,
}

impl Schema {
    pub(crate) fn of<T: JsonSchema>() -> Result<Self, String> {
        // Several providers reject `$schema` and `$ref`.
        let settings = SchemaSettings::default().with(|settings| {
            (settings.meta_schema, settings.inline_subschemas) = (None, true);
        });
        Self::new(settings.into_generator().into_root_schema_for::<T>().into())
    }

    pub(crate) fn new(mut json: Value) -> Result<Self, String> {
        // OpenAI refuses a whole request over one object that has no `properties`.
        if json["type"] == "object" && json["properties"].is_null() {
            json["properties"] = json!({});
        }
        let checker = repair::Schema::new(&json).map_err(|error| error.to_string())?;
        Ok(Self { json, checker: Some(checker) })
    }

    /// A server's schema. What cannot be checked here, such as a remote `$ref`, is left to that server.
    #[cfg(feature = "mcp")]
    pub(crate) fn foreign(mut fields: serde_json::Map<String, Value>) -> Self {
        fields.insert("type".into(), "object".into());
        fields.entry("properties").or_insert(json!({}));
        let json = Value::from(fields);
        Self { checker: repair::Schema::foreign(json.clone()), json }
    }

    pub(crate) fn check(&self, value: &Value) -> Result<(), String> {
        self.checker.as_ref().map_or(Ok(()), |it| it.check(value))
    }
}

/// Reads a value that fits its schema. JSON Schema counts `20.0` as an integer, and serde does not.
pub(crate) fn deserialize<T: DeserializeOwned>(mut value: Value) -> serde_json::Result<T> {
    T::deserialize(&value).or_else(|_| {
        make_integers(&mut value);
        T::deserialize(value)
    })
}

fn make_integers(value: &mut Value) {
    /// Past this, a float no longer says which integer was meant.
    const EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    match value {
        Value::Array(elements) => elements.iter_mut().for_each(make_integers),
        Value::Object(fields) => fields.values_mut().for_each(make_integers),
        Value::Number(number) if number.is_f64() => {
            if let Some(whole) = number.as_f64().filter(|it| it.fract() == 0.0 && it.abs() < EXACT)
            {
                *number = (whole as i64).into();
            }
        }
        _ => {}
    }
}
