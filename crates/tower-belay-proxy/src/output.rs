//! Standard output and standard error, written so that no request waits for whoever reads them.

use std::io::{self, Write};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, Thread};
use std::time::Duration;

/// Lines are written in batches, which costs each request least.
const BATCH: Duration = Duration::from_millis(20);
/// If nobody reads the output, lines past this are dropped rather than hold up requests.
const MOST_UNWRITTEN: usize = 16 << 20;

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone)]
pub(crate) struct Output(Arc<Shared>);

struct Shared {
    name: &'static str,
    sink: Mutex<Box<dyn Write + Send>>,
    /// The lines, and how many have been dropped.
    unwritten: Mutex<(Vec<u8>, u64)>,
    writer: OnceLock<Thread>,
}

impl Output {
    pub(crate) fn new(name: &'static str, sink: impl Write + Send + 'static) -> Self {
        let (unwritten, writer) = Default::default();
        Self(Arc::new(Shared { name, sink: Mutex::new(Box::new(sink)), unwritten, writer }))
    }

    /// `write` must add one whole line.
    pub(crate) fn add_line(&self, write: impl FnOnce(&mut Vec<u8>)) {
        let (lines, dropped) = &mut *lock(&self.0.unwritten);
        if lines.len() > MOST_UNWRITTEN {
            return *dropped += 1;
        }
        if lines.is_empty() {
            self.0.writer.get_or_init(|| self.start_writer()).unpark();
        }
        write(lines);
    }

    fn start_writer(&self) -> Thread {
        let output = self.0.clone();
        let writer = thread::spawn(move || {
            loop {
                thread::park();
                thread::sleep(BATCH);
                output.flush();
            }
        });
        writer.thread().clone()
    }

    /// Gives up after a second, as a full pipe must not keep the proxy from exiting.
    pub(crate) async fn finish(&self) {
        let (output, (done, is_done)) = (self.0.clone(), tokio::sync::oneshot::channel());
        thread::spawn(move || {
            output.flush();
            done.send(())
        });
        _ = tokio::time::timeout(Duration::from_secs(1), is_done).await;
    }
}

impl Shared {
    fn flush(&self) {
        let mut sink = lock(&self.sink);
        let (lines, dropped) = std::mem::take(&mut *lock(&self.unwritten));
        _ = sink.write_all(&lines);
        if dropped > 0 {
            tracing::warn!("{dropped} lines of {} were dropped, as nothing read them", self.name);
        }
    }
}

/// `tracing` gives each event in one write.
impl Write for Output {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.add_line(|lines| lines.extend_from_slice(line));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
