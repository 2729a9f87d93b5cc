//! What a legacy client has told its server, for telling a new one.

use std::collections::BTreeMap;

use crate::mcp::message::{INITIALIZE, INITIALIZED, RpcMessage, own_id};

const MOST_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(in crate::mcp) struct Setup {
    initialize: Option<RpcMessage>,
    initialized: Option<RpcMessage>,
    log_level: Option<RpcMessage>,
    /// By URI.
    subscriptions: BTreeMap<String, RpcMessage>,
    subscribed_bytes: usize,
}

impl Setup {
    pub(super) fn remember(&mut self, message: &RpcMessage) {
        // A copy, since the original may be part of a larger buffer.
        let fits = self.subscribed_bytes + message.text().len() <= MOST_BYTES;
        let kept = || fits.then(|| RpcMessage::parse(message.text().to_vec()))?;
        match message.method().unwrap_or_default() {
            INITIALIZE => self.initialize = kept(),
            INITIALIZED => self.initialized = kept(),
            "logging/setLevel" => self.log_level = kept(),
            method @ ("resources/subscribe" | "resources/unsubscribe") => {
                let uri = message.get("uri").as_str().unwrap_or_default().into_owned();
                let old = self.subscriptions.remove(&uri);
                self.subscribed_bytes -= old.map_or(0, |it| it.text().len());
                if let Some(new) = kept().filter(|_| method == "resources/subscribe") {
                    self.subscribed_bytes += new.text().len();
                    self.subscriptions.insert(uri, new);
                }
            }
            _ => {}
        }
    }

    pub(in crate::mcp) fn has_handshake(&self) -> bool {
        self.initialize.is_some()
    }

    /// The `initialize` request, and what is to follow its answer. The requests have new ids.
    pub(in crate::mcp) fn replay(&self) -> Option<(RpcMessage, Vec<RpcMessage>)> {
        let renew =
            |it: &RpcMessage| if it.is_request() { it.with_id(&own_id()) } else { it.clone() };
        let rest =
            self.initialized.iter().chain(&self.log_level).chain(self.subscriptions.values());
        Some((renew(self.initialize.as_ref()?), rest.map(renew).collect()))
    }
}
