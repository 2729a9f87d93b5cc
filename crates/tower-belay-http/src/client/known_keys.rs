//! The credentials that must not come back in a reply.

use std::sync::Arc;

use memchr::memmem::Finder;

use super::Endpoint;
use crate::wire::redact::Redactor;
use crate::wire::secrets::Secrets;

#[derive(Clone, Default)]
pub(crate) struct KnownKeys {
    keys: Arc<[Finder<'static>]>,
    /// Those whose keys change.
    renewing: Arc<[Endpoint]>,
}

impl KnownKeys {
    pub(crate) fn with(self, endpoint: &Endpoint) -> Self {
        let renewing = endpoint.renews_key().then(|| endpoint.clone());
        let renewing = self.renewing.iter().cloned().chain(renewing).collect();
        Self { keys: with_keys_of(self.keys, endpoint), renewing }
    }

    /// An error also loses a token in the URL that an answer may keep.
    #[cfg(feature = "mcp")]
    pub(crate) fn in_errors_of(endpoint: &Endpoint) -> Self {
        Self {
            keys: with_secrets(Arc::default(), &endpoint.secrets_in_errors()),
            ..Self::default()
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.keys.is_empty() && self.renewing.is_empty()
    }

    pub(crate) fn redactor(&self) -> Redactor {
        Redactor::new(self.renewing.iter().fold(self.keys.clone(), with_keys_of))
    }
}

impl std::fmt::Debug for KnownKeys {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("KnownKeys").finish_non_exhaustive()
    }
}

fn with_keys_of(keys: Arc<[Finder<'static>]>, endpoint: &Endpoint) -> Arc<[Finder<'static>]> {
    with_secrets(keys, &endpoint.secrets())
}

fn with_secrets(keys: Arc<[Finder<'static>]>, secrets: &Secrets) -> Arc<[Finder<'static>]> {
    secrets.unmistakable().fold(keys, |keys, key| {
        match keys.iter().any(|known| known.needle() == key.as_bytes()) {
            true => keys,
            false => {
                // A key that is part of a longer one must not be blanked first.
                let (mut keys, new) = (keys.to_vec(), Finder::new(key).into_owned());
                keys.insert(keys.partition_point(|it| it.needle().len() >= key.len()), new);
                keys.into()
            }
        }
    })
}

#[test]
fn a_key_is_blanked_whole_beside_another_that_it_begins_with() {
    let short = Endpoint::new("http://a/?apikey=Zx9Qw7Lk").unwrap();
    let long = Endpoint::new("http://b/?token=Zx9Qw7Lk2Mn8Pv4R").unwrap();
    let keys = KnownKeys::default().with(&short).with(&long);
    assert_eq!(keys.redactor().blank("Zx9Qw7Lk2Mn8Pv4R".into()), "*".repeat(16));
}
