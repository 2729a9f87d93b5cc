use std::time::Duration;

/// When a shared budget starts again, in UTC. A fleet goes by Redis's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Period {
    /// At midnight.
    Day,
    /// On the first of each month.
    Month,
    /// At each multiple of this since the Unix epoch. From a second to ten years.
    Every(Duration),
    /// Never.
    Forever,
}

impl Period {
    /// As Redis's keys and the lease script have it.
    pub(crate) fn name(self) -> String {
        match self {
            Self::Day => "86400000".into(),
            Self::Month => "month".into(),
            Self::Forever => "forever".into(),
            Self::Every(length) => length.as_millis().to_string(),
        }
    }
}
