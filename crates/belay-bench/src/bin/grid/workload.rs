//! A workload: who calls, what they call, and what goes wrong. All of it is drawn from a seed.

use std::ops::Range;

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tower_belay::Kind;

/// A workload lasts for about so many calls, jobs and seconds, whichever is longest.
const CALLS: f64 = 2_000.0;
const JOBS: f64 = 300.0;
const SECONDS: f64 = 600.0;

/// Times are in seconds.
#[derive(Clone, Debug)]
pub(crate) struct Workload {
    pub(crate) seed: u64,
    pub(crate) preset: Preset,
    pub(crate) answers: Answers,
    pub(crate) callers: Callers,
    /// Calls a second, while all is well.
    pub(crate) rate: f64,
    pub(crate) lasts: f64,
    /// For each call.
    pub(crate) deadline: Option<f64>,
    /// Each server's faults. The first is the primary.
    pub(crate) servers: Vec<Vec<Fault>>,
    pub(crate) is_pool: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Preset {
    Search,
    New,
    Llm,
}

/// Answer times are log-normal, with one spread for the request and another for the attempt.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Answers {
    pub(crate) median: f64,
    pub(crate) spreads: [f64; 2],
    /// The share of requests that need minutes of reasoning.
    pub(crate) long: f64,
    /// A healthy answer fits the timeout of the preset that its user chose.
    pub(crate) longest: f64,
    /// For streams, the part of an answer's time that comes before its first content.
    pub(crate) silent_part: Option<f64>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Callers {
    /// Each call arrives at random.
    Arriving,
    /// The same, but this many times as fast in the last minute of every five.
    Surging(f64),
    /// Workers start together, and each makes its calls in turn. After a failure, it obeys any hint.
    Batch,
    /// Jobs of so many calls arrive at random. One failed call loses a job.
    Jobs(u64),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Fault {
    /// A share of attempts.
    Errors(f64),
    Hangs(f64),
    /// A share of attempts draws a 429 with this hint, however few are sent.
    Strays(f64, f64),
    /// A share of requests fails on every attempt.
    Poisoned(f64, Kind),
    Down(Episodes),
    Silent(Episodes),
    /// Answers take so many times as long.
    Slow(Episodes, f64),
    /// Requests a second, and the seconds' worth that can be saved up.
    Limit(f64, f64, Hint),
    /// Beyond so many at once, it says that it is overloaded.
    AtOnce(usize),
    /// It works on so many at once, and is five times slower in the episodes. A gateway gives up on
    /// a request after the last figure, and the request is still worked on.
    Queues(usize, Episodes, f64),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Episodes {
    first: f64,
    lasts: f64,
    every: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Hint {
    Absent,
    Exact,
    WholeSeconds,
    /// The allowance is for each minute, and the hint is the time to the next.
    NextMinute,
}

impl Preset {
    /// A model's is that of the official SDKs. A tool's is its user's choice, whatever protects it.
    pub(crate) fn timeout(self) -> f64 {
        match self {
            Self::Search => 10.0,
            Self::New => 30.0,
            Self::Llm => 600.0,
        }
    }
}

impl Episodes {
    pub(crate) fn cover(self, now: f64) -> bool {
        now >= self.first && (now - self.first) % self.every < self.lasts
    }
}

impl Fault {
    fn family(self) -> &'static str {
        match self {
            Self::Errors(_) => "some attempts fail",
            Self::Hangs(_) => "some attempts hang",
            Self::Strays(..) => "stray 429s",
            Self::Poisoned(..) => "some requests always fail",
            Self::Down(_) => "outages",
            Self::Silent(_) => "outages that hang",
            Self::Slow(..) => "slow spells",
            Self::Limit(_, _, Hint::Absent) => "a rate limit with no hints",
            Self::Limit(..) => "a rate limit with hints",
            Self::AtOnce(_) => "a limit on concurrency",
            Self::Queues(..) => "an overloaded queue",
        }
    }
}

impl Workload {
    pub(crate) fn draw(seed: u64, is_model: bool) -> Self {
        let mut dice = Dice(SmallRng::seed_from_u64(seed));
        let (preset, medians, longest) = match dice.0.random_range(0..10) {
            _ if is_model => (Preset::Llm, 0.5..30.0, 590.0),
            0..5 => (Preset::Search, 0.05..1.0, 9.0),
            _ => (Preset::New, 0.1..3.0, 27.0),
        };
        let answers = Answers {
            median: dice.scale(medians),
            spreads: [dice.0.random_range(0.1..1.0), dice.0.random_range(0.05..0.5)],
            long: dice.maybe(0.25, 0.005..0.05).filter(|_| is_model).unwrap_or(0.0),
            longest,
            silent_part: dice.maybe(0.35, 0.05..0.5).filter(|_| is_model),
        };
        let callers = match dice.0.random_range(0..10) {
            0 => Callers::Surging(dice.scale(2.0..10.0)),
            1 | 2 => Callers::Batch,
            3..=5 => Callers::Jobs(dice.scale(5.0..30.0) as u64),
            _ => Callers::Arriving,
        };
        let rate = dice.scale(0.2..20.0);
        let calls =
            if let Callers::Jobs(each) = callers { CALLS.max(JOBS * each as f64) } else { CALLS };
        let (count, is_pool) = match dice.0.random_range(0..10) {
            0..5 => (1, false),
            5..8 => (2, false),
            _ => (dice.0.random_range(2..5), true),
        };
        let mut workload = Self {
            seed,
            preset,
            answers,
            callers,
            rate,
            lasts: (calls / rate).max(SECONDS),
            deadline: dice.maybe(0.25, 5.0..60.0).map(|times| times * answers.median),
            servers: vec![Vec::new(); count],
            is_pool,
        };
        // One in five is healthy. Of the others, some have a second fault, and some a faulty backup.
        for (server, chance) in [(0, 0.8), (0, 0.2), (count - 1, 0.25)] {
            if !dice.0.random_bool(chance) {
                break;
            }
            let fault = workload.draw_fault(&mut dice);
            workload.servers[server].push(fault);
        }
        if count > 1 && !workload.is_healthy() && dice.0.random_bool(0.2) {
            let fault = workload.draw_fault(&mut dice);
            workload.servers[1].push(fault);
        }
        workload
    }

    fn draw_fault(&self, dice: &mut Dice) -> Fault {
        let demand = self.rate / if self.is_pool { self.servers.len() as f64 } else { 1.0 };
        let in_flight = demand * self.mean_time();
        let lasts = dice.scale(2.0..900.0);
        let first = dice.0.random_range(0.0..self.lasts / 2.0);
        let episodes = Episodes { first, lasts, every: lasts + dice.scale(30.0..2_000.0) };
        match dice.0.random_range(0..12) {
            0 => Fault::Errors(dice.scale(0.01..0.4)),
            1 => Fault::Hangs(dice.scale(0.005..0.1)),
            2 => Fault::Strays(dice.scale(0.01..0.2), dice.scale(1.0..20.0)),
            3 => {
                Fault::Poisoned(dice.scale(0.01..0.15), dice.pick(&[Kind::ServerError, Kind::Auth]))
            }
            4 | 5 => Fault::Down(episodes),
            6 => Fault::Silent(episodes),
            7 => Fault::Slow(episodes, dice.scale(2.0..15.0)),
            8 | 9 => {
                let hint =
                    dice.pick(&[Hint::Absent, Hint::Exact, Hint::WholeSeconds, Hint::NextMinute]);
                Fault::Limit(demand * dice.scale(0.4..1.5), dice.scale(1.0..60.0), hint)
            }
            10 => Fault::AtOnce((in_flight * dice.scale(0.5..2.0)).ceil() as usize),
            _ => {
                let slots = (in_flight * dice.scale(1.2..3.0)).ceil() as usize;
                Fault::Queues(slots, episodes, self.answers.median * dice.scale(10.0..30.0))
            }
        }
    }

    pub(crate) fn mean_time(&self) -> f64 {
        let Answers { median, spreads: [a, b], long, .. } = self.answers;
        median * ((a * a + b * b) / 2.0).exp() + long * 360.0
    }

    pub(crate) fn is_healthy(&self) -> bool {
        self.servers.iter().all(Vec::is_empty)
    }

    pub(crate) fn family(&self) -> &'static str {
        match self.servers[0][..] {
            [] => "none",
            [fault] => fault.family(),
            _ => "several faults",
        }
    }
}

struct Dice(SmallRng);

impl Dice {
    /// Each order of magnitude is as likely as the next.
    fn scale(&mut self, range: Range<f64>) -> f64 {
        self.0.random_range(range.start.ln()..range.end.ln()).exp()
    }

    fn maybe(&mut self, chance: f64, range: Range<f64>) -> Option<f64> {
        self.0.random_bool(chance).then(|| self.scale(range))
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.0).expect("a choice")
    }
}
