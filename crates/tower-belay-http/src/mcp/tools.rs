//! What a server has said of its tools, as its lists pass by.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use crate::wire::json::Json;
use crate::wire::lock;

const MOST_TOOLS: usize = 100_000;
const DEEPEST_PARAMETER: usize = 16;

#[derive(Clone, Default)]
pub(super) struct Listed {
    pub(super) is_read_only: bool,
    pub(super) is_idempotent: bool,
    pub(super) mirrored: Arc<[Mirrored]>,
    /// How many changes the server had announced when it was listed.
    changes: u64,
    /// It has a hint from a server that has been replaced since, perhaps by another version.
    is_outdated: bool,
}

impl Listed {
    pub(super) fn is_hinted(&self) -> bool {
        self.is_read_only || self.is_idempotent
    }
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
            tool.is_outdated = tool.is_hinted();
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

    /// After a whole list, forgets the tools that were not in it.
    pub(super) fn keep_those_from(&self, changes: u64) {
        lock(&self.state).0.retain(|_, it| it.changes >= changes);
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
