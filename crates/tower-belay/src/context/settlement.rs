use std::sync::{Arc, Mutex};

use super::ResponseNote;
use crate::util::lock;
use crate::{Failure, Usage};

/// The end of a response that is still arriving, such as a stream.
///
/// A backend that returns before it knows the result calls [`Settlement::defer`] and gives the
/// value to its response body. The breaker and budgets above then wait for the body's word instead
/// of counting a success. Dropping it means that the reader left: the breaker takes no view, and
/// the budget charges its reservation as an estimate.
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
#[derive(Clone, Copy)]
pub(crate) enum Ending<'a> {
    Succeeded(Option<Usage>),
    Failed(&'a Failure),
    Abandoned,
}

/// The kinds of layer that wait for a stream's end. One of each does: the nearest to the stream.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Party {
    Spend,
    Breaker,
    Admission,
    Budget,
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
