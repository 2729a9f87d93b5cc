//! Keeps a task, a round of input or a list's pages on the replica that began it.

use std::sync::{Arc, Mutex};

use hashlink::LruCache;

use crate::mcp::message::RpcMessage;
use crate::model::records::digest;
use crate::wire::json::Json;
use crate::wire::lock;

pub(super) struct Pins(Mutex<LruCache<[u8; 16], Arc<str>>>);

impl Default for Pins {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(100_000)))
    }
}

impl Pins {
    pub(super) fn note(&self, response: &RpcMessage, server: &str) {
        let [state, task, legacy_task, cursor] =
            response.body().pick(["requestState", "taskId", "task", "nextCursor"]);
        for key in [state, task, legacy_task.get("taskId"), cursor].into_iter().filter_map(key) {
            lock(&self.0).insert(key, server.into());
        }
    }

    pub(super) fn find(&self, request: &RpcMessage) -> Option<Arc<str>> {
        let keys = request.body().pick(["requestState", "taskId", "cursor"]);
        keys.into_iter().filter_map(key).find_map(|key| lock(&self.0).get(&key).cloned())
    }
}

fn key(handle: Json<'_>) -> Option<[u8; 16]> {
    handle.as_str().map(|it| digest(&[it.as_bytes()]))
}
