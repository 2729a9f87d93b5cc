//! A job for an agent, and what goes wrong with each process that works on it. All is drawn from a seed.

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::store::Fault;

const AMPLE: u64 = 100_000;

#[derive(Clone, Debug)]
pub(crate) struct Job {
    pub(super) seed: u64,
    pub(super) intents: Vec<Intent>,
    pub(super) model: Habits,
    /// For each process, a fault and the operation on the store that it comes at.
    pub(super) faults: Vec<Option<(u32, Fault)>>,
    /// From this process on, no tool asks for approval.
    pub(super) lax_from: usize,
    pub(super) max_tokens: u64,
    /// The program names each turn after its first call's id, and not after its place.
    pub(super) names_turns_by_id: bool,
    /// Each process adds its own number to a turn's name.
    pub(super) renames_turns: bool,
    /// A crash takes with it the writes that were not durable, as a power cut does.
    pub(super) has_power_cuts: bool,
    /// The program is an `Agent`, and has no loop of its own.
    pub(super) uses_runner: bool,
}

/// One thing that the user wants done once.
#[derive(Clone, Copy, Debug)]
pub(super) struct Intent {
    pub(super) tool: Kind,
    /// Whether the approver agrees, if it needs approval.
    pub(super) approval: Option<bool>,
    /// What the backend does with its first request.
    pub(super) luck: Luck,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Read,
    /// `Once`.
    Mail,
    /// `Once`, and it names its effect.
    Refund,
    /// `Keyed`, with a random key.
    Charge,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Luck {
    Fine,
    ReplyLost,
    RequestLost,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Habits {
    /// Its prompt holds the time, so each process asks it again.
    pub(super) has_clock: bool,
    pub(super) rewords: bool,
    /// It shares the calls among its turns differently.
    pub(super) regroups: bool,
    pub(super) reorders: bool,
    /// It asks once more for what is in doubt or was rejected.
    pub(super) repeats: bool,
}

impl Kind {
    pub(super) const ALL: [Self; 4] = [Self::Read, Self::Mail, Self::Refund, Self::Charge];
}

impl Job {
    pub(crate) fn draw(seed: u64) -> Self {
        let dice = &mut SmallRng::seed_from_u64(seed);
        let intent = |dice: &mut SmallRng| Intent {
            tool: *Kind::ALL.choose(dice).expect("a tool"),
            approval: dice.random_bool(0.3).then(|| dice.random_bool(0.6)),
            luck: *[Luck::Fine, Luck::Fine, Luck::ReplyLost, Luck::RequestLost]
                .choose(dice)
                .expect("luck"),
        };
        let intents = (0..dice.random_range(1..6)).map(|_| intent(dice)).collect();
        let [has_clock, rewords, regroups, reorders, repeats] =
            [0.6, 0.5, 0.4, 0.5, 0.4].map(|it| dice.random_bool(it));
        let fault = |dice: &mut SmallRng| match dice.random_range(0..10) {
            0..2 => Fault::LosesLock,
            2 => Fault::FailsOver,
            3 => Fault::GoesBack(dice.random_range(1..30)),
            _ => Fault::Crash { is_after: dice.random() },
        };
        let faults: Vec<_> = (0..dice.random_range(1..5))
            .map(|_| dice.random_bool(0.8).then(|| (dice.random_range(1..120), fault(dice))))
            .collect();
        let mut job = Self {
            seed,
            intents,
            model: Habits { has_clock, rewords, regroups, reorders, repeats },
            faults,
            lax_from: if dice.random_bool(0.4) { dice.random_range(1..4) } else { usize::MAX },
            max_tokens: if dice.random_bool(0.2) { dice.random_range(10..100) } else { AMPLE },
            names_turns_by_id: dice.random_bool(0.3),
            renames_turns: dice.random_bool(0.15),
            has_power_cuts: dice.random_bool(0.2),
            uses_runner: seed % 10 == 1,
        };
        if job.loses_durable_writes() {
            // A decision may be among them, and then only the rule asks for it again.
            job.lax_from = usize::MAX;
        }
        job
    }

    pub(super) fn has_a_tight_budget(&self) -> bool {
        self.max_tokens < AMPLE
    }

    pub(super) fn loses_durable_writes(&self) -> bool {
        self.faults.iter().flatten().any(|(_, it)| matches!(it, Fault::GoesBack(_)))
    }

    pub(super) fn loses_writes(&self) -> bool {
        self.loses_durable_writes()
            || self.has_power_cuts
            || self.faults.iter().flatten().any(|(_, it)| *it == Fault::FailsOver)
    }
}
