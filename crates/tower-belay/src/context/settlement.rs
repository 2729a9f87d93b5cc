use std::sync::{Arc, Mutex};

use super::Remark;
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

/// The layers' side of a [`Settlement`]. Holds `None` once it is over.
#[derive(Clone)]
pub(crate) struct Unsettled(Arc<Mutex<Option<Vec<Party>>>>);

type Party = Box<dyn FnOnce(Ending<'_>) + Send>;

impl Settlement {
    /// Tells the layers above that the result comes later.
    ///
    /// Call it just before the backend's future returns, with no `.await` in between.
    pub fn defer() -> Self {
        let unsettled = Unsettled(Arc::new(Mutex::new(Some(Vec::new()))));
        unsettled.clone().pass_up();
        Self(unsettled)
    }

    /// The response arrived whole, and used these tokens if they are known.
    pub fn succeed(self, usage: Option<Usage>) {
        self.0.end(Ending::Succeeded(usage));
    }

    /// The response failed part of the way through.
    pub fn fail(self, failure: &Failure) {
        self.0.end(Ending::Failed(failure));
    }
}

impl Drop for Settlement {
    fn drop(&mut self) {
        self.0.end(Ending::Abandoned);
    }
}

impl Unsettled {
    /// Calls `party` at the end, and lets the next layer up join too.
    pub(crate) fn join(self, party: impl FnOnce(Ending<'_>) + Send + 'static) {
        if let Some(parties) = &mut *lock(&self.0) {
            parties.push(Box::new(party));
        }
        self.pass_up();
    }

    fn pass_up(self) {
        Remark::Unsettled(self).make();
    }

    pub(super) fn is_over(&self) -> bool {
        lock(&self.0).is_none()
    }

    fn end(&self, ending: Ending<'_>) {
        let parties = lock(&self.0).take();
        for party in parties.into_iter().flatten() {
            party(ending);
        }
    }
}
