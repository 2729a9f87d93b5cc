//! Protects a closure, for code that has no service.

use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower::{BoxError, Layer, Service};

use super::StackLayer;
use crate::call::Effect;
use crate::failure::Failure;
use crate::util::lock;

impl StackLayer<(), ()> {
    /// Runs `attempt` as often as the stack allows. It may borrow, and it may return any type.
    ///
    /// Every call shares the stack's breaker and retry allowance, so keep one stack for a backend.
    ///
    /// ```
    /// use tower_belay::{Effect, Stack};
    ///
    /// async fn fetch(url: &str) -> std::io::Result<String> {
    ///     Ok(format!("the page at {url}"))
    /// }
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), tower_belay::Failure> {
    /// let stack = Stack::new(Effect::Repeatable).named("wiki");
    /// let url = String::from("https://example.org");
    /// let page = stack.call(|| fetch(&url)).await?;
    /// # assert!(page.ends_with(&url));
    /// # Ok(()) }
    /// ```
    pub async fn call<T, E, F>(&self, attempt: impl FnMut() -> F) -> Result<T, Failure>
    where
        F: Future<Output = Result<T, E>>,
        E: Into<BoxError>,
    {
        let (attempt, answer) = (Mutex::new(attempt), Mutex::new(None));
        let mut service = self.layer(Closure { attempt: &attempt, answer: &answer });
        std::future::poll_fn(|cx| service.poll_ready(cx)).await?;
        service.call(()).await?;
        Ok(lock(&answer).take().expect("a success leaves its answer"))
    }

    /// Like [`call`](Self::call), with an `effect` for just this call, such as
    /// `Effect::keyed(order)`. It shares the stack's breaker and retry allowance.
    pub async fn call_as<T, E, F>(
        &self,
        effect: Effect,
        attempt: impl FnMut() -> F,
    ) -> Result<T, Failure>
    where
        F: Future<Output = Result<T, E>>,
        E: Into<BoxError>,
    {
        let (repair, retry) =
            (self.repair.clone().effect(effect.clone()), self.retry.clone().effect(effect));
        Self { repair, retry, ..self.clone() }.call(attempt).await
    }
}

/// The answer goes around the layers, so that one stack serves closures of every type.
struct Closure<'a, A, T> {
    attempt: &'a Mutex<A>,
    answer: &'a Mutex<Option<T>>,
}

impl<A, T> Clone for Closure<'_, A, T> {
    fn clone(&self) -> Self {
        Self { ..*self }
    }
}

impl<'a, A, F, T, E> Service<()> for Closure<'a, A, T>
where
    A: FnMut() -> F,
    F: Future<Output = Result<T, E>>,
    E: Into<BoxError>,
{
    type Response = ();
    type Error = Failure;
    type Future = Answering<'a, F, T>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, (): ()) -> Self::Future {
        Answering { future: lock(self.attempt)(), answer: self.answer }
    }
}

pin_project! {
    struct Answering<'a, F, T> {
        #[pin]
        future: F,
        answer: &'a Mutex<Option<T>>,
    }
}

impl<F: Future<Output = Result<T, E>>, T, E: Into<BoxError>> Future for Answering<'_, F, T> {
    type Output = Result<(), Failure>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let answer = ready!(this.future.poll(cx)).map_err(Failure::from_error)?;
        *lock(this.answer) = Some(answer);
        Poll::Ready(Ok(()))
    }
}
