//! Decides which calls are repeats of each other, for the run's limit on loops.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tower_belay::Run;

use super::ToolResult;
use super::effects::Planned;
use crate::checkpoint::Observed;
use crate::util::{canonical, digest};

tokio::task_local! {
    static CURRENT: Arc<Conversation>;
}

/// Keeps the jobs or items that share a run from taking each other's calls for repeats.
#[derive(Default)]
pub(crate) struct Conversation {
    id: u64,
    latest_effect: AtomicU64,
}

impl Conversation {
    pub(crate) fn scope<F: Future>(
        name: &str,
        work: F,
    ) -> impl Future<Output = F::Output> + use<F> {
        CURRENT.scope(Arc::new(Self { id: hash(name), ..Self::default() }), work)
    }
}

/// A read is no repeat of one from before another effect: checking one's work after each edit is no loop.
pub(super) fn count(run: &Run, planned: &Planned, result: &ToolResult, may_repeat: bool) {
    let conversation = CURRENT.try_with(Clone::clone).unwrap_or_else(|_| run.state());
    if planned.has_effect() && result.status().is_answered() {
        conversation.latest_effect.store(hash(&planned.family), Relaxed);
    }
    if !may_repeat {
        let after = if planned.has_effect() { 0 } else { conversation.latest_effect.load(Relaxed) };
        let call = canonical(&(&planned.content, result.status(), result.data()));
        Observed::add(run, hash(&call.unwrap_or_default()) ^ conversation.id ^ after);
    }
}

fn hash(text: &str) -> u64 {
    u64::from_str_radix(&digest(text)[..16], 16).unwrap_or_default()
}
