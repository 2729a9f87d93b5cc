use std::time::Duration;

use tower_belay::{BreakerPolicy, RetryPolicy, Stack};

/// The library's defaults for real work. The demonstration is quicker.
#[derive(Default)]
pub(crate) struct Timing {
    pub(crate) timeout: Option<Duration>,
    pub(crate) retry: RetryPolicy,
    pub(crate) breaker: Option<BreakerPolicy>,
}

impl Timing {
    pub(crate) fn apply<Req, Res>(&self, stack: Stack<Req, Res>) -> Stack<Req, Res> {
        let stack = self.timeout.into_iter().fold(stack, Stack::timeout);
        self.breaker.iter().cloned().fold(stack.retry(self.retry.clone()), Stack::breaker)
    }
}
