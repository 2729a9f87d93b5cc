//! Ends the requests that outlast the drain with an error that their clients can read.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use http_body::{Body as _, Frame};
use tower_belay::{Attempts, Effect, Events, Failure, Kind, Stop};
use tower_belay_http::Body;

/// It wakes nobody, so that it costs a stream nothing. The listener polls each connection once it is set.
#[derive(Clone, Default)]
pub(crate) struct Cutoff(Arc<AtomicBool>);

impl Cutoff {
    pub(crate) fn set(&self) {
        self.0.store(true, Relaxed);
    }

    fn check(&self) -> Result<(), Failure> {
        match self.0.load(Relaxed) {
            true => Err(Failure::new(Kind::Unreachable).with_message("belay is shutting down")),
            false => Ok(()),
        }
    }

    pub(crate) async fn watch(
        self,
        call: impl Future<Output = Result<Response<Body>, Failure>>,
    ) -> Result<Response<Body>, Failure> {
        // This knows whether the call has begun an effect.
        let mut attempts = Attempts::new(Effect::Repeatable, &Events::new());
        let ending = {
            let mut call = pin!(attempts.run(call));
            poll_fn(|cx| self.check().map(|()| call.as_mut().poll(cx).map(Ok::<_, Failure>))?).await
        };
        let has_effect = !attempts.may_repeat();
        let response = ending.map_err(|cut| match has_effect {
            true => cut.with_stop(Stop::OutcomeUnknown),
            false => cut.with_retry_after(Duration::from_secs(1)),
        })??;
        Ok(response.map(|body| match body.size_hint().exact() {
            Some(_) => body,
            None => Body::new(Watched { body, cutoff: self, has_effect }),
        }))
    }
}

struct Watched {
    body: Body,
    cutoff: Cutoff,
    has_effect: bool,
}

impl http_body::Body for Watched {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        self.cutoff.check().map_err(|cut| match self.has_effect {
            true => cut.with_stop(Stop::OutcomeUnknown),
            false => cut,
        })?;
        Pin::new(&mut self.body).poll_frame(cx)
    }
}
