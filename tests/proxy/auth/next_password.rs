//! A staged password carries firsthop across a change.

use super::*;

const STAGED: &str = "username = 'ann'\npassword = 'right'\nnext_password = 'next'";

#[test]
fn change_costs_one_failed_login_and_no_request() {
    for scheme in SCHEMES {
        let corp = Corp::offering(&[scheme]);
        let proxy = through(&corp, STAGED);
        assert_serves(&proxy);
        assert_eq!(corp.state().failed_logins, 0, "{scheme}");

        corp.state().password = "next";
        corp.state().era += 1;
        assert_serves(&proxy);
        proxy.reload();
        assert_serves(&proxy);

        assert_eq!(corp.state().failed_logins, 1, "{scheme}");
        assert_mentions(&proxy.log(), &["trying the next one"]);
    }
}

#[test]
fn socks_upstream_gets_it_too() {
    let parent = Parent::socks(Some(("ann", "next")));

    through(&parent, STAGED).tunnel(OUTSIDE).assert_echoes();
}

#[test]
fn site_that_is_forbidden_with_a_407_does_not_cost_the_present_password() {
    let corp = Corp::offering(&["Basic"]);
    corp.state().forbidden = Some("forbidden.example:443");
    let proxy = through(&corp, STAGED);
    assert_serves(&proxy);

    proxy.connect("forbidden.example:443").assert_failure(502, &["rejected"]);

    assert_serves(&proxy);
}

#[test]
fn two_wrong_passwords_are_tried_once_each() {
    let corp = Corp::offering(&["Basic"]);
    corp.state().password = "another";
    let proxy = through(&corp, STAGED);

    for site in 0..10 {
        proxy.connect(format!("site{site}.example:443")).assert_failure(502, &["backing off"]);
    }

    assert_eq!(corp.state().failed_logins, 2);
}

#[test]
fn units_copies_for_a_reload_count_only_where_they_differ() {
    let corp = Corp::offering(&["Basic"]);
    corp.state().password = "next";
    let keys = "username = 'ann'\npassword_credential = 'pw'\nnext_password = 'next'";
    let unit = configured(&entry(&corp, keys)).file("loaded/pw", "old");
    let proxy = unit.env("CREDENTIALS_DIRECTORY", "loaded").env("RUNTIME_DIRECTORY", "run").start();
    assert_serves(&proxy);

    for (copy, accepted) in [("old", "next"), ("third", "third")] {
        corp.state().password = accepted;
        proxy.write("run-credentials/pw", copy);
        proxy.reload();
        assert_serves(&proxy);
    }

    assert_eq!(corp.state().failed_logins, 1);
}
