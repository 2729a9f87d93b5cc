//! What outlasts a change of the layer's settings.

use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};

use futures_util::future::BoxFuture;
use hashlink::LruCache;
use http::HeaderValue;
use tokio::sync::mpsc;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::doubts::Doubts;
use super::loops::Loops;
use super::pins::Pins;
use crate::mcp::exchange::{Frame, Response};
use crate::mcp::session::Session;
use crate::mcp::tools::Tools;
use crate::model::Owner;

const MOST_SESSIONS: usize = 10_000;

/// By the id that the client knows.
pub(in crate::mcp) type Sessions = Mutex<LruCache<HeaderValue, (Option<Owner>, Arc<Session>)>>;

/// A call whose response is being streamed.
pub(in crate::mcp) struct Ongoing {
    pub(in crate::mcp) frames: mpsc::Receiver<Frame>,
    pub(in crate::mcp) work: BoxFuture<'static, Response>,
}

/// The calls whose clients are to come back, by session and latest event.
type Paused = Mutex<HashMap<(u64, HeaderValue), (Ongoing, DropGuard)>>;

pub(in crate::mcp) struct Memory {
    pub(in crate::mcp) paused: Paused,
    pub(in crate::mcp) tools: Arc<Tools>,
    pub(in crate::mcp) sessions: Sessions,
    /// Apart from the others, so that made-up ids cannot crowd those out.
    pub(in crate::mcp) adopted: Sessions,
    pub(in crate::mcp) draining: CancellationToken,
    pub(in crate::mcp) stopping: CancellationToken,
    pub(super) doubts: Arc<Doubts>,
    pub(super) loops: Loops,
    pub(super) pins: Pins,
    /// Whose turn it is in the pool.
    pub(super) turn: AtomicUsize,
}

impl Default for Memory {
    fn default() -> Self {
        let [sessions, adopted] = [(); 2].map(|()| Mutex::new(LruCache::new(MOST_SESSIONS)));
        let (paused, tools, draining, stopping, doubts, loops, pins, turn) = Default::default();
        Self { paused, tools, sessions, adopted, draining, stopping, doubts, loops, pins, turn }
    }
}
