use sqlx_core::Error;

use super::{postgres, sqlite};
use crate::classify::Classifier;
use crate::failure::{Delivery, Failure, Kind};

impl<Res> Classifier<Res> {
    /// For sqlx on PostgreSQL, MySQL or SQLite, where a call is one statement or one transaction.
    pub fn sqlx() -> Self {
        let unsent = |kind| Some(Failure::new(kind).with_delivery(Delivery::NotSent));
        Self::new().error(move |error: &Error| match error {
            // An SQLSTATE has five characters, and SQLite's codes have fewer.
            Error::Database(error) => match &*error.code()? {
                state if state.len() == 5 => postgres::of_state(state),
                code => sqlite::of_code(code.parse().ok()?),
            },
            Error::PoolTimedOut => unsent(Kind::Overloaded),
            Error::Configuration(_) | Error::Encode(_) | Error::PoolClosed => {
                unsent(Kind::InvalidRequest)
            }
            _ => None,
        })
    }
}
