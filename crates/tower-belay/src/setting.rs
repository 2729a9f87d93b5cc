use std::borrow::Cow;

/// A setting that cannot work. The message names the setting and says what it needs.
#[derive(Clone, Debug, thiserror::Error)]
#[error("invalid setting `{setting}`: {reason}")]
pub struct InvalidSetting {
    setting: &'static str,
    reason: Cow<'static, str>,
}

impl InvalidSetting {
    /// An error about `setting`, for builders in other crates.
    pub fn new(setting: &'static str, reason: impl Into<Cow<'static, str>>) -> Self {
        Self { setting, reason: reason.into() }
    }

    /// The name of the method or argument that was given the bad value.
    pub fn setting(&self) -> &str {
        self.setting
    }
}

pub(crate) fn require(
    holds: bool,
    setting: &'static str,
    reason: &'static str,
) -> Result<(), InvalidSetting> {
    if holds { Ok(()) } else { Err(InvalidSetting::new(setting, reason)) }
}
