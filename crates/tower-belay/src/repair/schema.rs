//! Checks a value against a JSON Schema, and complains in words that a model can act on.

use jsonschema::{PatternOptions, Validator};
use serde_json::Value;

use crate::setting::InvalidSetting;

const MOST_COMPLAINTS: usize = 5;
const LONGEST_COMPLAINT: usize = 300;
/// For a schema that is not the program's own: its nodes, with each reference followed, and its depth.
const HEAVIEST: u64 = 10_000;
const DEEPEST: usize = 48;
const MOST_PATTERNS: u32 = 64;
const LARGEST_PATTERN: usize = 256 << 10;
/// The most steps that checking one value against such a schema could take.
const MOST_STEPS: u64 = 5_000_000;

/// A JSON Schema that is ready for checking. It never fetches a remote `$ref`.
#[derive(Debug)]
pub struct Schema {
    validator: Validator,
    weight: Option<Weight>,
}

#[derive(Debug, Default)]
struct Weight {
    nodes: u64,
    patterns: u32,
    /// References to a schema around them. Each can multiply the work at every level of a value.
    recursions: u64,
}

impl Schema {
    /// For a schema of the program's own.
    pub fn new(schema: &Value) -> Result<Self, InvalidSetting> {
        let validator = jsonschema::validator_for(schema);
        let validator = validator.map_err(|it| InvalidSetting::new("schema", it.to_string()))?;
        Ok(Self { validator, weight: None })
    }

    /// For somebody else's. `None` if it is not valid, or is so large or intricate that it could hold
    /// up the program. Formats are not checked, and OpenAPI's `nullable` is understood.
    pub fn foreign(mut schema: Value) -> Option<Self> {
        let mut weight = Weight::default();
        (measure(&schema).1 <= DEEPEST)
            .then(|| weight.add(&schema, &schema, &mut Vec::new()))??;
        relax(&mut schema);
        let patterns = PatternOptions::regex().size_limit(LARGEST_PATTERN);
        let options =
            jsonschema::options().should_validate_formats(false).with_pattern_options(patterns);
        Some(Self { validator: options.build(&schema).ok()?, weight: Some(weight) })
    }

    /// Complaints name places and rules, never the values, because they end up in logs.
    ///
    /// A value that would take too long to check against a [foreign](Self::foreign) schema passes.
    pub fn check(&self, value: &Value) -> Result<(), String> {
        if self.weight.as_ref().is_some_and(|it| it.steps(value) > MOST_STEPS)
            || self.validator.is_valid(value)
        {
            return Ok(());
        }
        let complaints = self.validator.iter_errors(value).take(MOST_COMPLAINTS).map(|error| {
            let mut complaint = match error.instance_path().as_str() {
                "" => error.masked().to_string(),
                path => format!("at {path}: {}", error.masked()),
            };
            complaint.truncate(complaint.floor_char_boundary(LONGEST_COMPLAINT));
            complaint
        });
        Err(Vec::from_iter(complaints).join("; "))
    }
}

impl Weight {
    /// `within` has the schemas that references have led to.
    fn add<'a>(
        &mut self,
        node: &'a Value,
        root: &'a Value,
        within: &mut Vec<&'a Value>,
    ) -> Option<()> {
        self.nodes += 1;
        (self.nodes <= HEAVIEST && self.patterns <= MOST_PATTERNS && within.len() <= DEEPEST / 4)
            .then_some(())?;
        node.as_array().into_iter().flatten().try_for_each(|it| self.add(it, root, within))?;
        let is_root = std::ptr::eq(node, root);
        node.as_object().into_iter().flatten().try_for_each(|(key, value)| match (&**key, value) {
            ("$defs" | "definitions", _) if is_root => Some(()),
            ("$ref", Value::String(reference)) => {
                let target = root.pointer(reference.strip_prefix('#')?)?;
                if within.iter().chain([&root]).any(|it| std::ptr::eq(*it, target)) {
                    self.recursions += 1;
                    return Some(());
                }
                within.push(target);
                self.add(target, root, within).map(|()| _ = within.pop())
            }
            // These change where references lead, or have the same value checked again and again.
            ("$id" | "id", Value::String(_)) if !is_root && node.get("type").is_some() => None,
            ("$id", Value::String(_)) if !is_root => None,
            ("$dynamicRef" | "$recursiveRef" | "unevaluatedProperties" | "unevaluatedItems", _) => {
                None
            }
            ("pattern" | "patternProperties", _) => {
                self.patterns += value.as_object().map_or(1, |it| it.len() as u32);
                self.add(value, root, within)
            }
            _ => self.add(value, root, within),
        })
    }

    fn steps(&self, value: &Value) -> u64 {
        let (nodes, depth) = measure(value);
        self.nodes
            .saturating_mul(nodes)
            .saturating_mul(self.recursions.max(1).saturating_pow(depth as u32))
    }
}

/// Its nodes and its depth.
fn measure(value: &Value) -> (u64, usize) {
    let fields = value.as_object().into_iter().flat_map(|it| it.values());
    let inside = value.as_array().into_iter().flatten().chain(fields).map(measure);
    inside.fold((1, 0), |(nodes, depth), inner| (nodes + inner.0, depth.max(inner.1 + 1)))
}

fn relax(schema: &mut Value) {
    match schema {
        Value::Array(all) => all.iter_mut().for_each(relax),
        Value::Object(fields) => {
            fields.values_mut().for_each(relax);
            // Python, unlike JSON Schema, counts any script's letters as a word's.
            let has_words = |it: &str| [r"\w", r"\W", r"\b"].iter().any(|class| it.contains(class));
            fields.retain(|key, it| key != "pattern" || !it.as_str().is_some_and(has_words));
            if fields.get("nullable") == Some(&Value::Bool(true)) {
                *schema = serde_json::json!({ "anyOf": [{ "type": "null" }, schema.take()] });
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_foreign_schema_that_could_hold_us_up_is_refused() {
        let deep = (0..DEEPEST).fold(json!({}), |it, _| json!({ "items": it }));
        let doubling = (0..11).map(|at| {
            let next = json!({ "$ref": format!("#/$defs/d{}", at + 1) });
            (format!("d{at}"), json!({ "allOf": [next, next, next] }))
        });
        let defs = Value::from_iter(doubling.chain([("d11".into(), json!({}))]));
        for schema in [
            json!({ "items": deep }),
            json!({ "$ref": "#/$defs/d0", "$defs": defs }),
            json!({ "enum": Vec::from_iter(0..HEAVIEST) }),
            json!({ "allOf": vec![json!({ "pattern": "a" }); 66] }),
            json!({ "pattern": "(a{900}){900}" }),
            json!({ "$ref": "https://example.org/schema" }),
            json!({ "$ref": "file:///etc/hosts" }),
            json!({ "type": "OBJECT" }),
        ] {
            assert!(Schema::foreign(schema.clone()).is_none(), "{schema}");
        }
    }

    #[test]
    fn a_recursive_schema_checks_a_value_unless_that_is_too_deep() {
        let branch = json!({ "type": "array", "items": { "$ref": "#" } });
        let schema = Schema::foreign(json!({ "anyOf": [branch, branch] })).unwrap();
        let nested = |depth| (0..depth).fold(json!(1), |it, _| json!([it]));
        assert!(schema.check(&nested(5)).is_err() && schema.check(&nested(100)).is_ok());
        Schema::foreign(json!({ "allOf": [{ "$ref": "#" }] }))
            .inspect(|it| _ = it.check(&json!(1)));
    }

    #[test]
    fn nulls_and_formats_are_judged_as_a_provider_would() {
        let field = json!({ "type": "string", "format": "date", "nullable": true });
        let draft = "http://json-schema.org/draft-07/schema#";
        let schema = Schema::foreign(json!({ "$schema": draft, "items": field })).unwrap();
        assert_eq!(schema.check(&json!([null, "soon"])), Ok(()));
        assert_eq!(
            Schema::foreign(json!({ "pattern": r"^\w+$" })).unwrap().check(&json!("José")),
            Ok(())
        );
        assert!(schema.check(&json!([7])).unwrap_err().starts_with("at /0: "));
    }
}
