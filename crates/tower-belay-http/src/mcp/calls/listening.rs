//! Keeps a stream of notifications open, through restarts and lost connections.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tower::ServiceExt;
use tower_belay::{Category, Failure};

use super::Calls;
use crate::mcp::exchange::{Exchange, Intent, Response};
use crate::mcp::replica::Unfinished;
use crate::wire::lock;

const FIRST_WAIT: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// For a stream whose client has not yet been told that it is open.
const TRIES: usize = 3;

impl Calls {
    /// It goes past the stack, where it would hold a place for ever and look like a hang.
    pub(in crate::mcp) async fn listen(&self, exchange: &Exchange) -> Result<Response, Failure> {
        let listening = self.memory.draining.run_until_cancelled(self.keep_listening(exchange));
        listening.await.unwrap_or_else(|| Ok(Response::default()))
    }

    async fn keep_listening(&self, exchange: &Exchange) -> Result<Response, Failure> {
        let (session, is_standing) =
            (&exchange.caller.session, matches!(exchange.intent, Intent::Listen));
        let (mut wait, mut failures) = (FIRST_WAIT, 0);
        loop {
            // A standing stream belongs to the session, and so it can only be where that is.
            let passed_over = if is_standing { 0 } else { failures % self.replicas.len() };
            let replica = self.starting_with(self.home_of(exchange)).nth(passed_over);
            let server = &replica.expect("it is one of them").bare;
            let (start, mut unfinished) = (Instant::now(), Unfinished::new(server, exchange));
            exchange.set_may_have_run(true);
            let result = server.clone().oneshot(exchange.clone()).await;
            unfinished.finish();

            let has_begun = exchange.flight.as_ref().is_some_and(|it| it.is_acknowledged())
                || (is_standing && lock(&session.setup).has_handshake());
            let hint = match result {
                // A client on stdio cannot open it again itself.
                Ok(it) if is_standing && exchange.caller.head.is_none() => match it.status {
                    Some(status) if status.is_success() => None,
                    _ => return Ok(it),
                },
                Err(it) if it.category() != Category::Transient => return Err(it),
                Err(it) if has_begun || (!is_standing && failures < TRIES) => it.retry_after(),
                ending => return ending,
            };
            (wait, failures) = match start.elapsed() > LONGEST_WAIT {
                true => (FIRST_WAIT, 0),
                false => ((wait * 2).min(LONGEST_WAIT), failures + 1),
            };
            sleep(wait.mul_f64(rand::random_range(0.5..1.0)).max(hint.unwrap_or_default())).await;
        }
    }
}
