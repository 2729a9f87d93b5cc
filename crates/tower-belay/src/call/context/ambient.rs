//! The one thread-local through which layers talk.
//!
//! An outer layer lends a value to it for the length of each poll, and takes the value back
//! afterwards. Facts travel down that way. To hear from the layers inside, the outer layer lends a
//! [`Slot`], and keeps it between polls. So it does not matter in which poll an inner layer writes,
//! nor, once [`Carried`] has taken the slot along, in which task.

use std::cell::{Cell, RefCell};
use std::sync::{Arc, Mutex};

use super::clock::Inside;
use super::{Cutoff, Dropping, ResponseNote, Signs};
use crate::call::Budget;
use crate::call::attempts::Frames;
use crate::call::order::Roles;
use crate::call::spending::Outer;

pub(crate) struct Ambient {
    frames: RefCell<Frames>,
    pub(super) cutoff: Cell<Cutoff>,
    pub(super) soft_end: Cell<Cutoff>,
    pub(super) clock: Cell<Slot<Inside>>,
    pub(super) note: Cell<Slot<Option<ResponseNote>>>,
    pub(super) dropping: Cell<Dropping>,
    pub(super) signs: Cell<Signs>,
    pub(in crate::call) spend: Cell<Outer>,
    /// What the budget layers outside were given. Meters charge it as well as the run.
    pub(in crate::call) budget: Cell<Option<Budget>>,
    /// The layers outside the one that is being polled ready, and those met inside it.
    pub(in crate::call) order: Cell<(Roles, Roles)>,
    pub(in crate::call) is_calling: Cell<bool>,
    /// The name of the last service type that said that its `call` starts nothing.
    pub(in crate::call) lazy: Cell<&'static str>,
}

thread_local! {
    static AMBIENT: Ambient = const {
        Ambient {
            frames: RefCell::new(Frames::NONE),
            cutoff: Cell::new(Cutoff::Never),
            soft_end: Cell::new(Cutoff::Never),
            clock: Cell::new(Slot::Unowned),
            note: Cell::new(Slot::Unowned),
            dropping: Cell::new(Dropping::PLAIN),
            signs: Cell::new(Signs::NONE),
            spend: Cell::new(Outer::NONE),
            budget: Cell::new(None),
            order: Cell::new((Roles::NONE, Roles::NONE)),
            is_calling: Cell::new(false),
            lazy: Cell::new(""),
        }
    };
}

/// Reads or changes the stack of attempts. `work` must not poll anything.
#[inline(always)]
pub(in crate::call) fn frames<R: Default>(work: impl FnOnce(&mut Frames) -> R) -> R {
    AMBIENT.try_with(|it| work(&mut it.frames.borrow_mut())).unwrap_or_default()
}

/// Picks one field of the record.
pub(crate) trait Field<T>: Fn(&Ambient) -> &Cell<T> + Copy {}

impl<T, F: Fn(&Ambient) -> &Cell<T> + Copy> Field<T> for F {}

/// Puts `value` in `field` while `work` runs, and takes it back even after a panic.
#[inline(always)]
pub(crate) fn lend<T: Default, R>(
    field: impl Field<T>,
    value: &mut T,
    work: impl FnOnce() -> R,
) -> R {
    struct Loan<'a, T: Default, F: Field<T>>(F, &'a mut T);

    impl<T: Default, F: Field<T>> Loan<'_, T, F> {
        #[inline(always)]
        fn swap(&mut self) {
            // The record is gone only while the thread exits.
            _ = AMBIENT.try_with(|it| *self.1 = self.0(it).replace(std::mem::take(self.1)));
        }
    }

    impl<T: Default, F: Field<T>> Drop for Loan<'_, T, F> {
        #[inline(always)]
        fn drop(&mut self) {
            self.swap();
        }
    }

    let mut loan = Loan(field, value);
    loan.swap();
    work()
}

/// Like [`lend`], for a value that is only read. It spares every layer two copies.
#[inline(always)]
pub(crate) fn show<T: Copy, R>(field: impl Field<T>, value: T, work: impl FnOnce() -> R) -> R {
    struct Restore<T: Copy, F: Field<T>>(F, T);

    impl<T: Copy, F: Field<T>> Drop for Restore<T, F> {
        #[inline(always)]
        fn drop(&mut self) {
            _ = AMBIENT.try_with(|it| self.0(it).set(self.1));
        }
    }

    let _restore = Restore(field, AMBIENT.try_with(|it| field(it).replace(value)).unwrap_or(value));
    work()
}

#[inline(always)]
pub(crate) fn get<T: Copy + Default>(field: impl Field<T>) -> T {
    AMBIENT.try_with(|it| field(it).get()).unwrap_or_default()
}

#[inline(always)]
pub(crate) fn set<T>(field: impl Field<T>, value: T) {
    _ = AMBIENT.try_with(|it| field(it).set(value));
}

/// Reads or changes what has been lent to `field`.
#[inline(always)]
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
pub(in crate::call) struct Carried {
    frames: Frames,
    cutoff: Cutoff,
    soft_end: Cutoff,
    clock: Slot<Inside>,
    note: Slot<Option<ResponseNote>>,
    spend: Outer,
    budget: Option<Budget>,
}

impl Carried {
    pub(in crate::call) fn current() -> Self {
        Self {
            frames: frames(Frames::share),
            cutoff: get(|it| &it.cutoff).fixed(),
            soft_end: get(|it| &it.soft_end).fixed(),
            clock: with(|it| &it.clock, Slot::share),
            note: with(|it| &it.note, Slot::share),
            spend: with(
                |it| &it.spend,
                |it| Outer { handover: it.handover.share(), reserved: it.reserved },
            ),
            budget: with(|it| &it.budget, |it| it.clone()),
        }
    }

    pub(in crate::call) fn enter<R>(&mut self, work: impl FnOnce() -> R) -> R {
        struct Swapped<'a>(&'a mut Frames);

        impl Drop for Swapped<'_> {
            fn drop(&mut self) {
                frames(|frames| std::mem::swap(frames, self.0));
            }
        }

        let Self { frames: own, cutoff, soft_end, clock, note, spend, budget } = self;
        frames(|frames| std::mem::swap(frames, own));
        let _swapped = Swapped(own);
        let work = || lend(|it| &it.spend, spend, work);
        let work = || lend(|it| &it.budget, budget, work);
        let work = || lend(|it| &it.clock, clock, work);
        let work = || lend(|it| &it.note, note, work);
        show(|it| &it.cutoff, *cutoff, || show(|it| &it.soft_end, *soft_end, work))
    }
}
