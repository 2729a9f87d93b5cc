//! Keeps two callers' equal idempotency keys from meeting at the backend, which sees one caller.

use http::{HeaderValue, Request};
use sha2::{Digest, Sha256};

use crate::model::Owner;
use crate::wire::idempotency::carries_key;

/// The new key is the same after a restart. It has the form of a UUID, as some backends demand.
pub(super) fn keep_apart<B>(request: &mut Request<B>, caller: Option<&str>) {
    let owner = request.extensions().get::<Owner>().map(Owner::name).filter(|it| !it.is_empty());
    let Some(party) = owner.or(caller) else { return };
    let hasher = Sha256::new_with_prefix(Sha256::digest(party));
    let keys = request.headers_mut().iter_mut();
    for (_, key) in keys.filter(|(name, key)| carries_key(name) && !key.is_empty()) {
        let digest: [u8; 32] = hasher.clone().chain_update(&*key).finalize().into();
        let uuid = uuid::Builder::from_random_bytes(*digest.first_chunk().expect("it is longer"));
        *key = HeaderValue::try_from(uuid.into_uuid().to_string()).expect("it is ASCII");
    }
}
