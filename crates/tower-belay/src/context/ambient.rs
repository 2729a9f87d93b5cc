//! The one thread-local through which layers talk.
//!
//! An outer layer lends a value to it for the length of each poll, and takes the value back
//! afterwards. Facts travel down that way. To hear from the layers inside, the outer layer lends a
//! [`Slot`], and keeps it between polls. So it does not matter in which poll an inner layer writes,
//! nor, once [`Carried`] has taken the slot along, in which task.

use std::cell::Cell;
use std::sync::{Arc, Mutex};

use tokio::time::Instant;

use super::exemption::Exempted;
use super::{AttemptContext, Counter, Cutoff, ResponseNote};
use crate::failure::Printed;
use crate::spend::Outer;

pub(crate) struct Ambient {
    /// An [`AttemptContext`], packed, and its time limit.
    pub(super) attempt: Cell<u128>,
    pub(super) time_limit: Cell<Option<Instant>>,
    pub(super) key: Cell<Option<Arc<str>>>,
    pub(super) cutoff: Cell<Cutoff>,
    pub(super) note: Cell<Slot<Option<ResponseNote>>>,
    pub(super) exempted: Cell<Slot<Exempted>>,
    pub(crate) spend: Cell<Outer>,
    pub(super) retries: Cell<Counter>,
    pub(crate) has_retried: Cell<bool>,
    pub(super) effects: Cell<Counter>,
    pub(crate) printed: Cell<Printed>,
    dropping: Cell<Dropping>,
}

thread_local! {
    static AMBIENT: Ambient = const {
        Ambient {
            attempt: Cell::new(0),
            time_limit: Cell::new(None),
            key: Cell::new(None),
            cutoff: Cell::new(Cutoff::Never),
            note: Cell::new(Slot::Unowned),
            exempted: Cell::new(Slot::Unowned),
            spend: Cell::new(Outer::NONE),
            retries: Cell::new(Counter::ZERO),
            has_retried: Cell::new(false),
            effects: Cell::new(Counter::ZERO),
            printed: Cell::new(None),
            dropping: Cell::new(Dropping::PLAIN),
        }
    };
}

/// Picks one field of the record.
pub(crate) trait Field<T>: Fn(&Ambient) -> &Cell<T> + Copy {}

impl<T, F: Fn(&Ambient) -> &Cell<T> + Copy> Field<T> for F {}

/// Puts `value` in `field` while `work` runs, and takes it back even after a panic.
#[inline]
pub(crate) fn lend<T: Default, R>(
    field: impl Field<T>,
    value: &mut T,
    work: impl FnOnce() -> R,
) -> R {
    struct Loan<'a, T: Default, F: Field<T>>(F, &'a mut T);

    impl<T: Default, F: Field<T>> Loan<'_, T, F> {
        #[inline]
        fn swap(&mut self) {
            // The record is gone only while the thread exits.
            _ = AMBIENT.try_with(|it| *self.1 = self.0(it).replace(std::mem::take(self.1)));
        }
    }

    impl<T: Default, F: Field<T>> Drop for Loan<'_, T, F> {
        #[inline]
        fn drop(&mut self) {
            self.swap();
        }
    }

    let mut loan = Loan(field, value);
    loan.swap();
    work()
}

/// Like [`lend`], for a value that is only read. It spares every layer two copies.
#[inline]
pub(super) fn show<T: Copy, R>(field: impl Field<T>, value: T, work: impl FnOnce() -> R) -> R {
    struct Restore<T: Copy, F: Field<T>>(F, T);

    impl<T: Copy, F: Field<T>> Drop for Restore<T, F> {
        #[inline]
        fn drop(&mut self) {
            _ = AMBIENT.try_with(|it| self.0(it).set(self.1));
        }
    }

    let _restore = Restore(field, AMBIENT.try_with(|it| field(it).replace(value)).unwrap_or(value));
    work()
}

#[inline]
pub(super) fn get<T: Copy + Default>(field: impl Field<T>) -> T {
    AMBIENT.try_with(|it| field(it).get()).unwrap_or_default()
}

/// Reads or changes what has been lent to `field`.
#[inline]
pub(crate) fn with<T: Default, R>(field: impl Field<T>, work: impl FnOnce(&mut T) -> R) -> R {
    let mut value = AMBIENT.try_with(|it| field(it).take()).unwrap_or_default();
    let result = work(&mut value);
    _ = AMBIENT.try_with(|it| field(it).set(value));
    result
}

/// A place that an outer layer owns, for inner layers to write in. It is allocated on first use.
#[derive(Default)]
pub(crate) enum Slot<T> {
    /// No layer is listening.
    #[default]
    Unowned,
    Unused,
    Shared(Arc<Mutex<T>>),
}

impl<T: Default> Slot<T> {
    /// The place to write in, if it has an owner.
    pub(crate) fn open(&mut self) -> Option<Arc<Mutex<T>>> {
        if matches!(self, Self::Unused) {
            *self = Self::Shared(Arc::default());
        }
        self.used().cloned()
    }

    #[inline]
    pub(crate) fn used(&self) -> Option<&Arc<Mutex<T>>> {
        match self {
            Self::Shared(shared) => Some(shared),
            Self::Unowned | Self::Unused => None,
        }
    }

    fn share(&mut self) -> Self {
        self.open().map_or(Self::Unowned, Self::Shared)
    }
}

/// The record as it was in one task, for a future that another task polls.
pub(super) struct Carried {
    attempt: AttemptContext,
    key: Option<Arc<str>>,
    cutoff: Cutoff,
    note: Slot<Option<ResponseNote>>,
    exempted: Slot<Exempted>,
    spend: Outer,
    retries: Counter,
    effects: Counter,
}

impl Carried {
    pub(super) fn current() -> Self {
        Self {
            attempt: AttemptContext::current(),
            key: with(|it| &it.key, |key| key.clone()),
            cutoff: Cutoff::current().map_or(Cutoff::Never, Cutoff::At),
            note: with(|it| &it.note, Slot::share),
            retries: with(|it| &it.retries, Counter::share),
            effects: with(|it| &it.effects, Counter::share),
            exempted: with(|it| &it.exempted, Slot::share),
            spend: with(
                |it| &it.spend,
                |it| Outer { handover: it.handover.share(), reserved: it.reserved },
            ),
        }
    }

    pub(super) fn enter<R>(&mut self, work: impl FnOnce() -> R) -> R {
        let Self { attempt, key, cutoff, note, exempted, spend, retries, effects } = self;
        let work = || lend(|it| &it.effects, effects, work);
        let work = || lend(|it| &it.retries, retries, work);
        let work = || lend(|it| &it.spend, spend, work);
        let work = || lend(|it| &it.exempted, exempted, work);
        let work = || lend(|it| &it.note, note, work);
        let work = || lend(|it| &it.cutoff, cutoff, work);
        let work = || lend(|it| &it.key, key, work);
        attempt.enter(work)
    }
}

/// Why an outer layer is dropping the futures inside it, and what turned out to be among them.
#[derive(Clone, Copy, Default)]
pub(crate) struct Dropping {
    /// A backend that started later has answered first.
    pub(crate) outrun: bool,
    pub(crate) had_breaker: bool,
    pub(crate) had_timeout: bool,
    /// A `Once` request was not in flight, or a listener has been told that it was.
    pub(crate) effect_is_accounted_for: bool,
}

impl Dropping {
    pub(crate) const PLAIN: Self = Self {
        outrun: false,
        had_breaker: false,
        had_timeout: false,
        effect_is_accounted_for: false,
    };

    /// Runs `drop`, and returns what the dropped futures noted.
    pub(crate) fn during(mut self, drop: impl FnOnce()) -> Self {
        lend(|it| &it.dropping, &mut self, drop);
        self
    }

    /// For the destructor of a future.
    #[inline]
    pub(crate) fn note<R>(note: impl FnOnce(&mut Self) -> R) -> R {
        with(|it| &it.dropping, note)
    }
}
