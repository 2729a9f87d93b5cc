//! Makes a Responses request fit for one backend, whichever backends wrote its items.

use memchr::memmem;

use crate::conversation::seal::MARK;
use crate::model::Dropped;
use crate::wire::json::{Array, Cursor, Json, Write};

/// Their ids are optional, and OpenAI refuses one that came with reasoning which is missing.
const NEED_NO_ID: &[&str] = &[
    "",
    "message",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
    "tool_search_call",
];

/// What is known of an item's id.
pub(crate) struct Origin {
    /// The backend knows it by that id.
    pub(crate) is_own: bool,
    pub(crate) text: Option<bytes::Bytes>,
}

/// Whether `body` has reasoning that came through a translation.
pub(crate) fn is_marked(body: &[u8]) -> bool {
    memmem::find(body, MARK.as_bytes()).is_some()
}

/// Puts items in the place of references that the backend could not follow. With `is_native`, it also
/// takes out other backends' reasoning and ids. `None` if nothing changes.
pub(crate) fn fit(
    body: &[u8],
    is_native: bool,
    origin: impl Fn(&str) -> Origin,
) -> Option<(Vec<u8>, Dropped)> {
    let request = Cursor::trusting_strings(body).value().ok()?;
    let (mut items, mut dropped, mut has_changed) = (Array::default(), Dropped::default(), false);
    let mut lacks_reasoning = false;
    request.get("input").elements(|item| {
        let [kind, id, role] = item.pick(["type", "id", "role"]);
        let Origin { is_own, text } = origin(id.word());
        let is_reference = kind.word() == "item_reference" || (kind.is_null() && role.is_null());
        lacks_reasoning &= kind.word() != "reasoning" && !id.word().starts_with("rs_");
        let is_foreign = !is_own || lacks_reasoning;
        let whole = text.filter(|_| is_reference && (is_foreign || !is_native));
        has_changed |= whole.is_some();
        let item = whole.as_deref().map_or(item, Json::trusted);

        let [kind, sealed] = item.pick(["type", "encrypted_content"]);
        lacks_reasoning &= role.word() != "user" && !kind.word().ends_with("_output");
        match kind.word() {
            _ if !is_native || (is_reference && whole.is_none()) => items.push(item),
            "reasoning" if is_foreign || sealed.word().starts_with(MARK) => {
                dropped.add("reasoning");
                (has_changed, lacks_reasoning) = (true, true);
            }
            kind if is_foreign && !id.is_null() && NEED_NO_ID.contains(&kind) => {
                has_changed = true;
                items.push(item.without(&["id"]));
            }
            _ => items.push(item),
        }
    });
    has_changed.then(|| (request.without(&["input"]).with("input", items).to_json(), dropped))
}
