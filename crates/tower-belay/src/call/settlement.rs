use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};

use super::{Listener, ResponseNote};
use crate::failure::{Failure, Usage};
use crate::util::lock;

/// The end of a response that is still arriving, such as a stream.
///
/// A backend that returns before it knows the result calls [`Settlement::defer`] and gives the
/// value to its response body. The breaker and budgets above then wait for the body's word instead
/// of counting a success. Dropping it means that the reader left: the breaker takes no view, and
/// the budget charges what was [delivered](Self::delivered), or else an estimate.
///
/// ```
/// use tower_belay::{Failure, Settlement, Usage};
///
/// struct Tokens { settlement: Settlement }
///
/// async fn backend(prompt: String) -> Result<Tokens, Failure> {
///     Ok(Tokens { settlement: Settlement::defer() })
/// }
///
/// fn on_last_token(stream: Tokens) {
///     stream.settlement.succeed(Some(Usage::new(12, 80)));
/// }
/// ```
#[must_use = "dropping a settlement abandons the response"]
pub struct Settlement(Unsettled);

opaque_debug!(Settlement);

/// How a response ended.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Ending<'a> {
    /// It arrived whole. A stream gives the tokens that it used, if they are known.
    Succeeded(Option<Usage>),
    /// It failed, before or after it had begun.
    Failed(&'a Failure),
    /// Its caller or its reader left.
    Abandoned,
}

/// The kinds of layer that wait for a stream's end. One of each does: the nearest to the stream.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Party {
    Spend,
    Breaker,
    Admission,
    Budget,
    /// Somebody else's layer. Any number of them can.
    Other,
}

/// The layers' side of a [`Settlement`].
#[derive(Clone, Default)]
pub(crate) struct Unsettled(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    parties: Vec<Party>,
    waiting: Vec<Box<dyn FnOnce(Ending<'_>) + Send>>,
    /// Kept for layers that get the response only after its end.
    ended: Option<Ended>,
    delivered: Option<Usage>,
    is_being_read: bool,
    is_detached: bool,
}

#[derive(Clone)]
enum Ended {
    Succeeded(Option<Usage>),
    Failed(Failure),
    Abandoned,
}

impl Ended {
    fn as_ending(&self) -> Ending<'_> {
        match self {
            Self::Succeeded(usage) => Ending::Succeeded(*usage),
            Self::Failed(failure) => Ending::Failed(failure),
            Self::Abandoned => Ending::Abandoned,
        }
    }
}

impl Settlement {
    /// Tells the layers above that the result comes later.
    ///
    /// Call it in the backend's future, or in one that [`Run::carry`](crate::Run::carry) has taken
    /// to another task.
    pub fn defer() -> Self {
        let unsettled = Unsettled::default();
        ResponseNote::Unsettled(unsettled.clone()).pass_up();
        Self(unsettled)
    }

    /// For a layer of your own: awaits `call`, and tells `at_end` once how its response ended. For
    /// a stream, that is after this has returned.
    ///
    /// ```
    /// use tower_belay::{Ending, Failure, Settlement};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Failure> {
    /// let (tell, hear) = std::sync::mpsc::channel();
    /// let call = async { Ok::<_, Failure>(Settlement::defer()) };
    /// let at_end = move |ending: Ending<'_>| _ = tell.send(matches!(ending, Ending::Succeeded(_)));
    /// let stream = Settlement::watch(call, at_end).await?;
    ///
    /// assert!(hear.try_recv().is_err());
    /// stream.succeed(None);
    /// assert_eq!(hear.try_recv(), Ok(true));
    /// # Ok(()) }
    /// ```
    pub async fn watch<T>(
        call: impl Future<Output = Result<T, Failure>>,
        at_end: impl FnOnce(Ending<'_>) + Send + 'static,
    ) -> Result<T, Failure> {
        // Being a settlement, it also tells of a caller who leaves.
        let own = Self(Unsettled::default());
        lock(&own.0.0).waiting.push(Box::new(at_end));
        let (mut call, mut listener) = (pin!(call), Listener::new());
        let result = poll_fn(|cx| listener.listen(|| call.as_mut().poll(cx))).await;
        match (&result, listener.take()) {
            (Err(failure), _) => own.fail(failure),
            (Ok(_), Some(ResponseNote::Unsettled(stream))) if stream.is_free_of(&[]) => {
                stream.join(Party::Other, |ending| match ending {
                    Ending::Succeeded(usage) => own.succeed(usage),
                    Ending::Failed(failure) => own.fail(failure),
                    Ending::Abandoned => drop(own),
                });
            }
            (Ok(_), note) => {
                note.into_iter().for_each(ResponseNote::pass_up);
                own.succeed(None);
            }
        }
        result
    }

    /// Says how many tokens the reader has had so far, which are charged if the end reports none.
    pub fn delivered(&self, so_far: Usage) {
        lock(&self.0.0).delivered = Some(so_far);
    }

    /// Says that the reader has begun. Only then do its task's other calls wait for its budget.
    pub fn start_reading(&self) {
        lock(&self.0.0).is_being_read = true;
    }

    /// Says that it ends only when somebody asks for its result, as a job in the background does.
    /// A call does not wait for a budget that only such responses hold, since its caller may be the one to ask.
    pub fn detach(&self) {
        lock(&self.0.0).is_detached = true;
    }

    /// The response arrived whole, and used these tokens if they are known.
    pub fn succeed(self, usage: Option<Usage>) {
        self.0.end(&Ended::Succeeded(usage));
    }

    /// The response failed part of the way through.
    pub fn fail(self, failure: &Failure) {
        self.0.end(&Ended::Failed(failure.clone()));
    }
}

impl Drop for Settlement {
    fn drop(&mut self) {
        self.0.end(&Ended::Abandoned);
    }
}

impl Unsettled {
    pub(crate) fn is_being_read(&self) -> bool {
        lock(&self.0).is_being_read
    }

    pub(crate) fn is_detached(&self) -> bool {
        lock(&self.0).is_detached
    }

    pub(crate) fn delivered(&self) -> Option<Usage> {
        lock(&self.0).delivered
    }

    /// Whether none of `parties` has joined. A stream that was dropped is nobody's response.
    pub(crate) fn is_free_of(&self, parties: &[Party]) -> bool {
        let state = lock(&self.0);
        !matches!(state.ended, Some(Ended::Abandoned))
            && !state.parties.iter().any(|party| parties.contains(party))
    }

    /// Calls `at_end` at the end, or now if that has come, and lets the next layer up join too.
    pub(crate) fn join(self, party: Party, at_end: impl FnOnce(Ending<'_>) + Send + 'static) {
        let mut state = lock(&self.0);
        state.parties.push(party);
        if let Some(ended) = state.ended.clone() {
            drop(state);
            at_end(ended.as_ending());
        } else {
            state.waiting.push(Box::new(at_end));
            drop(state);
        }
        ResponseNote::Unsettled(self).pass_up();
    }

    fn end(&self, ended: &Ended) {
        let mut state = lock(&self.0);
        state.ended.get_or_insert_with(|| ended.clone());
        let waiting = std::mem::take(&mut state.waiting);
        drop(state);
        waiting.into_iter().for_each(|at_end| at_end(ended.as_ending()));
    }
}
