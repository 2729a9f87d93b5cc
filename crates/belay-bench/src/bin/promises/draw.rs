//! Draws a program from a seed.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::program::*;

pub(crate) fn program(seed: u64) -> Program {
    let mut draw = Draw { random: StdRng::seed_from_u64(seed), room: 0 };
    draw.room = draw.one_of([4, 8, 14]);
    let work = draw.work(2);
    Program {
        seed,
        service: draw.service(&work),
        tenant: Limits { time: None, is_periodic: draw.chance(0.3), ..draw.limits() },
        callers: draw.several(1..5, Draw::caller),
        is_warm: draw.chance(0.3),
    }
}

/// What a service does. Its primary, backups and members are different ways of doing it.
struct Work {
    class: Class,
    steps: Vec<Work>,
}

struct Draw {
    random: StdRng,
    /// The layers that may still be added. Small programs make readable failures.
    room: u32,
}

impl Draw {
    fn chance(&mut self, probability: f64) -> bool {
        self.random.random_bool(probability)
    }

    fn one_of<T: Copy, const N: usize>(&mut self, choices: [T; N]) -> T {
        choices[self.random.random_range(0..N)]
    }

    fn maybe<T>(&mut self, probability: f64, draw: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.chance(probability).then(|| draw(self))
    }

    fn several<T>(
        &mut self,
        count: std::ops::Range<usize>,
        mut draw: impl FnMut(&mut Self) -> T,
    ) -> Vec<T> {
        (0..self.random.random_range(count)).map(|_| draw(self)).collect()
    }

    fn work(&mut self, depth: u32) -> Work {
        use Class::*;
        let class =
            self.one_of([Repeatable, Repeatable, Repeatable, Once, Once, Keyed, RandomlyKeyed]);
        let has_steps = depth > 0 && self.chance(0.25 * f64::from(depth));
        Work {
            class,
            steps: self.several(if has_steps { 1..3 } else { 0..1 }, |it| it.work(depth - 1)),
        }
    }

    fn service(&mut self, work: &Work) -> Service {
        Service { class: work.class, root: self.node(work, work.class == Class::Repeatable) }
    }

    /// The library can guard only an effect that some layer has declared.
    fn node(&mut self, work: &Work, is_declared: bool) -> Node {
        if self.room == 0 || self.chance(0.25) {
            return match is_declared {
                true => self.leaf(work),
                false => Node::Layer(self.declaring_layer(), Box::new(self.leaf(work))),
            };
        }
        self.room -= 1;
        match self.random.random_range(0..20) {
            0..3 => Node::Fallback(self.chain(), self.branches(work, 1..4)),
            3 => Node::Balance { affinity: self.chance(0.5), members: self.branches(work, 2..4) },
            4 => Node::Pool(self.stack(), self.branches(work, 2..4)),
            5..9 => Node::Layer(self.declaring_layer(), Box::new(self.node(work, true))),
            9..13 => Node::Layer(self.foreign_layer(), Box::new(self.node(work, is_declared))),
            _ => Node::Layer(self.plain_layer(), Box::new(self.node(work, is_declared))),
        }
    }

    fn branches(&mut self, work: &Work, count: std::ops::Range<usize>) -> Vec<Node> {
        let mut branches = self.several(count, |it| it.node(work, true));
        if let [_, .., last] = &mut branches[..]
            && self.chance(0.4)
        {
            *last = Node::Healthy;
        }
        branches
    }

    fn leaf(&mut self, work: &Work) -> Node {
        if work.steps.is_empty() {
            return Node::Backend(self.faults());
        }
        let steps = work.steps.iter().map(|work| Step {
            service: self.service(work),
            run: self.maybe(0.2, Self::limits),
            ignores_failure: self.chance(0.2),
        });
        let steps = steps.collect();
        Node::Handler(
            self.faults(),
            self.one_of([Pace::InTurn, Pace::InTurn, Pace::Together]),
            steps,
        )
    }

    fn declaring_layer(&mut self) -> Layer {
        match self.random.random_range(0..7) {
            0..3 => Layer::Stack(self.stack()),
            3 => Layer::SecondChance,
            _ => Layer::Retry { attempts: self.one_of([2, 3]) },
        }
    }

    fn plain_layer(&mut self) -> Layer {
        match self.random.random_range(0..9) {
            0 => Layer::Classify,
            1 => Layer::Timeout(self.time_limit()),
            2 | 3 => Layer::Spend,
            4 | 5 => Layer::Breaker(self.breaker()),
            6 => Layer::Admission(self.admission()),
            7 => Layer::Repair,
            _ => Layer::Budget,
        }
    }

    fn foreign_layer(&mut self) -> Layer {
        use Foreign::*;
        Layer::Foreign(self.one_of([Awaits, Buffer, CarriedSpawn, CachesFailures, ThroughAnyhow]))
    }

    fn stack(&mut self) -> StackSettings {
        StackSettings {
            timeout: self.maybe(0.4, Self::time_limit),
            breaker: self.maybe(0.7, Self::breaker),
            sets_attempts: self.chance(0.4),
            admission: self.maybe(0.3, Self::admission),
            metered: self.chance(0.4),
            repairs: self.chance(0.25),
        }
    }

    fn chain(&mut self) -> Chain {
        Chain {
            hedge_after: self.maybe(0.3, |it| it.one_of([5, 500])),
            time_limit: self.maybe(0.2, Self::time_limit),
            has_default: self.chance(0.2),
        }
    }

    fn breaker(&mut self) -> BreakerSettings {
        BreakerSettings {
            adaptive: self.chance(0.7),
            is_model: self.chance(0.8),
            failures_in_a_row: self.one_of([1, 2, 5]),
        }
    }

    fn admission(&mut self) -> AdmissionSettings {
        AdmissionSettings {
            max_concurrent: self.one_of([1, 1, 2]),
            requests_per_minute: self.maybe(0.3, |it| it.one_of([30, 600])),
        }
    }

    fn time_limit(&mut self) -> u64 {
        self.one_of([500, 2_000, 20_000])
    }

    fn faults(&mut self) -> Faults {
        let fault = |it: &mut Self| {
            use Fault::*;
            let throttled = Throttled { hint: it.one_of([100, 1_000, 10_000]) };
            match it.chance(0.35) {
                true => None,
                false => it.one_of([
                    Unreachable,
                    Overloaded,
                    throttled,
                    throttled,
                    throttled,
                    BadKey,
                    BadRequest,
                    Crashes,
                    Crashes,
                    Malformed,
                    Malformed,
                    Hangs,
                    RefusedAfterRedirect,
                ]),
            }
        };
        Faults {
            latency: self.one_of([0, 0, 10, 1_000, 3_000]),
            streams: self.chance(0.2),
            script: self.several(1..5, fault),
        }
    }

    fn limits(&mut self) -> Limits {
        Limits {
            tokens: self.maybe(0.4, |it| it.one_of([150, 250, 500])),
            calls: self.maybe(0.3, |it| it.one_of([1, 3])),
            time: self.maybe(0.25, |it| it.one_of([1_500, 10_000])),
            is_periodic: false,
        }
    }

    fn caller(&mut self) -> Caller {
        let stay = |it: &mut Self| match it.random.random_range(0..8) {
            0 => Stay::Polls(it.random.random_range(1..6)),
            1 => Stay::For(it.one_of([5, 700, 4_000])),
            _ => Stay::ToTheEnd,
        };
        Caller {
            starts: self.one_of([0, 0, 10, 1_000, 1_100]),
            limits: self.limits(),
            is_scoped: self.chance(0.5),
            calls: self.several(1..4, stay),
        }
    }
}
