use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower::{BoxError, Service};

use super::{Config, Funding, Payers};
use crate::context::{Ending, Remark};
use crate::event::What;
use crate::sending::{Deferred, POLLED_AFTER_END};
use crate::{Events, Failure};

static UNSET: Config =
    Config { funding: Funding { budget: None, optional: false }, events: Events::new() };

pin_project! {
    /// The future of [`Budgeted`](super::Budgeted).
    pub struct ResponseFuture<S, Req, F> {
        #[pin]
        call: Deferred<S, Req, F>,
        config: Option<Arc<Config>>,
        payers: Option<Payers>,
    }
}

opaque_debug!(ResponseFuture<S, Req, F>);

impl<S, Req, F> ResponseFuture<S, Req, F> {
    pub(super) fn new(service: S, request: Req, config: Option<Arc<Config>>) -> Self {
        Self { call: Deferred::new(service, request), config, payers: None }
    }
}

impl<S, Req, F> Future for ResponseFuture<S, Req, F>
where
    S: Service<Req, Future = F, Error: Into<BoxError>>,
    F: Future<Output = Result<S::Response, S::Error>>,
{
    type Output = Result<S::Response, Failure>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let config = this.config.as_deref().unwrap_or(&UNSET);
        let admit = |_: &Req| {
            let payers = config.funding.payers()?;
            payers.begin_call(cx.waker()).map_ok(|()| *this.payers = Some(payers))
        };
        let future = ready!(this.call.start(admit)).inspect_err(|refusal| {
            config.events.emit(What::BudgetRefused, |event| event.failure = Some(refusal));
        })?;
        let (poll, remark) = Remark::listen(|| future.poll(cx));
        let result = ready!(poll).map_err(Failure::from_error);

        let payers = this.payers.take().expect(POLLED_AFTER_END);
        match (&result, remark) {
            (Err(failure), _) => count(&payers, Ending::Failed(failure)),
            (Ok(_), None) => payers.end_call(true),
            (Ok(_), Some(Remark::Defaulted)) => payers.end_call(false),
            (Ok(_), Some(Remark::Unsettled(stream))) => {
                stream.join(move |ending| count(&payers, ending));
            }
        }
        Poll::Ready(result)
    }
}

fn count(payers: &Payers, ending: Ending<'_>) {
    match ending {
        Ending::Succeeded(_) => payers.end_call(true),
        // Another limit has spoken; counting that as a failure would hide which one.
        Ending::Failed(failure) if failure.kind().ends_the_run() => {}
        Ending::Failed(_) => payers.end_call(false),
        Ending::Abandoned => {}
    }
}
