//! The JSON of tools' arguments and schemas, for a layer that compares or lists them.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

/// Neither Anthropic nor OpenAI takes these keywords at the root of a tool's schema.
pub const NOT_AT_THE_ROOT: [&str; 5] = ["oneOf", "anyOf", "allOf", "enum", "not"];

/// One spelling for arguments that mean the same: `5.0` is `5`, a field that is `null` is not there,
/// and fields are in order.
///
/// ```
/// use serde_json::json;
///
/// let arguments = json!({ "a": [5.0, 5.5, null, 1e300], "b": { "c": null } });
/// assert_eq!(tower_belay::json::normalised(arguments), json!({ "a": [5, 5.5, null, 1e300], "b": {} }));
/// ```
pub fn normalised(value: Value) -> Value {
    match value {
        Value::Number(it)
            if let Some(whole) = it.as_f64().filter(|it| it.fract() == 0.0 && it.abs() < 1e15) =>
        {
            (whole as i64).into()
        }
        Value::Array(items) => items.into_iter().map(normalised).collect(),
        Value::Object(mut fields) => {
            fields.sort_keys();
            let given = fields.into_iter().filter(|(_, value)| !value.is_null());
            given.map(|(name, value)| (name, normalised(value))).collect()
        }
        other => other,
    }
}

/// A tool's schema as one object that takes the properties of every branch at its root. It takes more
/// than `schema` does, so check a call against the original.
pub fn without_root_union(schema: &Value) -> Value {
    let has_union = |root: &&Map<_, _>| NOT_AT_THE_ROOT.iter().any(|it| root.contains_key(*it));
    let Some(mut root) = schema.as_object().filter(has_union).cloned() else {
        return schema.clone();
    };
    let mut choices = BTreeMap::<&String, Vec<&Value>>::new();
    let mut required = Vec::from_iter(list(&schema["required"]));
    for keyword in NOT_AT_THE_ROOT {
        root.remove(keyword);
        for branch in list(&schema[keyword]) {
            let referred =
                branch["$ref"].as_str().and_then(|it| schema.pointer(it.strip_prefix('#')?));
            let branch = referred.unwrap_or(branch);
            for (name, property) in branch["properties"].as_object().into_iter().flatten() {
                let known = choices.entry(name).or_default();
                known.extend((!known.contains(&property)).then_some(property));
            }
            required.extend(list(&branch["required"]).filter(|_| keyword == "allOf"));
        }
    }
    let mut properties = schema["properties"].as_object().cloned().unwrap_or_default();
    for (name, known) in choices {
        properties.entry(name).or_insert_with(|| match known[..] {
            [only] => only.clone(),
            _ => json!({ "anyOf": known }),
        });
    }
    required.sort_by_key(|it| it.as_str());
    required.dedup();
    root.extend([("properties".into(), properties.into()), ("required".into(), json!(required))]);
    root.into()
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}
