//! What a server has said of its tools, as its lists pass by.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use tower_belay::Failure;

use super::exchange::Response;
use super::message::RpcMessage;
use crate::wire::json::Json;
use crate::wire::lock;

const MOST_TOOLS: usize = 100_000;
const MOST_PAGES: usize = 100;
const DEEPEST_PARAMETER: usize = 16;

#[derive(Clone, Default)]
pub(super) struct Listed {
    pub(super) is_read_only: bool,
    pub(super) is_idempotent: bool,
    pub(super) mirrored: Arc<[Mirrored]>,
    /// How many changes the server had announced when it was listed.
    changes: u64,
    /// It has a hint from a server that has been replaced since, perhaps by another version.
    pub(super) is_outdated: bool,
}

/// An argument that the modern era repeats in a header.
#[derive(Clone)]
pub(super) struct Mirrored {
    pub(super) header: String,
    pub(super) path: Vec<String>,
}

#[derive(Default)]
pub(super) struct Tools {
    state: Mutex<(HashMap<String, Listed>, u64)>,
    /// Held while we ask for the list ourselves.
    pub(super) listing: tokio::sync::Mutex<()>,
}

impl Tools {
    pub(super) fn changes(&self) -> u64 {
        lock(&self.state).1
    }

    pub(super) fn note_change(&self) {
        lock(&self.state).1 += 1;
    }

    pub(super) fn note_restart(&self) {
        for tool in lock(&self.state).0.values_mut() {
            tool.is_outdated = tool.is_read_only || tool.is_idempotent;
        }
    }

    /// `page` was asked for after so many `changes`.
    pub(super) fn learn(&self, page: Json<'_>, changes: u64) {
        let tools = &mut lock(&self.state).0;
        page.get("tools").elements(|tool| {
            let [name, hints, schema] = tool.pick(["name", "annotations", "inputSchema"]);
            let Some(name) = name.as_str() else { return };
            if tools.len() < MOST_TOOLS || tools.contains_key(&*name) {
                let [is_read_only, is_idempotent] =
                    hints.pick(["readOnlyHint", "idempotentHint"]).map(Json::is_true);
                let mut mirrored = Vec::new();
                find_mirrored(schema, &[], &mut mirrored);
                let (mirrored, is_outdated) = (mirrored.into(), false);
                let listed = Listed { is_read_only, is_idempotent, mirrored, changes, is_outdated };
                tools.insert(name.into(), listed);
            }
        });
    }

    /// Asks for every page, in the protocol version of `call`, and says whether the list was whole.
    pub(super) async fn list<F: Future<Output = Result<Response, Failure>>>(
        &self,
        call: &RpcMessage,
        ask: impl Fn(RpcMessage) -> F,
    ) -> Result<bool, Failure> {
        let (changes, mut params) = (self.changes(), json!({}));
        if call.modern_version().is_some()
            && let Ok(Value::Object(mut meta)) = serde_json::from_slice(call.get("_meta").text())
        {
            meta.remove("progressToken");
            params["_meta"] = meta.into();
        }
        for _ in 0..MOST_PAGES {
            let response = ask(RpcMessage::request("tools/list", &params)).await?;
            let Some(page) = response.message().filter(|it| !it.is_error()) else { break };
            self.learn(page.body(), changes);
            let Some(cursor) = page.get("nextCursor").as_str().filter(|it| !it.is_empty()) else {
                lock(&self.state).0.retain(|_, it| it.changes >= changes);
                return Ok(true);
            };
            params["cursor"] = Value::from(cursor);
        }
        Ok(false)
    }

    /// Also says whether the list may have changed since.
    pub(super) fn get(&self, name: &str) -> Option<(Listed, bool)> {
        let (tools, changes) = &*lock(&self.state);
        tools.get(name).map(|it| (it.clone(), it.is_outdated || it.changes != *changes))
    }
}

fn find_mirrored(schema: Json<'_>, path: &[String], found: &mut Vec<Mirrored>) {
    let [header, properties] = schema.pick(["x-mcp-header", "properties"]);
    found.extend(header.as_str().map(|it| Mirrored { header: it.into(), path: path.into() }));
    if path.len() < DEEPEST_PARAMETER {
        properties.fields(|name, property| {
            let path = [path, &[String::from_utf8_lossy(name).into()]].concat();
            find_mirrored(property, &path, found);
        });
    }
}
