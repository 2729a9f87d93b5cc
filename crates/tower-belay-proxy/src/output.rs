//! Standard output and standard error, written so that no request waits for whoever reads them.

use std::io::{BufWriter, Write};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};

/// If nobody reads the output, lines past this are dropped rather than hold up requests.
const MOST_UNWRITTEN: usize = 16_384;

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone)]
pub(crate) struct Output {
    pub(crate) writer: NonBlocking,
    worker: Arc<Mutex<Option<WorkerGuard>>>,
}

impl Output {
    pub(crate) fn new(sink: impl Write + Send + 'static) -> Self {
        let settings = NonBlockingBuilder::default().buffered_lines_limit(MOST_UNWRITTEN);
        let (writer, worker) = settings.finish(BufWriter::new(sink));
        Self { writer, worker: Arc::new(Mutex::new(Some(worker))) }
    }

    /// `line` has its own line ending.
    pub(crate) fn add(&self, line: &[u8]) {
        _ = self.writer.clone().write_all(line);
    }

    /// Says so whenever more lines have been dropped since it was last asked.
    pub(crate) fn trouble(&self) -> impl Fn() -> Option<String> + Send + 'static {
        let (counter, known) = (self.writer.error_counter(), AtomicUsize::new(0));
        move || {
            let dropped = counter.dropped_lines();
            (known.swap(dropped, Relaxed) < dropped)
                .then(|| format!("Nothing reads it, so {dropped} lines have been dropped."))
        }
    }

    /// Gives up after a second, as a full pipe must not keep the proxy from exiting.
    pub(crate) async fn finish(&self) {
        let worker = lock(&self.worker).take();
        let flushed = tokio::task::spawn_blocking(move || drop(worker));
        _ = tokio::time::timeout(Duration::from_secs(1), flushed).await;
    }
}
