use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture};
use tower::BoxError;

/// Somewhere to keep short texts across restarts, or between processes, for [`StoredIds`](crate::StoredIds)
/// and a [`DoubtLayer`](crate::DoubtLayer). Keys are short, and have no white space.
pub trait Records: Send + Sync + 'static {
    /// The text under each key, in order.
    fn get(&self, keys: Vec<String>) -> BoxFuture<'static, Result<Vec<Option<String>>, BoxError>>;

    /// Keeps `text` for as long as it `lasts`. With no time at all, it forgets the key.
    fn set(
        &self,
        key: String,
        text: String,
        lasts: Duration,
    ) -> BoxFuture<'static, Result<(), BoxError>>;
}

/// One key's place in the records, for what memory also holds. While there are no records, or they
/// cannot be reached, nothing is found there and nothing is written.
pub(crate) struct Record(Option<(Arc<dyn Records>, String)>);

impl Record {
    pub(crate) fn new(records: Option<&Arc<dyn Records>>, family: &str, digest: [u8; 16]) -> Self {
        Self(records.map(|it| (it.clone(), key(family, digest))))
    }

    pub(crate) async fn read(&self) -> Option<String> {
        let (records, key) = self.0.as_ref()?;
        records.get(vec![key.clone()]).await.ok()?.pop()?
    }

    pub(crate) fn write(&self, text: String, lasts: Duration) -> BoxFuture<'static, ()> {
        let writing = self.0.as_ref().map(|(records, key)| records.set(key.clone(), text, lasts));
        OptionFuture::from(writing).map(drop).boxed()
    }

    pub(crate) fn erase(&self) -> BoxFuture<'static, ()> {
        self.write(String::new(), Duration::ZERO)
    }
}

/// Does `work` now if it can be, and otherwise in a task of its own.
pub(crate) fn in_background(mut work: BoxFuture<'static, impl Send + 'static>) {
    if (&mut work).now_or_never().is_none() {
        _ = tokio::runtime::Handle::try_current().map(|runtime| runtime.spawn(work));
    }
}

pub(crate) fn key(family: &str, digest: [u8; 16]) -> String {
    format!("{family}:{:032x}", u128::from_be_bytes(digest))
}

pub(crate) fn digest(parts: &[&[u8]]) -> [u8; 16] {
    use sha2::{Digest, Sha256};
    let whole = parts.iter().fold(Sha256::new(), Digest::chain_update).finalize();
    *whole.first_chunk().expect("it is longer")
}
