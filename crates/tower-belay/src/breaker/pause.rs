//! A retry hint's pause, and the gentle start that follows it.

use std::time::Duration;

use tokio::time::Instant;

use crate::util::after;

/// The first gap between calls after a pause is an eighth of the hint, up to this.
const WIDEST_GAP: Duration = Duration::from_millis(250);
/// Each gap is this much of the one before, so all of them add up to ten times the first.
const NARROWING: f64 = 0.9;

#[derive(Clone, Copy, Debug)]
pub(super) struct Pause {
    /// Nothing is sent before this. During the gentle start, it moves on with each call.
    pub(super) until: Instant,
    /// The hint was longer than we would wait, so the backend may well still refuse.
    pub(super) then_probe: bool,
    /// Calls that were turned away. Without a crowd there is nobody to space out.
    pub(super) turned_away: u32,
    /// The backend served others between the last pause and this one.
    pub(super) contended: bool,
    pub(super) has_served: bool,
    hint_ends: Instant,
    gap: Duration,
    gentle_until: Instant,
}

impl Pause {
    pub(super) fn new(
        hint: Duration,
        longest: Duration,
        now: Instant,
        previous: Option<Self>,
    ) -> Self {
        let (until, gap) = (after(now, hint.min(longest)), WIDEST_GAP.min(hint / 8));
        let previous = previous.filter(|it| now < it.gentle_until);
        Self {
            until,
            then_probe: hint > longest,
            turned_away: previous.map_or(0, |it| it.turned_away),
            contended: previous
                .is_some_and(|it| if it.is_hinted(now) { it.contended } else { it.has_served }),
            has_served: false,
            hint_ends: until,
            gap,
            gentle_until: after(until, gap * 20),
        }
    }

    /// Whether the hint itself is still running.
    pub(super) fn is_hinted(&self, now: Instant) -> bool {
        now < self.hint_ends
    }

    /// What is left once a call has been let through. A crowd that woke together would all be
    /// refused together, so calls are spaced out, less each time.
    pub(super) fn after_call(self, now: Instant) -> Option<Self> {
        let gentle = self.turned_away >= 2 && !self.then_probe && now < self.gentle_until;
        let next = Self { until: now + self.gap, gap: self.gap.mul_f64(NARROWING), ..self };
        (gentle && self.gap >= Duration::from_millis(1)).then_some(next)
    }
}
