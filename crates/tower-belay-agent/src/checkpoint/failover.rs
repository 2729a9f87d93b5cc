//! Notices that another owner has taken the run, or that the store has gone back in time.
//!
//! A new owner writes its mark and then reads the steps. The old one writes a step's start and then
//! reads the mark. So one of them always sees the other, on any store.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tower_belay::{Failure, Kind, Stop};

use super::record::{self, Header, Record, Spent, State};
use super::{CheckpointError, NO_LEASE_AND_DURABLE, Row, Shared};
use crate::util::lock;

/// What this process knows of the run, whatever the store says.
pub(super) struct Memory {
    known: Mutex<Known>,
    repairing: tokio::sync::Mutex<()>,
}

struct Known {
    header: Header,
    is_taken_over: bool,
    /// Each step that may have had an effect.
    effects: HashMap<String, Remembered>,
    /// The rows that say which calls each turn had. Without them, a changed turn would pass for a new one.
    /// A user's messages are kept with them.
    turns: HashMap<String, Box<Record>>,
    /// Those that no durable write is yet known to have followed.
    recent_turns: Vec<String>,
    /// The latest of the effects to be written, and to be read. A store loses its newest writes first.
    latest: [Option<String>; 2],
}

#[derive(Clone)]
struct Remembered {
    version: u64,
    /// Without its result.
    record: Arc<Record>,
}

#[derive(Clone, Copy)]
pub(super) enum Seen {
    Written,
    Read,
}

impl Memory {
    pub(super) fn new(header: Header) -> Self {
        let known = Known {
            header,
            is_taken_over: false,
            effects: HashMap::new(),
            turns: HashMap::new(),
            recent_turns: Vec::new(),
            latest: [None, None],
        };
        Self { known: Mutex::new(known), repairing: tokio::sync::Mutex::new(()) }
    }

    fn effect(&self, step: &str) -> Option<Remembered> {
        lock(&self.known).effects.get(step).cloned()
    }

    /// Gives the step that was the latest until now.
    pub(super) fn note(
        &self,
        step: &str,
        version: u64,
        record: &Record,
        seen: Seen,
    ) -> Option<String> {
        let known = &mut *lock(&self.known);
        let is_news = matches!(seen, Seen::Written) || !known.turns.contains_key(step);
        if is_news && restorable_content(record).is_some() {
            known.recent_turns.extend(matches!(seen, Seen::Written).then(|| step.into()));
            known
                .turns
                .insert(step.into(), Record { share: Spent::default(), ..record.clone() }.into());
        }
        if record.has_effect == Some(false) || !record.may_have_run() {
            known.effects.remove(step);
            return None;
        }
        let stand_in = Record {
            key: record.key.clone(),
            origin: record.origin.clone(),
            has_effect: Some(true),
            ..Record::new(State::NotDone, record.input.clone(), record.nonce)
        };
        known.effects.insert(step.into(), Remembered { version, record: stand_in.into() });
        known.latest[seen as usize].replace(step.into())
    }

    fn stand_in(&self, step: &str, row: Option<&Row>) -> Option<Record> {
        self.effect(step)?.stand_in(row)
    }
}

impl Remembered {
    fn is_newer_than(&self, row: Option<&Row>) -> bool {
        row.is_none_or(|it| it.version < self.version)
    }

    /// The row to write, if `row` no longer says that the step may have had its effect, and for which call.
    fn stand_in(&self, row: Option<&Row>) -> Option<Record> {
        if !self.is_newer_than(row) {
            return None;
        }
        match row.and_then(|it| record::decode(it).ok()).filter(Record::may_have_run) {
            Some(found) if found.origin == self.record.origin => None,
            Some(found) => Some(Record { origin: self.record.origin.clone(), ..found }),
            None => {
                Some(Record { state: State::InDoubt(forgotten()), ..Record::clone(&self.record) })
            }
        }
    }
}

impl Shared {
    /// The step's row, once any loss of it has been made good.
    pub(super) async fn get(&self, step: &str) -> Result<Option<Row>, CheckpointError> {
        let mut row = self.journal.get(step).await?;
        let Some(memory) = &self.memory else { return Ok(row) };
        let is_old = memory.effect(step).is_some_and(|it| it.is_newer_than(row.as_ref()));
        if is_old && self.shows_a_loss(memory, step).await? {
            self.repair(memory).await?;
            row = self.journal.get(step).await?;
        }
        // A step that is under way may not have reached a replica yet, and then it has not run.
        if let Some(row) = row.as_ref().filter(|it| !it.leased) {
            self.remember(step, row.version, &record::decode(row)?, Seen::Read).await?;
        }
        Ok(row)
    }

    /// Like the journal's `put`, but it is refused if the run has another owner by now.
    pub(super) async fn put(
        &self,
        step: &str,
        version: &mut u64,
        record: &Record,
        terms: (std::time::Duration, bool),
    ) -> Result<bool, CheckpointError> {
        self.check_owner().await?;
        self.journal.put(step, version, record, terms).await
    }

    /// A row takes the place of the latest one only once that is known to be still there.
    pub(super) async fn remember(
        &self,
        step: &str,
        version: u64,
        record: &Record,
        seen: Seen,
    ) -> Result<(), CheckpointError> {
        self.history.get().iter().for_each(|it| lock(it).note_ending(step, record));
        let Some(memory) = &self.memory else { return Ok(()) };
        match memory.note(step, version, record, seen).filter(|before| before != step) {
            Some(before) if self.shows_a_loss(memory, &before).await? => self.repair(memory).await,
            _ => Ok(()),
        }
    }

    /// Whether the step's row has gone back in time, and any effect has been lost with it.
    async fn shows_a_loss(&self, memory: &Memory, step: &str) -> Result<bool, CheckpointError> {
        // A write that ends during a read must not make the row look old, so memory is read first.
        let Some(witness) = memory.effect(step) else { return Ok(false) };
        let row = self.journal.get(step).await?;
        if !witness.is_newer_than(row.as_ref()) {
            return Ok(false);
        }
        // This row may need no repair, while others that were written since its version do.
        let effects = lock(&memory.known).effects.clone();
        for (step, effect) in effects {
            let row = self.journal.get(&step).await?;
            if effect.stand_in(row.as_ref()).is_some() && memory.effect(&step).is_some() {
                return Ok(true);
            }
        }
        let known = &mut *lock(&memory.known);
        if let Some(it) = known.effects.get_mut(step).filter(|it| it.version == witness.version) {
            it.version = row.map_or(0, |it| it.version);
        }
        Ok(false)
    }

    pub(super) async fn check_owner(&self) -> Result<(), CheckpointError> {
        match self.memory.as_ref().filter(|_| self.is_owner()) {
            Some(memory) if !self.has_same_header(memory).await? => self.repair(memory).await,
            _ => Ok(()),
        }
    }

    /// Makes good what the store has lost, and says whether the run has gaps.
    pub(super) async fn check_for_losses(&self) -> Result<bool, CheckpointError> {
        let Some(memory) = &self.memory else { return Ok(false) };
        let latest = lock(&memory.known).latest.clone();
        let mut is_intact = self.has_same_header(memory).await?;
        for step in latest.iter().flatten() {
            is_intact &= !self.shows_a_loss(memory, step).await?;
        }
        if !is_intact {
            self.repair(memory).await?;
        }
        let recent = std::mem::take(&mut lock(&memory.known).recent_turns);
        self.restore_turns(memory, recent).await?;
        Ok(self.has_gaps())
    }

    pub(super) fn has_gaps(&self) -> bool {
        self.memory.as_ref().is_some_and(|it| lock(&it.known).header.has_gaps)
    }

    async fn has_same_header(&self, memory: &Memory) -> Result<bool, CheckpointError> {
        let found = self.journal.get("").await?.map(|row| Header::read(&row)).transpose()?;
        let known = &mut *lock(&memory.known);
        let has_moved_on = found.as_ref().is_some_and(|it| it.owner.0 > known.header.owner.0);
        known.is_taken_over |= has_moved_on && self.is_owner();
        if known.is_taken_over {
            return Err(CheckpointError::Busy(self.journal.run.clone()));
        }
        let Some(mut found) = found else { return Ok(false) };
        let is_same_run = found.id == known.header.id;
        if has_moved_on && !is_same_run {
            // An owner has finished the run that this worker joined, and begun it afresh.
            known.effects.clear();
            known.turns.clear();
        } else if !is_same_run || (self.is_owner() && found.owner != known.header.owner) {
            return Ok(false);
        }
        found.has_gaps |= is_same_run && known.header.has_gaps;
        known.header = found;
        Ok(true)
    }

    /// Puts in doubt each effect that the store has lost. An owner knows them all. Workers know only
    /// those that they have seen, so they say that the run has gaps.
    async fn repair(&self, memory: &Memory) -> Result<(), CheckpointError> {
        let _alone = memory.repairing.lock().await;
        let is_ours = self.repair_header(memory).await?;
        let steps = Vec::from_iter(lock(&memory.known).effects.keys().cloned());
        for step in steps {
            loop {
                let row = self.journal.get(&step).await?;
                let Some(stand_in) = memory.stand_in(&step, row.as_ref()) else { break };
                let mut version = row.map_or(0, |it| it.version);
                if self.journal.put(&step, &mut version, &stand_in, NO_LEASE_AND_DURABLE).await? {
                    memory.note(&step, version, &stand_in, Seen::Written);
                    break;
                }
            }
        }
        if !is_ours {
            lock(&memory.known).is_taken_over = true;
            return Err(CheckpointError::Busy(self.journal.run.clone()));
        }
        let turns = Vec::from_iter(lock(&memory.known).turns.keys().cloned());
        self.restore_turns(memory, turns).await?;
        if let Some(spending) = &self.spending {
            let mut saved = Spent::default();
            self.journal.each(|_, record| saved.add(&record.share)).await?;
            spending.went_back(saved);
        }
        Ok(())
    }

    async fn restore_turns(
        &self,
        memory: &Memory,
        steps: Vec<String>,
    ) -> Result<(), CheckpointError> {
        for step in steps {
            let Some(record) = lock(&memory.known).turns.get(&step).cloned() else { continue };
            let row = self.journal.get(&step).await?;
            if row.as_ref().map(record::decode).transpose()?.and_then(|it| restorable_content(&it))
                != restorable_content(&record)
            {
                self.journal
                    .put(&step, &mut row.map_or(0, |it| it.version), &record, NO_LEASE_AND_DURABLE)
                    .await?;
            }
        }
        Ok(())
    }

    /// False if another owner has opened the run since the store went back.
    async fn repair_header(&self, memory: &Memory) -> Result<bool, CheckpointError> {
        loop {
            let row = self.journal.get("").await?;
            let (found, known) =
                (row.as_ref().map(Header::read).transpose()?, lock(&memory.known).header.clone());
            let header = match found {
                Some(found) if !self.is_owner() => Header { has_gaps: true, ..found },
                Some(found) if found.owner == known.owner => return Ok(true),
                Some(found) if found.id != known.id || found.owner.0 >= known.owner.0 => {
                    return Ok(false);
                }
                _ => Header { has_gaps: known.has_gaps || !self.is_owner(), ..known },
            };
            let mut version = row.map_or(0, |it| it.version);
            if self.journal.put("", &mut version, &header, NO_LEASE_AND_DURABLE).await? {
                lock(&memory.known).header = header;
                return Ok(true);
            }
        }
    }
}

/// What tells a row that is worth putting back from another in its place.
fn restorable_content(record: &Record) -> Option<String> {
    let calls = record.origin.as_ref().and_then(|it| it.calls.clone());
    calls.or_else(|| record.is_precious.then(|| record.nonce.to_string()))
}

pub(super) fn forgotten() -> Failure {
    let why = "the checkpoint's store has lost recent writes, and this step may be among them";
    Failure::new(Kind::Unknown).with_message(why).with_stop(Stop::OutcomeUnknown)
}
