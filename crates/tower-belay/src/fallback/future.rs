use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower::{BoxError, Service};

use super::Outcome;
use super::backend::{BoxTurn, Turn};
use super::chain::Next;
use super::layer::Chain;
use crate::Failure;
use crate::failure::History;
use crate::watch::Watch;

pin_project! {
    /// The future of [`Fallback`](super::Fallback).
    pub struct ResponseFuture<S, Req, Res, F> {
        #[pin]
        state: State<S, Req, Res, F>,
        request: Req,
        chain: Arc<Chain<Req, Res>>,
        watch: Watch,
    }
}

opaque_debug!(ResponseFuture<S, Req, Res, F>);

pin_project! {
    #[project = StateProjection]
    enum State<S, Req, Res, F> {
        Primary { #[pin] turn: Turn<S, Req, F> },
        Backup { turn: BoxTurn<Res>, position: usize, history: History },
    }
}

impl<S, Req: Clone, Res, F> ResponseFuture<S, Req, Res, F> {
    pub(super) fn new(primary: S, request: Req, chain: Arc<Chain<Req, Res>>) -> Self {
        let turn = Turn::new(&chain.primary, primary, request.clone(), chain.backup_waits(0));
        let watch = Watch::call(&chain.events, || {
            chain.describe.as_ref().map(|describe| describe(&request))
        });
        Self { state: State::Primary { turn }, request, chain, watch }
    }
}

impl<S, Req, Res, F> Future for ResponseFuture<S, Req, Res, F>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError>>,
    F: Future<Output = Result<Res, S::Error>>,
    Req: Clone,
{
    type Output = Result<Outcome<Res>, Failure>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let result = ready!(this.watch.enter(|| loop {
            let (result, position, mut history) = match this.state.as_mut().project() {
                StateProjection::Primary { turn } => (ready!(turn.poll(cx)), 0, History::default()),
                StateProjection::Backup { turn, position, history } => {
                    (ready!(turn.as_mut().poll(cx)), *position, std::mem::take(history))
                }
            };
            let failure = match result {
                Ok(value) => {
                    return Poll::Ready(Ok(this.chain.answered(
                        position,
                        this.request,
                        value,
                        history,
                    )));
                }
                Err(failure) => failure,
            };
            match this.chain.failed(position, this.request, failure, &mut history) {
                Next::Done(result) => return Poll::Ready(result),
                Next::Backup(turn) => {
                    this.state.set(State::Backup { turn, position: position + 1, history });
                }
            }
        }));
        this.watch.enter(|| this.chain.report(&result, this.watch));
        Poll::Ready(result)
    }
}
