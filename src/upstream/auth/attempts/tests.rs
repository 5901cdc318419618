use super::*;

/// Plays steps such as `try a`, `accept` or `+5` as one upstream's requests would, and gives what
/// came of each `try`. A verdict is about the last login that went.
fn play(script: &str) -> String {
    let (mut attempts, mut now, mut accepted_at) = (Attempts::default(), Instant::now(), 0);
    let (mut last, mut outcomes) = (None, Vec::new());
    for step in script.split(", ") {
        if let Some(seconds) = step.strip_prefix('+') {
            now += Duration::from_secs(seconds.parse().unwrap());
        } else if let Some(host) = step.strip_prefix("try ") {
            let (request, target) = (RequestId::unique(), Target::parse(host, Some(443)).unwrap());
            let action = match accepted_at == attempts.generation() {
                true => Action::Permit(Attempt {
                    upstream: 0,
                    request,
                    generation: accepted_at,
                    trial: None,
                }),
                false => attempts.on(Event::Wanted { upstream: 0, request, target: &target }, now),
            };
            let which = if attempts.uses_next_password() { "next " } else { "" };
            outcomes.push(match action {
                Action::Permit(attempt) => {
                    attempts.on(Event::Sent(attempt), now);
                    last = Some((attempt, target));
                    which.to_owned() + if attempt.trial.is_some() { "trial" } else { "trusted" }
                }
                Action::Wait(until) => format!("wait {}", (until - now).as_secs()),
                Action::Refuse(backoff) => format!("refuse {}", backoff.left.as_secs()),
                other => panic!("{other:?}"),
            });
        } else if step == "stage" {
            attempts.on(Event::SecretChanged { has_next: true }, now);
        } else {
            let (attempt, target) = last.as_ref().map(|(it, target)| (*it, target)).unwrap();
            let event = match step {
                "accept" => Event::Accepted(attempt),
                "reject" => Event::Rejected { attempt, accepted_at, target, what: String::new() },
                "doubt" => Event::Doubted(attempt),
                "refund" => Event::Refunded(attempt),
                "end" => Event::Ended(attempt),
                "cancel" => Event::Cancelled(attempt.request),
                "reload" => Event::Reloaded,
                "change" => Event::SecretChanged { has_next: false },
                other => panic!("{other}"),
            };
            if let Action::Trust(generation) = attempts.on(event, now) {
                accepted_at = generation;
            }
        }
    }
    outcomes.join(", ")
}

#[track_caller]
fn assert_plays(table: &[(&str, &str)]) {
    for (script, outcomes) in table {
        assert_eq!(play(script), *outcomes, "{script}");
    }
}

#[test]
fn logins_go_one_at_a_time_until_one_has_worked() {
    assert_plays(&[
        ("try a, try b, accept, try b, try c", "trial, wait 5, trusted, trusted"),
        ("try a, +5, try b, try c", "trial, trial, wait 5"),
        ("try a, accept, try a, doubt, try a, try b", "trial, trusted, trial, wait 5"),
    ]);
}

#[test]
fn logins_without_a_verdict_count_as_failed() {
    assert_plays(&[
        (
            "try a, end, try a, end, try a, end, try b, +62, try b",
            "trial, trial, trial, refuse 62, trial",
        ),
        ("try a, +5, try a, +5, try a, +5, try b", "trial, trial, trial, wait 47"),
        ("try a, refund, try a, refund, try a, refund, try b", "trial, trial, trial, trial"),
    ]);
}

#[test]
fn cancelled_login_counts_only_if_it_is_rejected() {
    assert_plays(&[
        (
            "try a, cancel, +5, try a, cancel, +5, try a, cancel, +5, try b",
            "trial, trial, trial, trial",
        ),
        (
            "try a, cancel, end, try a, cancel, end, try a, cancel, end, try b",
            "trial, trial, trial, trial",
        ),
        ("try a, cancel, try b, reject, try b", "trial, wait 5, refuse 15"),
    ]);
}

#[test]
fn wrong_password_is_tried_ever_more_rarely() {
    assert_plays(&[(
        "try a, reject, try b, +15, try b, reject, try c, +60, try c, reject, try d, +300, \
         try d, reject, try e, +600, try e, reject, try f",
        "trial, refuse 15, trial, refuse 60, trial, refuse 300, trial, refuse 600, trial, refuse 600",
    )]);
}

#[test]
fn password_that_has_worked_is_paused_for_all_only_when_a_second_site_rejects_it() {
    assert_plays(&[
        (
            "try a, accept, try x, reject, try x, +30, try x, reject, try a",
            "trial, trusted, refuse 30, trial, trial",
        ),
        ("try a, accept, try a, reject, try b, reject, try c", "trial, trusted, trial, refuse 60"),
    ]);
}

#[test]
fn reload_ends_a_pause_and_keeps_an_acceptance() {
    assert_plays(&[
        ("try a, reject, try a, reload, try a", "trial, refuse 30, trial"),
        ("try a, end, try a, end, try a, end, reload, try a", "trial, trial, trial, trial"),
        ("try a, accept, reload, try a", "trial, trusted"),
    ]);
}

#[test]
fn verdict_on_an_old_secret_does_not_touch_the_new_one() {
    assert_plays(&[
        ("try a, change, reject, try a", "trial, trial"),
        ("try a, change, accept, try a", "trial, trial"),
        ("try a, accept, change, try a", "trial, trial"),
    ]);
}

#[test]
fn next_password_follows_the_first_rejection_and_stays_only_if_it_is_accepted() {
    assert_plays(&[
        (
            "stage, try a, accept, try a, reject, try a, accept, try b",
            "trial, trusted, next trial, next trusted",
        ),
        // The second verdict is on another login that was under way with the old password.
        ("stage, try a, accept, try a, reject, reject, try a", "trial, trusted, next trial"),
        (
            "stage, try a, reject, try a, accept, try x, reject, try a",
            "trial, next trial, next trusted, next trial",
        ),
        (
            "stage, try a, accept, try x, reject, try x, reject, try x, try a",
            "trial, trusted, next trial, refuse 30, trial",
        ),
        ("stage, try a, reject, try a, reject, try b", "trial, next trial, refuse 15"),
    ]);
}
