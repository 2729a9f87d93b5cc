use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower::{BoxError, Service};

use super::Config;
use super::admission::Admission;
use super::nesting::Held;
use crate::Failure;
use crate::context::{Ending, Listener, Party};
use crate::event::What;
use crate::sending::Deferred;

pin_project! {
    /// The future of [`Spend`](super::Spend).
    pub struct ResponseFuture<S, Req, Res, F> {
        #[pin]
        call: Deferred<S, Req, F>,
        config: Arc<Config<Req, Res>>,
        admission: Admission,
        held: Option<Held>,
        listener: Listener,
    }
}

opaque_debug!(ResponseFuture<S, Req, Res, F>);

impl<S, Req, Res, F> ResponseFuture<S, Req, Res, F> {
    pub(super) fn new(service: S, request: Req, config: Arc<Config<Req, Res>>) -> Self {
        let (call, listener) = (Deferred::new(service, request), Listener::new());
        Self { call, config, admission: Admission::default(), held: None, listener }
    }
}

impl<S, Req, Res, F> Future for ResponseFuture<S, Req, Res, F>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError>>,
    F: Future<Output = Result<Res, S::Error>>,
{
    type Output = Result<Res, Failure>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let Config { meter, events, below_breaker } = &**this.config;
        let admit = |request: &Req| {
            let admitted = this.admission.poll(request, this.config, cx);
            admitted.map_ok(|reservation| *this.held = reservation.map(Held::new))
        };
        let future = ready!(this.call.start(admit)).inspect_err(|refusal| {
            events.emit(What::BudgetRefused, |event| event.failure = Some(refusal));
        })?;
        let Some(held) = this.held else { return future.poll(cx).map_err(Failure::from_error) };

        let result = ready!(held.lend(|| this.listener.listen(|| future.poll(cx))));
        let result = result.map_err(Failure::from_error);
        let Some(mut reservation) = held.take() else { return Poll::Ready(result) };
        let nested: &[_] =
            if *below_breaker { &[Party::Spend, Party::Breaker] } else { &[Party::Spend] };
        Poll::Ready(match (result, this.listener.take_stream(nested)) {
            (Err(failure), _) => {
                reservation.settle(Ending::Failed(&failure));
                Err(failure)
            }
            (Ok(response), Some(stream)) => {
                reservation.start_streaming();
                stream.join(Party::Spend, |ending| reservation.settle(ending));
                Ok(response)
            }
            (Ok(response), None) => {
                let usage = meter.usage.as_ref().and_then(|usage| usage(&response));
                reservation.settle(Ending::Succeeded(usage));
                Ok(response)
            }
        })
    }
}
