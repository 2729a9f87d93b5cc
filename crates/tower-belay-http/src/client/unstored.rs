//! Lets a Responses caller continue from an answer that no backend has stored: one that was
//! translated, joined from several, or written here.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde_json::value::RawValue;

use crate::wire::json::{Array, Json, Write, object};

const PREVIOUS: &str = "previous_response_id";

/// What has been said since the last answer that a backend has, and that answer's id.
pub(super) fn turns(request: &[u8], output: Json<'_>) -> Option<Bytes> {
    let [previous, input] = Json::parse(request).ok()?.pick([PREVIOUS, "input"]);
    let mut items = Array::default();
    add_input(input, &mut items);
    output.elements(|it| items.push(it));
    Some(object! { "previous": previous, "items": items }.to_json().into())
}

/// The request, with the [`turns`] that `find` has for its previous answer written out.
pub(super) fn unfold(request: &[u8], find: impl Fn(&str) -> Option<Bytes>) -> Option<Vec<u8>> {
    let [previous, input] = Json::parse(request).ok()?.pick([PREVIOUS, "input"]);
    let turns = find(&previous.as_str()?)?;
    let [previous, earlier] = Json::trusted(&turns).pick(["previous", "items"]);
    let mut items = Array::default();
    earlier.elements(|it| items.push(it));
    add_input(input, &mut items);

    let items = items.to_json();
    let mut fields: BTreeMap<String, &RawValue> = serde_json::from_slice(request).ok()?;
    fields.insert("input".into(), serde_json::from_slice(&items).ok()?);
    match previous.is_string() {
        true => fields.insert(PREVIOUS.into(), serde_json::from_slice(previous.text()).ok()?),
        false => fields.remove(PREVIOUS),
    };
    serde_json::to_vec(&fields).ok()
}

fn add_input(input: Json<'_>, items: &mut Array) {
    items.push(input.is_string().then(|| object! { "role": "user", "content": input }));
    input.elements(|it| items.push(it));
}
