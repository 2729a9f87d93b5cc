//! What each release promised. Files in a release's folder are never edited.

mod traits;
mod v0_1;
mod v0_2;
mod v0_3;
