//! A JSON Schema, and its complaints in words that a model can act on.

use jsonschema::Validator;
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::Value;

use crate::util::cut;

const MOST_COMPLAINTS: usize = 5;
const LONGEST_COMPLAINT: usize = 300;

pub(crate) struct Schema {
    pub(crate) json: Value,
    validator: Validator,
}

impl Schema {
    pub(crate) fn of<T: JsonSchema>() -> Result<Self, String> {
        // Several providers reject `$schema` and `$ref`.
        let settings = SchemaSettings::default().with(|settings| {
            (settings.meta_schema, settings.inline_subschemas) = (None, true);
        });
        Self::new(settings.into_generator().into_root_schema_for::<T>().into())
    }

    pub(crate) fn new(json: Value) -> Result<Self, String> {
        let validator = jsonschema::validator_for(&json).map_err(|error| error.to_string())?;
        Ok(Self { json, validator })
    }

    /// Complaints name places and rules, never the values, because they end up in logs.
    pub(crate) fn check(&self, value: &Value) -> Result<(), String> {
        let complaints = self.validator.iter_errors(value).take(MOST_COMPLAINTS).map(|error| {
            let mut complaint = match error.instance_path().as_str() {
                "" => error.masked().to_string(),
                path => format!("at {path}: {}", error.masked()),
            };
            cut(&mut complaint, LONGEST_COMPLAINT);
            complaint
        });
        let complaints: Vec<_> = complaints.collect();
        if complaints.is_empty() { Ok(()) } else { Err(complaints.join("; ")) }
    }
}
