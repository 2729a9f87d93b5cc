//! Paths into JSON, as the tables write them: `choices/*/delta/content`.

use serde_json::Value;

/// The first answer that `visit` gives for a non-null value at `path`. `*` is any array element.
pub(super) fn find<'a, T>(
    value: &'a Value,
    path: &str,
    visit: &mut impl FnMut(&'a Value) -> Option<T>,
) -> Option<T> {
    if path.is_empty() {
        return if value.is_null() { None } else { visit(value) };
    }
    // Paths are short, and a plain loop beats the set-up of a search.
    let slash = path.bytes().position(|byte| byte == b'/');
    match slash.map_or((path, ""), |at| (&path[..at], &path[at + 1..])) {
        ("*", rest) => value.as_array()?.iter().find_map(|element| find(element, rest, visit)),
        (key, rest) => find(value.get(key)?, rest, visit),
    }
}

/// The first value at any of `paths` that `pick` accepts.
pub(super) fn first<'a, T>(
    value: &'a Value,
    paths: &[&str],
    mut pick: impl FnMut(&'a Value) -> Option<T>,
) -> Option<T> {
    paths.iter().find_map(|path| find(value, path, &mut pick))
}

/// Every string or number at any of `paths`, as text.
pub(super) fn texts(value: &Value, paths: &[&str]) -> Vec<String> {
    let mut found = Vec::new();
    first(value, paths, |value| {
        match value {
            Value::String(text) if !text.is_empty() => found.push(text.clone()),
            Value::Number(number) => found.push(number.to_string()),
            _ => {}
        }
        None::<()>
    });
    found
}

/// Whether any of `paths` leads to something that says anything.
pub(super) fn has_substance(value: &Value, paths: &[&str]) -> bool {
    fn substantial(value: &Value) -> bool {
        match value {
            Value::Null | Value::Bool(false) => false,
            Value::String(text) => !text.trim().is_empty(),
            Value::Array(elements) => elements.iter().any(substantial),
            Value::Object(fields) => fields.values().any(substantial),
            Value::Bool(true) | Value::Number(_) => true,
        }
    }
    first(value, paths, |value| substantial(value).then_some(())).is_some()
}

/// Something to look for in a JSON body.
#[derive(Clone, Copy, Debug)]
pub(super) enum Sign {
    /// The key is there, even if it is null.
    Key(&'static str),
    /// The path leads to something that says anything.
    Filled(&'static str),
    /// The path leads to one of these strings.
    Is(&'static str, &'static [&'static str]),
    /// The path leads to a string that holds this one.
    Holds(&'static str, &'static str),
    /// The path leads to a value that is written differently in JSON.
    IsNot(&'static str, &'static str),
    Both(&'static Sign, &'static Sign),
    Not(&'static Sign),
}

impl Sign {
    pub(super) fn shows(self, json: &Value) -> bool {
        let any = |path, test: &dyn Fn(&Value) -> bool| {
            find(json, path, &mut |value| test(value).then_some(())).is_some()
        };
        match self {
            Self::Key(key) => json.get(key).is_some(),
            Self::Filled(path) => has_substance(json, &[path]),
            Self::Is(path, options) => any(path, &|it| options.iter().any(|option| it == option)),
            Self::Holds(path, part) => {
                any(path, &|it| it.as_str().is_some_and(|it| it.contains(part)))
            }
            Self::Both(first, second) => first.shows(json) && second.shows(json),
            Self::Not(sign) => !sign.shows(json),
            Self::IsNot(path, literal) => {
                let expected: Value = serde_json::from_str(literal).unwrap_or_default();
                any(path, &|it| *it != expected)
            }
        }
    }

    pub(super) fn any(signs: &[Self], json: &Value) -> bool {
        signs.iter().any(|sign| sign.shows(json))
    }
}
