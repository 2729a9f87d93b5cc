//! Translates for one backend.

mod layer;
mod plainer;
mod request;
mod response;

pub use self::layer::{Translate, TranslateLayer};
pub(super) use self::plainer::Plainer;
pub(super) use self::request::IsPrefill;
