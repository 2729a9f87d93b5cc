//! Tells bad items from those that a rerun could do, once an outage or a limit is out of the way.

use tower_belay::{Effect, Failure, Kind};

use crate::status::will_pass;

/// One item that is not found, or fails in no known way, is a bad item. This many in a row suggest a wrong
/// model or URL, or an outage.
const ALIKE_IN_A_ROW: u32 = 5;

#[derive(Default)]
pub(super) struct Mending {
    /// The items since the last answer that were not found, and that failed in no known way.
    missing: u32,
    unexplained: u32,
    has_had_answer: bool,
    /// A rerun could do one of the failed items.
    may_help: bool,
    /// That item has an effect, or credit ran out.
    is_needed: bool,
}

impl Mending {
    pub(super) fn answered(&mut self) {
        (self.missing, self.unexplained, self.has_had_answer) = (0, 0, true);
    }

    /// `causes` are the item's own failures, and those of the calls inside it.
    pub(super) fn failed(&mut self, effect: &Effect, causes: &[&Failure]) {
        let has = |kind| causes.iter().any(|it| it.opened_by().unwrap_or(it.kind()) == kind);
        self.missing += u32::from(has(Kind::NotFound));
        self.unexplained += u32::from(has(Kind::Unknown));
        let may_help = self.missing.max(self.unexplained) >= ALIKE_IN_A_ROW
            || [Kind::Auth, Kind::BudgetExhausted, Kind::Truncated].into_iter().any(has)
            || causes.iter().any(|it| will_pass(it));
        self.may_help |= may_help;
        self.is_needed |= has(Kind::QuotaExhausted) || (may_help && *effect != Effect::Repeatable);
    }

    /// Whether a rerun could do a failed item, and would do harm by starting afresh.
    pub(super) fn is_worth_resuming(&self, has_effects: bool, is_resumed: bool) -> bool {
        // With few items left, a wrong address shows in that none of them is answered.
        let is_mistyped = self.missing > 0 && is_resumed && !self.has_had_answer;
        self.is_needed || (has_effects && (self.may_help || is_mistyped))
    }
}
