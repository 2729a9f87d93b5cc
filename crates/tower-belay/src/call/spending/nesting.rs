//! A meter inside another meter. The inner one sees each attempt, so it pays for both.

use std::sync::{Arc, Mutex};

use super::reservation::Reservation;
use crate::call::Amounts;
use crate::call::context::ambient::{self, Slot};
use crate::util::lock;

/// What a spend layer lends to the layers inside it.
#[derive(Default)]
pub(crate) struct Outer {
    /// Has an owner only if that counts tokens. A price by the call is for something else.
    pub(crate) handover: Slot<Handover>,
    /// What the layers around the call have reserved. That cannot settle while the call waits.
    pub(crate) reserved: Amounts,
}

#[derive(Default)]
pub(crate) struct Handover {
    /// The outer layer puts its reservation here as soon as anybody could want it.
    pub(crate) reservation: Option<Reservation>,
    pub(crate) is_wanted: bool,
}

impl Outer {
    pub(crate) const NONE: Self = Self { handover: Slot::Unowned, reserved: Amounts::NONE };

    #[inline]
    pub(crate) fn reserved() -> Amounts {
        ambient::with(|it| &it.spend, |outer| outer.reserved)
    }

    #[inline]
    pub(crate) fn handover() -> Option<Arc<Mutex<Handover>>> {
        ambient::with(|it| &it.spend, |outer| outer.handover.open())
    }
}

/// An attempt's reservation, which an inner meter can reach.
pub(crate) struct Held {
    reservation: Option<Reservation>,
    lent: Outer,
}

impl Held {
    #[inline]
    pub(crate) fn new(reservation: Reservation) -> Self {
        let handover = if reservation.counts_tokens() { Slot::Unused } else { Slot::Unowned };
        Self {
            lent: Outer { handover, reserved: reservation.reserved() },
            reservation: Some(reservation),
        }
    }

    #[inline]
    pub(crate) fn lend<R>(&mut self, poll: impl FnOnce() -> R) -> R {
        let own = self.lent.reserved;
        self.lent.reserved = own.plus(Outer::reserved());
        let result = ambient::lend(|it| &it.spend, &mut self.lent, poll);
        self.lent.reserved = own;
        if let Some(handover) = self.lent.handover.used() {
            let handover = &mut *lock(handover);
            handover.reservation = handover.reservation.take().or(self.reservation.take());
            if let Some(reservation) = handover.reservation.as_mut().filter(|_| handover.is_wanted)
            {
                reservation.hand_over();
                self.lent.reserved = Amounts::NONE;
            }
        }
        result
    }

    #[inline]
    pub(crate) fn take(&mut self) -> Option<Reservation> {
        self.reservation.take().or_else(|| lock(self.lent.handover.used()?).reservation.take())
    }
}

impl Drop for Held {
    /// Work in another task may keep the handover alive, and must not keep the reservation.
    #[inline]
    fn drop(&mut self) {
        self.take();
    }
}
