//! Carries a run's spending, time and loops from one process to the next.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use tower_belay::{Limit, Run};

use super::record::{Header, Progress, Record, Spent};
use crate::util::lock;

/// As many as a run's limit on repeats looks back over.
const MOST_OBSERVED: usize = 64;

/// The fingerprints of a run's latest calls, until a checkpoint has saved them.
#[derive(Default)]
pub(crate) struct Observed(Mutex<VecDeque<u64>>);

impl Observed {
    /// Counts a call and its result towards the limit on repeats.
    pub(crate) fn add(run: &Run, fingerprint: u64) {
        run.budget().observe(fingerprint);
        let observed = run.state::<Self>();
        let mut observed = lock(&observed.0);
        if observed.len() == MOST_OBSERVED {
            observed.pop_front();
        }
        observed.push_back(fingerprint);
    }
}

/// What a [`Run`] has counted of each journal that it has been opened with, so that none counts twice.
#[derive(Default)]
struct Closed(Mutex<HashMap<JournalId, Counted>>);

type JournalId = (String, u64, u32);

#[derive(Default)]
struct Counted {
    /// What is in the journal, and what is not yet.
    saved: Spent,
    unsaved: Spent,
    /// The order of the latest row's progress.
    order: u64,
}

/// Keeps a run and its journal in step.
pub(super) struct Spending {
    pub(super) run: Run,
    /// It is `None` once the journal is finished.
    id: Mutex<Option<JournalId>>,
    books: Mutex<Books>,
}

struct Books {
    counted: Counted,
    /// The run's totals when they were last looked at.
    totals: Spent,
    failures_in_a_row: u64,
    starts_afresh: bool,
}

/// What the journal's rows add up to.
#[derive(Default)]
pub(super) struct Earlier {
    saved: Spent,
    progress: Vec<Progress>,
}

impl Earlier {
    pub(super) fn read(&mut self, record: Record) {
        self.saved.add(&record.share);
        self.progress.extend(record.progress);
    }
}

impl Spending {
    /// Charges `run` with what the journal called `name` holds, and the run has not counted.
    pub(super) fn restore(run: &Run, name: &str, header: &Header, earlier: Earlier) -> Self {
        let Earlier { saved, mut progress } = earlier;
        progress.sort_by_key(|it| it.order);

        let (id, budget) = ((name.to_owned(), header.started, header.id), run.budget());
        let mut known = lock(&budget.state::<Closed>().0).remove(&id).unwrap_or_default();
        known.saved.add(&known.unsaved);
        saved
            .since(&known.saved)
            .0
            .iter()
            .for_each(|(what, amount)| budget.restore(*what, *amount));
        let (order, failures_in_a_row) =
            progress.last().map_or((0, 0), |it| (it.order, it.failures_in_a_row));
        budget.restore(
            Limit::FailuresInARow,
            if order > known.order { failures_in_a_row } else { 0 },
        );
        let counted = &progress[progress.iter().rposition(|it| it.starts_afresh).unwrap_or(0)..];
        let unseen = counted.iter().filter(|it| it.order > known.order).flat_map(|it| &it.observed);
        unseen.for_each(|it| budget.restore_observed(*it));
        // The runs of its steps must find this, and not make their own.
        lock(&budget.state::<Observed>().0).clear();

        let counted =
            Counted { unsaved: known.saved.since(&saved), saved, order: order.max(known.order) };
        let books = Mutex::new(Books {
            counted,
            totals: totals(run),
            failures_in_a_row,
            starts_afresh: false,
        });
        Self { run: run.clone(), id: Mutex::new(Some(id)), books }
    }

    /// Adds to `record` what has happened since the last row that was written.
    pub(super) fn record(&self, record: &mut Record) {
        let (books, budget) = (&mut *self.caught_up(), self.run.budget());
        let unsaved = std::mem::take(&mut books.counted.unsaved);
        record.share.add(&unsaved);
        books.counted.saved.add(&unsaved);

        let failures_in_a_row = budget.spent(Limit::FailuresInARow);
        let fresh = std::mem::take(&mut *lock(&budget.state::<Observed>().0));
        if std::mem::replace(&mut books.failures_in_a_row, failures_in_a_row) != failures_in_a_row
            || !fresh.is_empty()
            || books.starts_afresh
        {
            books.counted.order += 1;
            let starts_afresh = std::mem::take(&mut books.starts_afresh);
            let earlier = record.progress.take().into_iter().flat_map(|it| it.observed);
            let observed = earlier.chain(fresh).collect();
            record.progress = Some(Progress {
                order: books.counted.order,
                failures_in_a_row,
                observed,
                starts_afresh,
            });
        }
    }

    /// The store has gone back in time, and holds only `saved`. The next row makes up the rest.
    pub(super) fn went_back(&self, saved: Spent) {
        let counted = &mut lock(&self.books).counted;
        counted.unsaved.add(&counted.saved.since(&saved));
        counted.saved = saved;
    }

    pub(super) fn forget_loops(&self) {
        self.run.budget().forget_loops();
        lock(&self.books).starts_afresh = true;
    }

    pub(super) fn finish(&self) {
        *lock(&self.id) = None;
    }

    fn caught_up(&self) -> std::sync::MutexGuard<'_, Books> {
        let (mut books, now) = (lock(&self.books), totals(&self.run));
        let added = now.since(&books.totals);
        books.counted.unsaved.add(&added);
        books.totals = now;
        books
    }
}

impl Drop for Spending {
    fn drop(&mut self) {
        let closed: Arc<Closed> = self.run.budget().state();
        let counted = std::mem::take(&mut self.caught_up().counted);
        lock(&closed.0).extend(lock(&self.id).take().map(|id| (id, counted)));
    }
}

fn totals(run: &Run) -> Spent {
    let mut totals = Spent::of(run.budget());
    totals.0.insert(Limit::Time, run.budget().spent(Limit::Time));
    totals
}
