//! The layers that a [`Stack`](super::Stack) makes, and their services.

use std::task::{Context, Poll};

use tower::{BoxError, Layer, Service};

use crate::admission::{Admission, AdmissionHandle, AdmissionLayer};
use crate::balance::{Balance, BalanceLayer};
use crate::breaker::{Breaker, BreakerHandle, BreakerLayer};
use crate::classify::{Classify, ClassifyLayer};
use crate::failure::Failure;
use crate::repair::{Repair, RepairLayer};
use crate::retry::{Retry, RetryLayer};
use crate::spend::{Spend, SpendLayer};
use crate::timeout::{Timeout, TimeoutLayer};

/// What each attempt on a backend passes through.
type Attempts<S, Req, Res> =
    Admission<Breaker<Spend<Timeout<Classify<S, Res>>, Req, Res>, Req>, Req, Res>;
type Layers<S, Req, Res> = Repair<Retry<Attempts<S, Req, Res>, Req>, Req>;
type PoolLayers<S, Req, Res> = Repair<Retry<Balance<Attempts<S, Req, Res>, Req>, Req>, Req>;

/// The standard stack for one backend. Clones, and every service made from them, share its state.
pub struct StackLayer<Req, Res> {
    pub(super) repair: RepairLayer<Req>,
    pub(super) retry: RetryLayer<Req>,
    pub(super) admission: AdmissionLayer<Req, Res>,
    pub(super) breaker: BreakerLayer<Req>,
    pub(super) spend: SpendLayer<Req, Res>,
    pub(super) timeout: TimeoutLayer,
    pub(super) classify: ClassifyLayer<Res>,
}

unbounded_impls!(StackLayer<Req, Res> { repair, retry, admission, breaker, spend, timeout, classify });

impl<Req, Res> StackLayer<Req, Res> {
    /// The handle of this backend's breaker.
    pub fn breaker(&self) -> BreakerHandle {
        self.breaker.handle()
    }

    /// The handle of this backend's limits, if it has or learns any.
    pub fn admission(&self) -> Option<AdmissionHandle> {
        self.admission.try_handle()
    }

    fn attempts<S>(&self, backend: S) -> Attempts<S, Req, Res> {
        let Self { admission, breaker, spend, timeout, classify, .. } = self;
        (admission, breaker, spend, timeout, classify).layer(backend)
    }
}

// `Protected` needs these bounds anyway. Here they make the compiler name the one that is missing.
impl<S, Req, Res> Layer<S> for StackLayer<Req, Res>
where
    S: Service<Req, Response = Res, Error: Into<BoxError>> + Clone,
    Req: Clone,
{
    type Service = Protected<S, Req, Res>;

    fn layer(&self, backend: S) -> Self::Service {
        Protected((&self.repair, &self.retry).layer(self.attempts(backend)))
    }
}

/// A service inside the standard stack.
pub struct Protected<S, Req, Res>(Layers<S, Req, Res>);

opaque_debug!(Protected<S, Req, Res>);

impl<S: Clone, Req, Res> Clone for Protected<S, Req, Res> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S, Req, Res> Service<Req> for Protected<S, Req, Res>
where
    S: Service<Req, Response = Res, Error: Into<BoxError>> + Clone,
    Req: Clone,
{
    type Response = Res;
    type Error = Failure;
    type Future = <Layers<S, Req, Res> as Service<Req>>::Future;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        self.0.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, request: Req) -> Self::Future {
        self.0.call(request)
    }
}

/// The standard stack for a pool. It wraps a list of members, each a [`StackLayer`] and its backend.
pub struct PoolLayer<Req> {
    pub(super) repair: RepairLayer<Req>,
    pub(super) retry: RetryLayer<Req>,
    pub(super) balance: BalanceLayer<Req>,
}

unbounded_impls!(PoolLayer<Req> { repair, retry, balance });

impl<Members, S, Req, Res> Layer<Members> for PoolLayer<Req>
where
    Members: IntoIterator<Item = (StackLayer<Req, Res>, S)>,
    S: Service<Req, Response = Res, Error: Into<BoxError>, Future: Send> + Clone + Send + 'static,
    Req: Clone + Send + 'static,
    Res: 'static,
{
    type Service = Pooled<S, Req, Res>;

    fn layer(&self, members: Members) -> Self::Service {
        let members = Vec::from_iter(members);
        BreakerHandle::pool(&Vec::from_iter(members.iter().map(|(stack, _)| stack.breaker())));
        let members = members
            .into_iter()
            .map(|(stack, backend)| (stack.breaker().name().to_owned(), stack.attempts(backend)));
        Pooled((&self.repair, &self.retry, &self.balance).layer(members))
    }
}

/// A pool of services inside the standard stack.
pub struct Pooled<S, Req, Res>(PoolLayers<S, Req, Res>);

opaque_debug!(Pooled<S, Req, Res>);

impl<S, Req, Res> Clone for Pooled<S, Req, Res> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S, Req, Res> Service<Req> for Pooled<S, Req, Res>
where
    S: Service<Req, Response = Res, Error: Into<BoxError>, Future: Send> + Clone + Send + 'static,
    Req: Clone + Send + 'static,
    Res: 'static,
{
    type Response = Res;
    type Error = Failure;
    type Future = <PoolLayers<S, Req, Res> as Service<Req>>::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, request: Req) -> Self::Future {
        self.0.call(request)
    }
}
