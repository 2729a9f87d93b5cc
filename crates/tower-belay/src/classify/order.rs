use std::sync::Arc;

use crate::call::{Events, Roles, WarnOnce};

pub(super) const MISORDERED: &str = "classified too late to help: put `ClassifyLayer` innermost, in \
    the order budget, fallback, retry, breaker, timeout, classify, or use `Stack`";

/// For a layer that gives failures their kinds: logs one warning if it is not innermost.
///
/// Keep one in the layer. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct OrderCheck(Arc<WarnOnce>);

impl OrderCheck {
    /// Runs `poll_ready`, which polls your inner service ready, and looks at the layers that it reaches.
    pub fn poll_ready<R>(&self, poll_ready: impl FnOnce() -> R) -> R {
        self.check(true, poll_ready)
    }

    /// Warns if layers that decide by a failure's kind are inside, and none like them is outside.
    #[inline]
    pub(super) fn check<R>(&self, reads_errors: bool, poll_ready: impl FnOnce() -> R) -> R {
        let (result, outside, inside) = Roles::CLASSIFIER.poll_ready(poll_ready);
        // To check the answers of a whole stack is fine, if something outside acts on the result.
        let misses = |role, excuse| {
            inside.has(role) && !outside.has(if reads_errors { excuse } else { Roles::REPEATER })
        };
        let is_late =
            misses(Roles::REPEATER, Roles::RETRY) || misses(Roles::BREAKER, Roles::BREAKER);
        if is_late && !inside.has(Roles::CLASSIFIER) {
            self.warn();
        }
        result
    }

    pub(super) fn warn(&self) {
        Events::new().warn(&self.0, MISORDERED);
    }
}
