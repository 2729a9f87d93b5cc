use std::time::Duration;

/// Earlier answers, for [`FallbackLayer::or_recall`](super::FallbackLayer::or_recall).
///
/// Both methods run on the call's path, so they must be quick.
pub trait Memory<Req, Res>: Send + Sync {
    /// Takes note of a full-quality answer.
    fn keep(&self, request: &Req, answer: &Res);

    /// An earlier answer that suits `request`, and its age.
    fn recall(&self, request: &Req) -> Option<(Res, Duration)>;
}
