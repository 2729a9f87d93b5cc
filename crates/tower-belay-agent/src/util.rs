use std::panic::AssertUnwindSafe;
use std::sync::{Mutex, MutexGuard, PoisonError};

use futures_util::FutureExt;
use serde::Serialize;
use sha2::{Digest, Sha256};
use tower_belay::{Failure, Kind};

/// Turns a panic into a failure, which may have come after the work took effect.
pub(crate) async fn without_panic<T>(
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        // An `unwrap` prints its error's URL, and it is from sources that keys are removed.
        Err(Failure::new(Kind::Unknown).with_source(format!("panicked: {text}")))
    })
}

/// JSON that does not depend on the order of a map's keys.
pub(crate) fn canonical(value: &(impl Serialize + ?Sized)) -> serde_json::Result<String> {
    let mut value = serde_json::to_value(value)?;
    value.sort_all_objects();
    Ok(value.to_string())
}

/// The first 128 bits of SHA-256, in hexadecimal.
pub(crate) fn digest(text: &str) -> String {
    let first = Sha256::digest(text).first_chunk().copied().expect("it is twice as long");
    format!("{:032x}", u128::from_be_bytes(first))
}

/// Cuts `text` to `limit` bytes, and says whether that removed anything.
pub(crate) fn cut(text: &mut String, limit: usize) -> bool {
    let too_long = text.len() > limit;
    text.truncate(text.floor_char_boundary(limit));
    too_long
}

/// Our locks guard state that is valid between any two statements, so poisoning means nothing.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A `Debug` that asks nothing of the type parameters, and through which no payload can leak.
macro_rules! opaque_debug {
    ($name:ident $(<$($param:ident),*>)?) => {
        impl$(<$($param),*>)? std::fmt::Debug for $name$(<$($param),*>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    };
}
pub(crate) use opaque_debug;
