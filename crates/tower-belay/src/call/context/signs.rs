use super::ambient;

/// What the layers inside a breaker know of an attempt that has not ended.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Signs {
    /// The tokens that it is expected to use, or 0 if nothing has said.
    pub(crate) tokens: u32,
    pub(crate) is_stream: bool,
    /// Its stream has begun, though the caller cannot be given it yet.
    pub(crate) is_alive: bool,
    /// It waits for a budget, so its time is not the backend's.
    pub(crate) is_unsent: bool,
}

impl Signs {
    pub(super) const NONE: Self =
        Self { tokens: 0, is_stream: false, is_alive: false, is_unsent: false };

    #[inline]
    pub(crate) fn listen<R>(&mut self, poll: impl FnOnce() -> R) -> R {
        ambient::lend(|it| &it.signs, self, poll)
    }

    /// Tells the nearest breaker.
    #[inline]
    pub(crate) fn give(change: impl FnOnce(&mut Self)) {
        ambient::with(|it| &it.signs, change);
    }
}
