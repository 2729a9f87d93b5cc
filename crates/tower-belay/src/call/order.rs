//! Lets a layer see which of our layers are stacked around it, so that it can warn of a bad order.
//!
//! Stacked layers poll each other ready in one chain of calls. A handler breaks that chain, so the
//! stacks that it calls are not mistaken for part of this one.

use std::ops::BitOr;

use super::context::ambient;

/// A set of the jobs that layers do.
#[derive(Clone, Copy, Default)]
pub(crate) struct Roles(u8);

impl Roles {
    pub(crate) const NONE: Self = Self(0);
    /// Any layer that can send a request again.
    pub(crate) const REPEATER: Self = Self(1);
    pub(crate) const RETRY: Self = Self(2);
    pub(crate) const BREAKER: Self = Self(4);
    pub(crate) const CLASSIFIER: Self = Self(8);
    pub(crate) const METER: Self = Self(16);
    pub(crate) const ALL: Self = Self(u8::MAX);

    /// Runs a layer's `poll_ready`. Also gives the roles outside it, and those that it met inside.
    #[inline]
    pub(crate) fn poll_ready<R>(self, inner: impl FnOnce() -> R) -> (R, Self, Self) {
        let (outside, met) = ambient::get(|it| &it.order);
        ambient::set(|it| &it.order, (outside | self, Self::NONE));
        let result = inner();
        let (_, inside) = ambient::get(|it| &it.order);
        ambient::set(|it| &it.order, (outside, met | self | inside));
        (result, outside, inside)
    }

    /// Runs a `poll_ready` as if these roles were outside it.
    #[inline]
    pub(super) fn assume<R>(self, inner: impl FnOnce() -> R) -> R {
        let (outside, met) = ambient::get(|it| &it.order);
        ambient::set(|it| &it.order, (self, met));
        let result = inner();
        ambient::set(|it| &it.order, (outside, ambient::get(|it| &it.order).1));
        result
    }

    #[inline]
    pub(crate) fn has(self, role: Self) -> bool {
        self.0 & role.0 != 0
    }
}

impl BitOr for Roles {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}
