//! How much output an attempt may write, when its request allows more than a budget can promise.

/// What a request with no limit is taken to allow. Few models write more.
const USUAL_CEILING: u64 = 128_000;
/// A shorter answer is not worth its prompt.
const SHORTEST: u64 = 256;
/// An attempt that ends unheard is charged so much output, unless answers have been longer.
const UNHEARD: u64 = 4_096;
/// Attempts get all that they ask for until one such part of the room is held, and this many hold it.
const UNCROWDED: (u64, u64) = (4, 3);
/// After that, each gets one such part, if that is ample.
const SHARES: u64 = 150;
/// Few answers are longer than the first, and hardly any are longer than the second.
const AMPLE: u64 = 16_384;
const AMPLE_FOR_ANY: u64 = 65_536;
/// A call that is late takes one such part of what is free, and leaves the rest to others like it.
const LATE_SHARES: u64 = 16;

/// How much output a request allows. See [`Meter::limit_output`](super::Meter::limit_output).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutputLimit {
    most: Option<u64>,
    least: u64,
    answers: u64,
    pub(super) outlives_caller: bool,
}

impl OutputLimit {
    /// The request's own limit in tokens, such as its `max_tokens`, if it has one.
    pub const fn new(most: Option<u64>) -> Self {
        Self { most, least: SHORTEST, answers: 1, outlives_caller: false }
    }

    /// Says that `tokens` of the output come before any answer, as a model's least thinking does.
    #[must_use]
    pub const fn after(self, tokens: u64) -> Self {
        Self { least: tokens.saturating_add(SHORTEST), ..self }
    }

    /// Says that the request asks for several answers, each under the limit.
    #[must_use]
    pub fn answers(self, answers: u64) -> Self {
        Self { answers: answers.max(1), ..self }
    }

    /// Says that the backend goes on writing when nobody listens, as for a job in the background.
    /// If its end is never heard, as after a restart, it is charged its whole limit.
    #[must_use]
    pub const fn outliving_caller(self) -> Self {
        Self { outlives_caller: true, ..self }
    }

    pub(super) fn count(self) -> u64 {
        self.answers
    }

    pub(super) fn wanted(self, lengths: Lengths) -> u64 {
        self.most.unwrap_or(USUAL_CEILING.max(lengths.with_margin()))
    }
}

/// What a backend's answers have been like.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Lengths {
    pub(super) longest: u64,
}

impl Lengths {
    fn with_margin(self) -> u64 {
        self.longest.saturating_mul(2)
    }

    /// The output that an attempt probably has, if its meter `expects` so much.
    pub(super) fn likely(self, expects: u64) -> u64 {
        self.longest.max(expects.min(UNHEARD))
    }

    /// A limit that is not likely to cut an answer.
    pub(super) fn enough(self, expects: u64) -> u64 {
        self.with_margin().max(self.likely(expects))
    }
}

/// What the budgets have left, in output tokens for each of the attempt's answers.
#[derive(Clone, Copy, Debug)]
pub(super) struct Room {
    /// If nothing else were in flight.
    pub(super) alone: u64,
    pub(super) free: u64,
    /// What the input of another such attempt would take.
    pub(super) input: u64,
}

/// Whether the attempts in flight can be waited for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Standing {
    CanWait,
    /// They can, but not for much longer, as the call has a deadline.
    Late,
    /// One of them is for the same call.
    Rival,
    /// They end only after this call, as a stream does that its caller has yet to read.
    BehindOwnStream,
}

pub(super) struct Demand {
    pub(super) limit: OutputLimit,
    pub(super) lengths: Lengths,
    /// The output in its meter's estimate.
    pub(super) expects: u64,
    pub(super) standing: Standing,
}

impl Demand {
    /// The output to reserve. If that is more than is free, the attempt waits or is refused.
    pub(super) fn grant(&self, room: Room) -> u64 {
        let (wanted, held) =
            (self.limit.wanted(self.lengths), room.alone.saturating_sub(room.free));
        let (least, share) = (self.limit.least.min(wanted), self.share(room));
        let is_crowded = held > room.alone / UNCROWDED.0 && held / UNCROWDED.1 >= wanted;
        let granted = match self.standing {
            Standing::Late if self.lengths.longest > 0 => (room.free / LATE_SHARES)
                .max(self.lengths.with_margin())
                .max(UNHEARD)
                .min(room.alone),
            _ if is_crowded && wanted > share.max(2 * AMPLE) => share,
            _ if wanted <= room.free => wanted,
            Standing::Rival => room.free.max(self.lengths.enough(self.expects)),
            Standing::BehindOwnStream => room.free / 2,
            Standing::CanWait | Standing::Late => {
                let if_alone =
                    if wanted <= room.alone { wanted } else { self.leaving_some(room.alone, room) };
                self.leaving_some(room.free, room).max(if_alone.min(share))
            }
        };
        granted.clamp(least, wanted)
    }

    /// What is better to take than to wait for more.
    fn share(&self, room: Room) -> u64 {
        let part = room.alone / SHARES;
        (if part >= AMPLE { part } else { AMPLE_FOR_ANY }).max(self.lengths.with_margin())
    }

    /// Leaves an eighth to a quarter of `tokens` for an attempt that cannot wait, if that is of use.
    fn leaving_some(&self, tokens: u64, room: Room) -> u64 {
        let another = room.input.saturating_add(self.lengths.enough(self.expects));
        let left = another.clamp(tokens / 8, tokens / 4);
        let is_of_use = left >= room.input.saturating_add(self.limit.least);
        if is_of_use && tokens - left >= self.lengths.with_margin() {
            tokens - left
        } else {
            tokens
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grant(most: Option<u64>, (alone, free): (u64, u64), longest: u64) -> u64 {
        let (limit, lengths) = (OutputLimit::new(most), Lengths { longest });
        Demand { limit, lengths, expects: 1_000, standing: Standing::CanWait }.grant(Room {
            alone,
            free,
            input: 100,
        })
    }

    #[test]
    fn an_attempt_gets_its_own_limit_or_most_of_the_room_or_a_share() {
        for (most, room, longest, granted) in [
            (None, (1_000_000, 1_000_000), 0, 128_000),
            (None, (100_000, 100_000), 0, 87_500),
            (None, (20_000, 20_000), 16_000, 20_000),
            (Some(900), (100, 100), 0, 256),
            (Some(900), (5_000, 300), 0, 900),
            (None, (100_000, 12_000), 500, 65_536),
            (None, (100_000, 12_000), 40_000, 80_000),
            (None, (1_000_000, 617_000), 0, 128_000),
            (None, (1_000_000, 616_000), 0, 65_536),
            (None, (2_457_599, 1_000_000), 0, 65_536),
            (None, (2_457_600, 1_000_000), 0, 16_384),
            (None, (6_000_000, 4_500_000), 0, 128_000),
            (None, (6_000_000, 4_499_999), 0, 40_000),
        ] {
            assert_eq!(grant(most, room, longest), granted, "{most:?} {room:?} {longest}");
        }
    }
}
