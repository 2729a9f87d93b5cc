//! Each API enforces a JSON schema only if it keeps to that API's subset.

use std::collections::HashSet;
use std::rc::Rc;

use tower_belay::json::{NOT_AT_THE_ROOT, without_root_union};

use crate::wire::json::{Array, Json, Object, Verbatim, Write};

const DEEPEST: u8 = 32;
const MAPS: &[&str] = &["properties", "$defs", "definitions"];
const LISTS: &[&str] = &["anyOf", "allOf", "oneOf", "prefixItems"];
const BOUNDS: &[&str] = &[
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minLength",
    "maxLength",
    "maxItems",
];

/// A tool's schema as every API takes it: an object with `properties`. With it comes any keyword that was lost.
pub(super) fn for_a_tool(schema: Json<'_>) -> (Vec<u8>, Option<&'static str>) {
    let mut found = NOT_AT_THE_ROOT.into_iter().zip(schema.pick(NOT_AT_THE_ROOT));
    let lost = found.find(|it| !it.1.is_null()).map(|it| it.0);
    let whole = lost.and_then(|_| serde_json::from_slice(schema.text()).ok());
    let merged = whole.map(|it| without_root_union(&it).to_json());
    let schema = merged.as_deref().map_or(schema, Json::trusted);
    let repaired = match schema.pick(["type", "properties"]) {
        [kind, properties] if kind.word() == "object" && properties.is_object() => schema.to_json(),
        [_, properties] => {
            let properties = if properties.is_object() { properties.text() } else { b"{}" };
            let rest = schema.without(&["type", "properties"]);
            rest.with("type", "object").with("properties", Verbatim(properties)).to_json()
        }
    };
    (repaired, lost)
}

/// The schema as the messages API takes it, with every object closed, or else the keyword in the way.
pub(super) fn for_messages(schema: Json<'_>) -> Result<Object, &'static str> {
    let mut references = Vec::new();
    let closed = close(schema, &"#".into(), DEEPEST, &mut references)?;
    // Each round removes the references that lead no further, so only a cycle stays.
    for _ in 0..DEEPEST {
        let referrers: HashSet<_> = references.iter().map(|(from, _)| from.clone()).collect();
        references.retain(|(_, to)| referrers.contains(*to));
    }
    if references.is_empty() { Ok(closed) } else { Err("recursion") }
}

/// `within` is how the schema would refer to itself. `references` gains what refers to what.
fn close<'a>(
    schema: Json<'a>,
    within: &Rc<str>,
    depth: u8,
    references: &mut Vec<(Rc<str>, &'a str)>,
) -> Result<Object, &'static str> {
    let (depth, mut closed) = (depth.checked_sub(1).ok_or("nesting")?, Object::default());
    let [kind, properties, others] = schema.pick(["type", "properties", "additionalProperties"]);
    schema.try_fields(|key, value| {
        match key {
            _ if let Some(bound) = BOUNDS.iter().find(|it| **it == key) => return Err(*bound),
            "minItems" if value.as_u64() > Some(1) => return Err("minItems"),
            "$ref" => {
                references.push((within.clone(), value.word()));
                closed.set(key, value);
            }
            "items" if value.is_object() => {
                closed.set(key, close(value, within, depth, references)?)
            }
            _ if MAPS.contains(&key) => {
                let mut map = Object::default();
                value.try_fields(|name, inner| {
                    let own = format!("#/{key}/{name}").into();
                    let within = if key == "properties" { within } else { &own };
                    close(inner, within, depth, references).map(|inner| map.set(name, inner))
                })?;
                closed.set(key, map);
            }
            _ if LISTS.contains(&key) => {
                let mut list = Array::default();
                value.try_elements(|inner| {
                    close(inner, within, depth, references).map(|it| list.push(it))
                })?;
                closed.set(key, list);
            }
            _ => closed.set(key, Verbatim(value.text())),
        }
        Ok(())
    })?;
    match others.text() {
        b"null" if properties.is_object() => Ok(closed.with("additionalProperties", false)),
        b"null" if kind.word() != "object" => Ok(closed),
        b"false" => Ok(closed),
        _ => Err("additionalProperties"),
    }
}

/// Whether OpenAI's strict mode takes the schema: its objects are closed, with no optional property.
pub(super) fn is_strict(schema: Json<'_>) -> bool {
    schema.get("type").word() == "object" && check_strict(schema, DEEPEST).is_ok()
}

fn check_strict(schema: Json<'_>, depth: u8) -> Result<(), ()> {
    let depth = depth.checked_sub(1).ok_or(())?;
    let [kind, properties, required, others] =
        schema.pick(["type", "properties", "required", "additionalProperties"]);
    let mut is_object = properties.is_object() || kind.word() == "object";
    kind.elements(|kind| is_object |= kind.word() == "object");
    let (mut named, mut needed) = (0, 0);
    properties.fields(|_, _| named += 1);
    required.elements(|_| needed += 1);
    if is_object && (named != needed || others.text() != b"false") {
        return Err(());
    }
    schema.try_fields(|key, value| match key {
        "items" => check_strict(value, depth),
        _ if MAPS.contains(&key) => value.try_fields(|_, inner| check_strict(inner, depth)),
        _ if LISTS.contains(&key) => value.try_elements(|inner| check_strict(inner, depth)),
        _ => Ok(()),
    })
}
