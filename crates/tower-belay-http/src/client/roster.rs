//! Keeps a request from the backends that cannot be sent it. It is translated for a backend only when
//! that backend's turn has come.

use std::sync::{Arc, OnceLock};

use http::Request;
use tower_belay::{Backend, Failure, Kind};

use super::TranslateLayer;
use super::prepared::Prepared;
use crate::wire::Replay;

/// The members of a chain's backends, in order.
#[derive(Clone, Debug, Default)]
pub(super) struct Roster(pub(super) Vec<Entry>);

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub(super) backend: Arc<str>,
    /// The same, unless the backend is a pool.
    pub(super) member: Arc<str>,
    pub(super) translate: TranslateLayer,
}

/// In a request's extensions, it names the only members that may have it.
#[derive(Clone)]
pub(super) struct Only(pub(super) Vec<Arc<str>>);

/// For each entry, why it cannot have the request, once that is known. It travels in the extensions.
#[derive(Clone)]
struct Bars {
    roster: Arc<Roster>,
    reasons: Arc<[OnceLock<Option<Failure>>]>,
    /// The reason for a backup that is not an upstream.
    others: Option<Failure>,
}

impl Roster {
    pub(super) fn add(&mut self, backend: &Prepared) {
        self.0.extend(backend.members.iter().map(|member| Entry {
            backend: backend.name.clone(),
            member: member.name.clone(),
            translate: member.translate(),
        }));
    }

    /// Labels `request` with what its path says of who cannot have it.
    pub(super) fn screen(self: &Arc<Self>, request: &mut Request<Replay>) {
        request.extensions_mut().remove::<Bars>();
        let only = request.extensions_mut().remove::<Only>();
        if only.is_none() && self.0.iter().all(|it| matches!(it.translate.needs(request), Ok(None)))
        {
            return;
        }
        // With no message, it is not reported.
        let others = only.as_ref().map(|_| Failure::new(Kind::InvalidRequest));
        let reasons = self.0.iter().map(|entry| match entry.translate.needs(request) {
            _ if only.as_ref().is_some_and(|it| !it.0.contains(&entry.member)) => {
                others.clone().into()
            }
            Ok(Some(_)) => OnceLock::new(),
            known => known.err().into(),
        });
        let bars = Bars { roster: self.clone(), reasons: reasons.collect(), others };
        request.extensions_mut().insert(bars);
    }
}

impl Bars {
    fn known(&self, at: usize) -> Option<&Failure> {
        self.reasons[at].get()?.as_ref()
    }

    fn find_out(&self, at: usize, request: &Request<Replay>) -> Option<&Failure> {
        let (entries, layer) = (&self.roster.0, &self.roster.0[at].translate);
        // The members of a pool are usually alike, and one translation does for them all.
        let is_alike = |it: &usize| entries[*it].translate.target == layer.target;
        let has_passed =
            || (0..at).filter(is_alike).any(|it| matches!(self.reasons[it].get(), Some(None)));
        self.reasons[at]
            .get_or_init(|| if has_passed() { None } else { layer.refusal(request) })
            .as_ref()
    }

    /// A pool is skipped only if all its members are.
    fn against<'a>(
        &'a self,
        backend: &Backend,
        reason: impl Fn(usize) -> Option<&'a Failure>,
    ) -> Option<Failure> {
        let members =
            (0..self.reasons.len()).filter(|at| *self.roster.0[*at].backend == *backend.name());
        let reasons: Vec<_> = members.map(reason).collect::<Option<_>>()?;
        reasons.first().copied().or(self.others.as_ref()).cloned()
    }
}

pub(super) fn skip(request: &Request<Replay>, backend: &Backend) -> Option<Failure> {
    let bars: &Bars = request.extensions().get()?;
    bars.against(backend, |at| bars.known(at))
}

pub(super) fn skip_when_due(request: &Request<Replay>, backend: &Backend) -> Option<Failure> {
    let bars: &Bars = request.extensions().get()?;
    bars.against(backend, |at| bars.find_out(at, request))
}

pub(super) fn can_serve(request: &Request<Replay>, member: &str) -> bool {
    request.extensions().get().is_none_or(|bars: &Bars| {
        let at = bars.roster.0.iter().position(|it| *it.member == *member);
        at.is_none_or(|at| bars.find_out(at, request).is_none())
    })
}
