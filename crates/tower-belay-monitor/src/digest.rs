//! Logs the first failure of each tool and kind in full, and only counts the rest.

use std::collections::BTreeMap;

use tower_belay::{Failure, Kind};

/// One tool's repeats since the last summary.
#[derive(Default)]
pub(crate) struct Digest(BTreeMap<Kind, u64>);

/// Written once the monitor's lock is released, as a subscriber may be slow.
pub(crate) enum Line {
    First(Failure),
    Repeats(Kind, u64),
}

impl Digest {
    pub(crate) fn count(&mut self, failure: &Failure) -> Option<Line> {
        let repeats = self.0.entry(failure.kind()).and_modify(|repeats| *repeats += 1);
        let is_first = matches!(repeats, std::collections::btree_map::Entry::Vacant(_));
        repeats.or_default();
        is_first.then(|| Line::First(failure.clone()))
    }

    /// A kind that has been quiet for a whole interval is logged in full when it comes back.
    pub(crate) fn summarise(&mut self) -> Vec<Line> {
        self.0.retain(|_, repeats| *repeats > 0);
        self.0
            .iter_mut()
            .map(|(kind, repeats)| Line::Repeats(*kind, std::mem::take(repeats)))
            .collect()
    }
}

impl Line {
    pub(crate) fn write(&self, tool: &str) {
        match self {
            Self::First(failure) => {
                tracing::warn!(tool, kind = failure.kind().as_str(), "{failure:#}")
            }
            Self::Repeats(kind, repeats) => {
                tracing::warn!(
                    tool,
                    kind = kind.as_str(),
                    repeats,
                    "more failures like the one logged"
                );
            }
        }
    }
}
