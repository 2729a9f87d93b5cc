//! The checkpoints that are open in a run, for work that has not been handed one.

use std::sync::{Arc, Mutex, Weak};

use tower_belay::{Events, Run};

use super::{Checkpoint, Shared};
use crate::util::lock;

#[derive(Default)]
struct Open(Mutex<Vec<Weak<Shared>>>);

impl Checkpoint {
    pub(super) fn list_in(&self, run: &Run) {
        let open = run.state::<Open>();
        let mut open = lock(&open.0);
        open.retain(|it| it.strong_count() > 0);
        open.push(Arc::downgrade(&self.0));
    }

    pub(crate) fn all_in(run: &Run) -> Vec<Self> {
        let open = lock(&run.state::<Open>().0).clone();
        open.iter().filter_map(Weak::upgrade).map(|it| Self(it, Events::new())).collect()
    }
}
