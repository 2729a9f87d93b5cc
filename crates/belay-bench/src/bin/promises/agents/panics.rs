//! Notices a panic in a spawned task, which tokio would otherwise swallow.

use std::cell::Cell;
use std::panic::{set_hook, take_hook};
use std::sync::Once;

use super::{Kept, require};

thread_local!(static HAS_PANICKED: Cell<bool> = const { Cell::new(false) });

/// `work` must keep its tasks on this thread.
pub(super) fn forbidding_panics(work: impl FnOnce() -> Kept) -> Kept {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = take_hook();
        set_hook(Box::new(move |panic| {
            HAS_PANICKED.set(true);
            usual(panic);
        }));
    });
    let kept = work();
    require(!HAS_PANICKED.take(), "something panicked").and(kept)
}
