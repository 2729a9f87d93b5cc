use std::error::Error;
use std::sync::Arc;

use tower::BoxError;

use super::order::{MISORDERED, OrderCheck};
use crate::call::{Terms, UsageFn};
use crate::failure::{Failure, causes};

/// A chain of rules. The first to return a failure decides; a rule abstains with `None`.
///
/// A rule returns a [`Kind`](crate::Kind), or a whole [`Failure`] to add a message, a retry hint
/// or how far the request got.
pub struct Classifier<Res> {
    /// `None` until there is a rule, so that an empty classifier costs nothing to clone.
    rules: Option<Arc<Rules<Res>>>,
}

type Rule<T> = Arc<dyn Fn(&T) -> Option<Failure> + Send + Sync>;

struct Rules<Res> {
    errors: Vec<Rule<dyn Error>>,
    responses: Vec<Rule<Res>>,
    usage: Option<UsageFn<Res>>,
    order: OrderCheck,
}

unbounded_impls!(Classifier<Res> { rules });
unbounded_impls!(Rules<Res> { errors, responses, usage, order });

impl<Res> Default for Classifier<Res> {
    fn default() -> Self {
        Self::new()
    }
}

impl<Res> Classifier<Res> {
    /// No rules yet.
    pub fn new() -> Self {
        Self { rules: None }
    }

    /// Adds a rule for errors of type `E`, wherever they are in the chain of sources.
    ///
    /// `#[error(transparent)]` takes the wrapped error out of that chain, so give the rule the outer
    /// type. So does a bare `?` into `anyhow::Error`; after `.context(..)` it is there. A `Failure`,
    /// and I/O and reqwest errors, get a kind however they are wrapped. A rule for one of those errors
    /// is your word on how far the request got, which lets a `Once` request be sent again.
    #[must_use]
    pub fn error<E, V>(mut self, rule: impl Fn(&E) -> Option<V> + Send + Sync + 'static) -> Self
    where
        E: Error + 'static,
        V: Into<Failure>,
    {
        self.rules_mut().errors.push(Arc::new(move |error| {
            causes(error).find_map(|cause| rule(cause.downcast_ref()?)).map(Into::into)
        }));
        self
    }

    /// Adds a rule for successful responses. This is where output is validated.
    #[must_use]
    pub fn response<V>(mut self, rule: impl Fn(&Res) -> Option<V> + Send + Sync + 'static) -> Self
    where
        V: Into<Failure>,
    {
        self.rules_mut().responses.push(Arc::new(move |response| rule(response).map(Into::into)));
        self
    }

    /// Asks `next` where this one abstains.
    #[must_use]
    pub fn or(mut self, next: impl Into<Self>) -> Self {
        if let Some(next) = next.into().rules {
            self.rules_mut().errors.extend_from_slice(&next.errors);
            self.rules_mut().responses.extend_from_slice(&next.responses);
        }
        self
    }

    pub(super) fn reading_usage(mut self, usage: Option<UsageFn<Res>>) -> Self {
        if self.rules.is_some() {
            self.rules_mut().usage = usage;
        }
        self
    }

    pub(super) fn judge_response(&self, response: &Res) -> Option<Failure> {
        let rules = self.rules.as_ref()?;
        let failure = rules.responses.iter().find_map(|rule| rule(response))?;
        Some(match failure.usage().or_else(|| rules.usage.as_ref()?(response)) {
            Some(usage) => failure.with_usage(usage),
            None => failure,
        })
    }

    pub(super) fn judge_error(&self, error: impl Into<BoxError>) -> Failure {
        let failure = Failure::from_error(error);
        let verdict = failure
            .source()
            .filter(|_| failure.facts().guessed)
            .and_then(|source| self.rules.as_ref()?.errors.iter().find_map(|rule| rule(source)));
        match verdict {
            Some(verdict) if failure.was_judged() => {
                // A retry around it can still act on the kind.
                self.rules
                    .iter()
                    .filter(|_| !Terms::current().is_retried)
                    .for_each(|it| it.order.warn());
                failure.reclassified(verdict).edit(|facts| facts.misordered = Some(MISORDERED))
            }
            Some(verdict) => failure.reclassified(verdict),
            None => failure,
        }
    }

    #[inline]
    pub(super) fn check_order<R>(&self, poll_ready: impl FnOnce() -> R) -> R {
        match &self.rules {
            Some(rules) => rules.order.check(!rules.errors.is_empty(), poll_ready),
            None => poll_ready(),
        }
    }

    fn rules_mut(&mut self) -> &mut Rules<Res> {
        let empty = || {
            Arc::new(Rules {
                errors: Vec::new(),
                responses: Vec::new(),
                usage: None,
                order: OrderCheck::default(),
            })
        };
        Arc::make_mut(self.rules.get_or_insert_with(empty))
    }
}
