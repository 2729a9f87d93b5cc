//! Keeps a request from the backends that cannot be sent it, before any of them is tried.

use std::sync::Arc;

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
    backend: Arc<str>,
    /// The same, unless the backend is a pool.
    pub(super) member: Arc<str>,
    pub(super) translate: TranslateLayer,
}

/// For each entry, why it cannot have the request. It travels in the request's extensions.
#[derive(Clone)]
struct Bars {
    roster: Arc<Roster>,
    reasons: Arc<[Option<Failure>]>,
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

    pub(super) fn translates(&self) -> bool {
        self.0.iter().any(|it| !it.translate.target.speaks.is_empty())
    }

    /// Labels `request` with who cannot have it. With `only`, that is also everybody not named there.
    pub(super) fn screen(
        self: &Arc<Self>,
        request: &mut Request<Replay>,
        only: Option<&[Arc<str>]>,
    ) {
        request.extensions_mut().remove::<Bars>();
        if only.is_none() && !self.translates() {
            return;
        }
        let others = only.map(|_| {
            Failure::new(Kind::InvalidRequest)
                .with_message("it was not asked for this continuation")
        });
        // The members of a pool are usually alike, and one translation does for them all.
        let mut latest: Option<(&TranslateLayer, Option<Failure>)> = None;
        let reasons = self.0.iter().map(|entry| {
            if only.is_some_and(|only| !only.contains(&entry.member)) {
                return others.clone();
            }
            latest.take_if(|(layer, _)| **layer != entry.translate);
            latest
                .get_or_insert_with(|| (&entry.translate, entry.translate.translate(request).err()))
                .1
                .clone()
        });
        let bars = Bars { roster: self.clone(), reasons: reasons.collect(), others };
        request.extensions_mut().insert(bars);
    }
}

impl Bars {
    fn each(&self) -> impl Iterator<Item = (&Entry, &Option<Failure>)> {
        self.roster.0.iter().zip(&*self.reasons)
    }
}

pub(super) fn skip(request: &Request<Replay>, backend: &Backend) -> Option<Failure> {
    let bars: &Bars = request.extensions().get()?;
    let reasons =
        bars.each().filter(|(entry, _)| *entry.backend == *backend.name()).map(|(_, it)| it);
    reasons.min_by_key(|reason| reason.is_some()).unwrap_or(&bars.others).clone()
}

pub(super) fn can_serve(request: &Request<Replay>, member: &str) -> bool {
    let is_barred = |bars: &Bars| {
        bars.each().any(|(entry, reason)| *entry.member == *member && reason.is_some())
    };
    !request.extensions().get().is_some_and(is_barred)
}
