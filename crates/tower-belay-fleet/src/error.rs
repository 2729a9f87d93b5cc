use tower_belay::InvalidSetting;

/// Why a fleet could not start. It never holds the URL or the password.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConnectError {
    /// The URL or another setting cannot work.
    #[error(transparent)]
    Setting(#[from] InvalidSetting),
    /// The server is there, but the password or its certificate is wrong.
    #[error("Redis refused the connection: {0}; check the password and TLS settings in the URL")]
    Refused(String),
    /// The URL is that of a Redis Sentinel.
    #[error(
        "this is a Redis Sentinel, which holds no data; give an address that always leads to the primary"
    )]
    Sentinel,
    /// The user may not run this command.
    #[error(
        "the Redis user may not run {0}; give it `~PREFIX:* +@read +@write +@scripting +@connection +time`"
    )]
    Forbidden(String),
}
