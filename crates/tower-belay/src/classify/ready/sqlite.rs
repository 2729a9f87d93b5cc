use crate::failure::{Delivery, Failure, Kind};

#[cfg(feature = "rusqlite")]
impl<Res> crate::classify::Classifier<Res> {
    /// For rusqlite, where a call is one statement or one transaction. A busy database is retried, and a
    /// broken constraint is the request's fault.
    pub fn rusqlite() -> Self {
        use rusqlite::Error::{
            InvalidParameterCount, InvalidParameterName, ToSqlConversionFailure,
        };
        Self::new().error(|error: &rusqlite::ffi::Error| of_code(error.extended_code.into())).error(
            |error: &rusqlite::Error| {
                let is_unbound = matches!(
                    error,
                    InvalidParameterCount(..) | InvalidParameterName(_) | ToSqlConversionFailure(_)
                );
                is_unbound
                    .then(|| Failure::new(Kind::InvalidRequest).with_delivery(Delivery::NotSent))
            },
        )
    }
}

/// The low byte of an extended result code is the primary one.
pub(super) fn of_code(code: i32) -> Option<Failure> {
    let failure = match code & 0xff {
        // BUSY and LOCKED.
        5 | 6 => Failure::new(Kind::Overloaded).only_this_request(),
        // ERROR, TOOBIG, CONSTRAINT, MISMATCH and RANGE.
        1 | 18 | 19 | 20 | 25 => Kind::InvalidRequest.into(),
        // PERM, READONLY and AUTH.
        3 | 8 | 23 => Kind::Auth.into(),
        // FULL.
        13 => Kind::QuotaExhausted.into(),
        // CANTOPEN.
        14 => Kind::NotFound.into(),
        _ => return None,
    };
    Some(failure.with_delivery(Delivery::Rejected))
}
