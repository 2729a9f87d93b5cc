//! Keeps two callers' equal idempotency keys from meeting at the backend, which sees one caller.

use http::{HeaderValue, Request};
use sha2::{Digest, Sha256};

use crate::model::Owner;

/// The new key is the same after a restart. It has the form of a UUID, as some backends demand.
pub(super) fn keep_apart<B>(request: &mut Request<B>) {
    let Some(owner) = request.extensions().get::<Owner>().filter(|it| !it.name().is_empty()) else {
        return;
    };
    let hasher = Sha256::new_with_prefix(Sha256::digest(owner.name()));
    let Some(key) = request.headers_mut().get_mut("idempotency-key").filter(|it| !it.is_empty())
    else {
        return;
    };
    let digest: [u8; 32] = hasher.chain_update(&*key).finalize().into();
    let uuid =
        uuid::Builder::from_random_bytes(*digest.first_chunk().expect("it is longer")).into_uuid();
    *key = HeaderValue::try_from(uuid.to_string()).expect("it is ASCII");
}
