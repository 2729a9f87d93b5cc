//! Properties of the ledger, and every interleaving of two spenders.

use loom::sync::Arc;
use std::task::{Poll, Waker};

use proptest::prelude::*;

use super::Budget;
use super::payers::Payers;
use crate::failure::Limit;
use crate::testing::{loom_sync as sync, seeded};

// The same source, compiled against loom's atomics.
#[allow(clippy::duplicate_mod, dead_code)]
#[path = "account.rs"]
mod account;

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn nested_budgets_admit_exactly_what_fits_and_lose_nothing(
        (run_limit, tenant_limit) in (1..500u64, 1..500u64),
        steps in prop::collection::vec((any::<bool>(), 1..60u64, 0..=100u64), 0..100),
    ) {
        let tenant = Budget::builder().max_tokens(tenant_limit).build().unwrap();
        let run = Budget::builder().max_tokens(run_limit).within(&tenant).build().unwrap();
        let (payers, limit) = (Payers::only(&run), run_limit.min(tenant_limit));
        let (mut held, mut spent) = (Vec::new(), 0);

        for (reserving, amount, percent_used) in steps {
            if reserving {
                let fits = spent + held.iter().sum::<u64>() + amount <= limit;
                prop_assert_eq!(matches!(payers.reserve(super::Claim::new(Limit::Tokens, amount), Waker::noop()), Poll::Ready(Ok(()))), fits);
                held.extend(fits.then_some(amount));
            } else if let Some(reserved) = held.pop() {
                payers.settle(super::Claim::new(Limit::Tokens, reserved), reserved * percent_used / 100);
                spent += reserved * percent_used / 100;
            }
            for budget in [&run, &tenant] {
                prop_assert_eq!(budget.spent(Limit::Tokens), spent);
                prop_assert_eq!(budget.reserved(Limit::Tokens), held.iter().sum::<u64>());
            }
        }
    }

    #[test]
    fn an_absurd_report_exhausts_the_budget_instead_of_wrapping(used in u64::MAX - 20..) {
        let account = super::account::Account::new(Some(100));
        prop_assert!(account.reserve(10) && account.reserve(10));
        account.settle(10, used);
        account.settle(10, used);
        prop_assert_eq!(account.spent(), u64::MAX);
        prop_assert!(!account.reserve(1));
    }
}

#[test]
fn two_spenders_never_take_more_than_the_limit_between_them() {
    loom::model(|| {
        let account = Arc::new(account::Account::new(Some(15)));
        let spend = |account: &account::Account| {
            let admitted = account.reserve(10);
            if admitted {
                account.settle(10, 7);
            }
            admitted
        };
        let other = loom::thread::spawn({
            let account = account.clone();
            move || spend(&account)
        });
        assert!(spend(&account) != other.join().unwrap());
        assert_eq!((account.spent(), account.reserved()), (7, 0));
    });
}

#[test]
fn racing_settlements_both_count() {
    loom::model(|| {
        let account = Arc::new(account::Account::new(Some(20)));
        assert!(account.reserve(10) && account.reserve(10));
        let other = loom::thread::spawn({
            let account = account.clone();
            move || account.settle(10, 3)
        });
        account.settle(10, 12);
        other.join().unwrap();
        assert_eq!(account.spent(), 15);
        assert!(!account.reserve(6) && account.reserve(5));
    });
}
