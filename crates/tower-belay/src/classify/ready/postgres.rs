use crate::failure::{Delivery, Failure, Kind};

#[cfg(feature = "tokio-postgres")]
impl<Res> crate::classify::Classifier<Res> {
    /// For tokio-postgres, where a call is one statement or one transaction. A deadlock is retried, a
    /// broken constraint is the request's fault, and a lost connection may have followed a commit.
    pub fn tokio_postgres() -> Self {
        Self::new().error(|error: &tokio_postgres::Error| match error.code() {
            Some(code) => of_state(code.code()),
            None => error.is_closed().then(|| Kind::Unreachable.into()),
        })
    }
}

/// Goes by SQLSTATE, which MySQL shares.
pub(super) fn of_state(state: &str) -> Option<Failure> {
    let refused = |kind| Failure::new(kind).with_delivery(Delivery::Rejected);
    Some(match (state.get(..2)?, state) {
        // The statement's completion is unknown, or its connection has ended.
        (_, "40003" | "57P01" | "57P02") => Kind::Unreachable.into(),
        (_, "08001" | "08004") => refused(Kind::Unreachable),
        ("08", _) => Kind::Unreachable.into(),
        // A constraint that is checked at the commit.
        (_, "40002") => refused(Kind::InvalidRequest),
        // It lost to another transaction, which says nothing of the server's health.
        ("40", _) | (_, "55P03") => refused(Kind::Overloaded).only_this_request(),
        // The server is short of something, is starting, or has become a standby.
        ("53", _) | (_, "57P03" | "25006") => refused(Kind::Overloaded),
        (_, "57014") => refused(Kind::Timeout).only_this_request(),
        ("28", _) => refused(Kind::Auth),
        (_, "42501") => refused(Kind::Auth).only_this_request(),
        ("3D" | "3F", _) => refused(Kind::NotFound),
        ("0A" | "21" | "22" | "23" | "42" | "44" | "54" | "P0", _) => refused(Kind::InvalidRequest),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_state_that_undoes_the_statement_says_that_it_did_not_run() {
        for (state, kind, delivery) in [
            ("40P01", Kind::Overloaded, Delivery::Rejected),
            ("23505", Kind::InvalidRequest, Delivery::Rejected),
            ("40003", Kind::Unreachable, Delivery::PossiblyExecuted),
            ("57P01", Kind::Unreachable, Delivery::PossiblyExecuted),
            ("08007", Kind::Unreachable, Delivery::PossiblyExecuted),
        ] {
            assert_eq!(
                of_state(state).map(|it| (it.kind(), it.delivery())),
                Some((kind, delivery))
            );
        }
        assert!(of_state("XX000").is_none() && of_state("").is_none());
    }
}
