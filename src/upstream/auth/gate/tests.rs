use std::cell::Cell;

use futures_util::FutureExt as _;

use super::*;

const TIMEOUT: Duration = Duration::from_secs(20);

thread_local!(static CLOCK: Cell<Instant> = Cell::new(Instant::now() + Duration::from_secs(3600)));

/// A clock that moves only when told to.
pub fn now() -> Instant {
    CLOCK.get()
}

fn advance(by: Duration) {
    CLOCK.set(now() + by);
}

#[derive(Default)]
struct Account {
    gate: Gate,
    proof: Proof,
}

impl Account {
    /// A turn that is spent, if one is to be had without waiting.
    fn login(&self, host: &str) -> Option<Turn<'_>> {
        let mut turn = self.gate.enter(&self.proof, &site(host), TIMEOUT).now_or_never()?.ok()?;
        turn.spend();
        Some(turn)
    }

    fn fail(&self, host: &str) -> bool {
        self.login(host).map(|turn| turn.rejected(&site(host), String::new())).is_some()
    }
}

fn site(host: &str) -> Target {
    Target::parse(host, Some(443)).unwrap()
}

#[tokio::test]
async fn logins_go_one_at_a_time_until_one_has_worked() {
    let account = Account::default();

    let first = account.login("a").unwrap();
    assert!(account.login("b").is_none());
    first.accepted();

    assert_eq!((0..10).filter_map(|_| account.login("b")).collect::<Vec<_>>().len(), 10);
    let other_upstream = Proof::default();
    assert!(!account.gate.is_proven(&other_upstream));
}

#[tokio::test]
async fn wrong_password_is_tried_ever_more_rarely() {
    let account = Account::default();
    let mut tried_at = Vec::new();
    for second in 0..1800 {
        if account.fail(&format!("site{second}")) {
            tried_at.push(second);
        }
        advance(Duration::from_secs(1));
    }
    assert_eq!(tried_at, [0, 15, 75, 375, 975, 1575]);
}

#[tokio::test]
async fn logins_without_a_verdict_count_as_failed() {
    for abandoned in [true, false] {
        let (account, mut turns) = (Account::default(), Vec::new());
        for _ in 0..60 {
            turns.extend(account.login("a").map(|turn| (!abandoned).then_some(turn)));
            advance(Duration::from_secs(1));
        }
        assert_eq!(turns.len(), 3);

        advance(WINDOW);
        assert!(account.login("a").is_some());
    }
}

#[tokio::test]
async fn one_forbidden_site_does_not_shut_out_the_others() {
    let account = Account::default();
    account.login("a").unwrap().accepted();

    for _ in 0..600 {
        account.fail("forbidden");
        advance(Duration::from_secs(1));
    }

    account.login("a").unwrap().accepted();
}

#[tokio::test]
async fn password_that_stops_working_is_paused_for_every_site() {
    let account = Account::default();
    account.login("a").unwrap().accepted();

    assert_eq!(["a", "a", "b", "c"].map(|host| account.fail(host)), [true, false, true, false]);
}

#[tokio::test]
async fn verdict_on_an_old_secret_does_not_touch_the_new_one() {
    let account = Account::default();
    let old = account.login("a").unwrap();
    account.gate.reset();
    assert_eq!(old.rejected(&site("a"), String::new()), None);

    let old = account.login("a").unwrap();
    account.gate.reset();
    old.accepted();
    assert!(account.login("a").unwrap().is_trial());
}
