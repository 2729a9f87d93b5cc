//! The spending of one process's named budgets, and the thread that saves it.

mod account;
mod file;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Poll, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, UNIX_EPOCH};

use tower_belay::budget::{BudgetStore, Claim};
use tower_belay::{Failure, Limit};

use self::account::{Account, Refusal};
use self::file::StateFile;
use crate::lock;
use crate::period::Period;

const KEPT: [Limit; 3] = [Limit::Calls, Limit::Tokens, Limit::Money];
const SAVE_EVERY: Duration = Duration::from_secs(1);

pub(crate) struct Book {
    accounts: Mutex<BTreeMap<String, Arc<Mutex<Account>>>>,
    /// Periods count from then while there is no file.
    started: u64,
    saving: OnceLock<Saving>,
}

struct Saving {
    file: Mutex<StateFile>,
    writer: Thread,
    trouble: Mutex<Option<String>>,
}

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

impl Book {
    pub(crate) fn new() -> Self {
        Self { accounts: Mutex::default(), started: now(), saving: OnceLock::new() }
    }

    pub(crate) fn keep_in(self: &Arc<Self>, path: &Path) -> io::Result<()> {
        let mut accounts = lock(&self.accounts);
        if self.saving.get().is_some() {
            return Ok(());
        }
        let ((file, saved), book) = (StateFile::open(path)?, Arc::downgrade(self));
        let writer = thread::Builder::new().name("belay-budgets".into()).spawn(move || {
            thread::park_timeout(SAVE_EVERY);
            while book.upgrade().map(|book| book.save(true)).is_some() {
                thread::park_timeout(SAVE_EVERY);
            }
        })?;
        for (name, saved) in saved {
            match accounts.entry(name) {
                Entry::Occupied(account) => lock(account.get()).add(saved, now()),
                Entry::Vacant(place) => _ = place.insert(Arc::new(Mutex::new(saved.into()))),
            }
        }
        let (file, writer) = (Mutex::new(file), writer.thread().clone());
        _ = self.saving.set(Saving { file, writer, trouble: Mutex::default() });
        drop(accounts);
        self.save(false)
    }

    pub(crate) fn trouble(&self) -> Option<String> {
        lock(&self.saving.get()?.trouble).clone()
    }

    pub(crate) fn store(
        self: Arc<Self>,
        name: &str,
        period: Period,
        limits: [Option<u64>; 3],
    ) -> Arc<dyn BudgetStore> {
        let account = lock(&self.accounts).entry(name.into()).or_default().clone();
        lock(&account).set_period(
            period,
            self.saving.get().is_none().then_some(self.started),
            now(),
        );
        Arc::new(LocalStore { book: self, account, limits })
    }

    pub(crate) fn save(&self, runs_ahead: bool) -> io::Result<()> {
        let Some(Saving { file, trouble, .. }) = self.saving.get() else { return Ok(()) };
        let (mut file, accounts) = (lock(file), lock(&self.accounts).clone());
        let saved: BTreeMap<_, _> = accounts
            .iter()
            .map(|(name, it)| (name.clone(), lock(it).begin_save(runs_ahead, now())))
            .collect();
        let result = file.write(&saved);
        *lock(trouble) = result.as_ref().err().map(ToString::to_string);
        for (account, saved) in accounts.values().zip(saved.values()) {
            let waiters = lock(account).saved(result.is_ok().then_some(saved));
            waiters.into_iter().for_each(Waker::wake);
        }
        result
    }
}

impl Drop for Book {
    fn drop(&mut self) {
        _ = self.save(false);
    }
}

struct LocalStore {
    book: Arc<Book>,
    account: Arc<Mutex<Account>>,
    limits: [Option<u64>; 3],
}

fn position(what: Limit) -> Option<usize> {
    KEPT.iter().position(|kept| *kept == what)
}

impl BudgetStore for LocalStore {
    fn limit(&self, what: Limit) -> Option<u64> {
        self.limits[position(what)?]
    }

    fn counts(&self, what: Limit) -> bool {
        position(what).is_some()
    }

    fn spent(&self, what: Limit) -> u64 {
        position(what).map_or(0, |at| lock(&self.account).at(now())[at].spent)
    }

    fn reserve(&self, claim: Claim, waker: &Waker) -> Poll<Result<(), Failure>> {
        let Some(at) = position(claim.what) else { return Poll::Ready(Ok(())) };
        let (mut account, saving) = (lock(&self.account), self.book.saving.get());
        // Counting a claim again each time that it is polled would run the file further ahead.
        if account.waiters.last().is_some_and(|waiter| waiter.will_wake(waker)) {
            return Poll::Pending;
        }
        let sum = &mut account.at(now())[at];
        let verdict =
            sum.reserve((claim.amount, claim.likely), self.limits[at], saving.is_some(), now());
        saving.filter(|_| sum.is_low()).into_iter().for_each(|it| it.writer.unpark());
        Poll::Ready(Err(match verdict {
            Ok(()) => return Poll::Ready(Ok(())),
            Err(Refusal::Short { limit }) => claim.refusal(limit, sum.spent, sum.reserved),
            Err(Refusal::Unsaved) => match saving.and_then(|it| lock(&it.trouble).clone()) {
                Some(trouble) => claim
                    .refused_because(&format!("spending cannot be saved ({trouble})"))
                    .with_retry_after(SAVE_EVERY),
                None => {
                    account.waiters.push(waker.clone());
                    return Poll::Pending;
                }
            },
        }))
    }

    fn settle(&self, claim: Claim, used: u64) {
        if let Some(at) = position(claim.what) {
            let mut account = lock(&self.account);
            let sum = &mut account.at(now())[at];
            sum.settle((claim.amount, claim.likely), used);
            let outran_the_file = used > claim.likely && sum.is_low();
            self.book
                .saving
                .get()
                .iter()
                .filter(|_| outran_the_file)
                .for_each(|it| it.writer.unpark());
        }
    }
}
