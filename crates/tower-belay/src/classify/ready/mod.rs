//! Classifiers for other crates' errors, from the codes that their servers document.
//!
//! Where a code says that a statement or a command was refused, the failure says so too. The call
//! then must have been only that one, or one transaction.

#[cfg(feature = "tonic")]
mod grpc;
#[cfg(any(feature = "sqlx", feature = "tokio-postgres"))]
mod postgres;
#[cfg(feature = "redis")]
mod redis;
#[cfg(any(feature = "rusqlite", feature = "sqlx"))]
mod sqlite;
#[cfg(feature = "sqlx")]
mod sqlx;
