//! A store in memory, which can kill its caller, lose its lock and go back in time at any operation.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::Notify;
use tower_belay_agent::checkpoint::{CheckpointError, Key, Ownership, Pending, Row, Store, Write};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    /// The process dies before an operation, or before it hears of its end.
    Crash { is_after: bool },
    /// Another process then opens the run, while the first goes on.
    LosesLock,
    /// A replica takes over, and lacks what came after the latest durable write.
    FailsOver,
    /// So many writes are lost, durable or not.
    GoesBack(usize),
}

/// Begins the rows of the only other run, which is a runner's queue.
const QUEUE: &str = "queue: ";

type Rows = BTreeMap<String, (u64, String)>;

#[derive(Default)]
pub(super) struct Server {
    pub(super) rows: Rows,
    /// Each write's step, the row that it replaced, and whether it was durable.
    log: Vec<(String, Option<(u64, String)>, bool)>,
    lock: Option<u32>,
    /// It comes after so many further operations.
    pub(super) fault: Option<(u32, Fault)>,
    /// Only a process that has read the run, and outlives a loss, can notice it.
    pub(super) has_witness: bool,
}

/// One process's connection.
#[derive(Clone, Default)]
pub(super) struct Simulated {
    server: Arc<Mutex<Server>>,
    process: u32,
    /// Told when the fault comes.
    pub(super) struck: Arc<Notify>,
}

struct Lock(Simulated);

impl Drop for Lock {
    fn drop(&mut self) {
        self.0.server().lock.take_if(|it| *it == self.0.process);
    }
}

impl Server {
    fn undo(&mut self, count: usize) {
        for (step, row, _) in
            self.log.split_off(self.log.len().saturating_sub(count)).into_iter().rev()
        {
            match row {
                Some(row) => self.rows.insert(step, row),
                None => self.rows.remove(&step),
            };
        }
    }

    pub(super) fn keep_only_durable(&mut self) {
        self.undo(self.log.iter().rev().take_while(|it| !it.2).count());
    }

    /// For a moment at which a process is sure to look at the store again. Each counts as 40 operations.
    pub(super) fn go_back_if_due(&mut self) {
        if let Some((left, Fault::GoesBack(count))) = self.fault {
            self.fault = left.checked_sub(40).map(|left| (left, Fault::GoesBack(count)));
            self.undo(if self.fault.is_none() { count } else { 0 });
        }
    }

    fn next_fault(&mut self) -> Option<Fault> {
        self.fault.filter(|(_, it)| self.has_witness || !matches!(it, Fault::GoesBack(_)))?;
        self.fault.iter_mut().for_each(|(left, _)| *left = left.saturating_sub(1));
        let (_, fault) = self.fault.take_if(|(left, _)| *left == 0)?;
        match fault {
            Fault::Crash { .. } => {}
            Fault::LosesLock => self.lock = None,
            Fault::FailsOver => self.keep_only_durable(),
            Fault::GoesBack(count) => self.undo(count),
        }
        Some(fault)
    }
}

impl Simulated {
    pub(super) fn for_process(&self, process: u32) -> Self {
        Self { server: self.server.clone(), process, struck: Arc::default() }
    }

    pub(super) fn server(&self) -> MutexGuard<'_, Server> {
        self.server.lock().expect("no holder panics")
    }

    fn operate<'a, T: Send + 'a>(
        &'a self,
        operation: impl FnOnce(&mut Server) -> T + Send + 'a,
    ) -> Pending<'a, T> {
        Box::pin(async move {
            tokio::time::sleep(Duration::from_millis(1)).await;
            let fault = self.server().next_fault();
            let result = (fault != Some(Fault::Crash { is_after: false }))
                .then(|| operation(&mut self.server()));
            if matches!(fault, Some(Fault::Crash { .. } | Fault::LosesLock)) {
                self.struck.notify_one();
            }
            match result.filter(|_| !matches!(fault, Some(Fault::Crash { .. }))) {
                Some(result) => Ok(result),
                None => std::future::pending().await,
            }
        })
    }
}

fn row((step, (version, data)): (&String, &(u64, String))) -> Row {
    Row::new(step.trim_start_matches(QUEUE).into(), *version, data.clone(), false)
}

fn place(key: Key<'_>) -> String {
    format!("{}{}", if key.run == super::RUN { "" } else { QUEUE }, key.step)
}

impl Store for Simulated {
    fn own<'a>(&'a self, run: &'a str) -> Pending<'a, Ownership> {
        let is_ours = *self.server().lock.get_or_insert(self.process) == self.process;
        let lock = is_ours.then(|| Box::new(Lock(self.clone())) as Ownership);
        Box::pin(std::future::ready(lock.ok_or_else(|| CheckpointError::Busy(run.into()))))
    }

    fn get<'a>(&'a self, key: Key<'a>) -> Pending<'a, Option<Row>> {
        self.operate(move |it| it.rows.get_key_value(&place(key)).map(row))
    }

    fn put<'a>(&'a self, write: Write<'a>) -> Pending<'a, bool> {
        self.operate(move |server| {
            let step = &*place(write.key);
            let is_current = server.rows.get(step).map_or(0, |it| it.0) == write.replaces;
            if is_current {
                let replaced =
                    server.rows.insert(step.into(), (write.replaces + 1, write.data.into()));
                server.log.push((step.into(), replaced, write.durable));
            }
            is_current
        })
    }

    fn after<'a>(&'a self, key: Key<'a>) -> Pending<'a, Vec<Row>> {
        self.operate(move |it| {
            let is_next = |step: &str| {
                step > &*place(key) && step.starts_with(QUEUE) == (key.run != super::RUN)
            };
            it.rows.iter().filter(|(step, _)| is_next(step)).map(row).collect()
        })
    }

    fn runs(&self) -> Pending<'_, Vec<String>> {
        self.operate(|it| Vec::from_iter(it.rows.get("").map(|_| super::RUN.to_owned())))
    }

    fn clear<'a>(&'a self, _: &'a str) -> Pending<'a, ()> {
        self.operate(|it| (it.rows, it.log) = Default::default())
    }
}
