//! The readers, beside `serde_json`.

use proptest::prelude::*;
use serde_json::Value;

use super::*;
use crate::testing::{any_json, seeded};

const PATHS: [&str; 7] = ["", "a", "*", "a/b", "a/*/b", "*/é", "b/*/*"];

fn at<'a>(value: &'a Value, path: &str) -> Vec<&'a Value> {
    path.split('/').filter(|step| !step.is_empty()).fold(vec![value], |values, step| {
        let inside = |value: &'a Value| match step {
            "*" => value.as_array().into_iter().flatten().collect::<Vec<_>>(),
            key => value.get(key).into_iter().collect(),
        };
        values.into_iter().flat_map(inside).collect()
    })
}

fn says_anything(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::String(text) => !text.trim().is_empty(),
        Value::Array(elements) => elements.iter().any(says_anything),
        Value::Object(fields) => fields.values().any(says_anything),
        Value::Bool(true) | Value::Number(_) => true,
    }
}

proptest! {
    #![proptest_config(seeded(2_000))]

    #[test]
    fn paths_find_what_serde_json_does(value in any_json(&["a", "b", "é", "\""]), pretty: bool) {
        let text = if pretty { format!("{value:#}") } else { value.to_string() };
        let text = text.replace("\"b\":", "\"\\u0062\":");
        let value: Value = serde_json::from_str(&text).unwrap();
        let (mut paths, mut scanned) = (Paths::default(), vec![Vec::new(); PATHS.len()]);
        PATHS.iter().enumerate().for_each(|(index, path)| paths.add(path, index));
        let whole = paths.scan(text.as_bytes(), &mut |index, it| scanned[*index].push(it)).unwrap();

        for (path, scanned) in PATHS.iter().zip(scanned) {
            let (mut found, expected) = (Vec::new(), at(&value, path));
            whole.each(path, &mut |it| found.push(it));
            prop_assert_eq!((&found, found.len()), (&scanned, expected.len()));
            for (found, expected) in found.into_iter().zip(expected) {
                prop_assert_eq!(&serde_json::from_slice::<Value>(found.text()).unwrap(), expected);
                prop_assert_eq!(found.as_str(), expected.as_str().map(Cow::Borrowed));
                prop_assert_eq!(found.as_u64(), expected.as_u64());
                prop_assert_eq!(found.says_anything(), says_anything(expected));
            }
        }
    }

    #[test]
    fn damaged_text_is_refused_exactly_when_serde_json_refuses_it(
        value in any_json(&["a", "b"]),
        damage in prop::collection::vec((any::<usize>(), prop::sample::select(&b"\"\\{}[],:.-+eu0 \n\x01\xff"[..]), 0..3u8), 1..3),
    ) {
        let mut text = value.to_string().into_bytes();
        for (at, byte, how) in damage {
            let at = at % (text.len() + 1);
            text.splice(at..(at + usize::from(how > 0)).min(text.len()), (how < 2).then_some(byte));
        }
        let is_json = serde_json::from_slice::<&serde_json::value::RawValue>(&text).is_ok();
        let mut paths = Paths::default();
        PATHS.iter().for_each(|path| paths.add(path, ()));
        prop_assert_eq!(Json::parse(&text).is_ok(), is_json);
        prop_assert_eq!(paths.scan(&text, &mut |(), _| {}).is_ok(), is_json);
    }
}

#[test]
fn nesting_has_no_limit_and_its_brackets_must_match() {
    let (open, close) = (r#"[{"a":["#.repeat(50_000), "]}]".repeat(50_000));
    assert!(Json::parse(format!("{open}{close}").as_bytes()).is_ok());
    assert!(Json::parse(format!("{open}{}]]}}", &close[3..]).as_bytes()).is_err());
}
