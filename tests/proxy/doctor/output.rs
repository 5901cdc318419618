use super::*;

#[test]
fn bare_host_is_healthy_and_left_untouched() {
    let host = discovering();
    let report = doctor(&host, &[]);

    report.is_healthy().has("ok", "upstream.settings", &["direct"]);
    report.has("ok", "daemon.running", &["not set up"]);
    report.has("ok", "node.files", &["no service"]);
    assert!(!host.path("state").exists());
}

#[test]
fn text_has_fixes_and_a_sum_and_progress_is_on_stderr() {
    let host = host().flag("--upstream", closed_port());
    let Finished { code, stdout, stderr } = host.run(&["doctor"]);

    assert_eq!(code, Some(1));
    assert_mentions(&stdout, &["upstream.connection", "fix: ", "1 error, no warnings"]);
    assert_mentions(&stderr, &["checking the upstream"]);
    assert!(!stdout.contains('\x1b') && !stdout.contains("checking"), "{stdout}");
}

#[test]
fn colour_can_be_forced_and_no_color_wins() {
    let forced = host().env("CLICOLOR_FORCE", 1);
    assert!(forced.run(&["doctor", "--no-probe"]).success().contains('\x1b'));
    assert!(!forced.env("NO_COLOR", 1).run(&["doctor", "--no-probe"]).success().contains('\x1b'));
}

#[test]
fn text_from_a_peer_stays_text() {
    let evil = Authority::new("Evil\x1b[2J\nok  CA\u{202e}").issue("127.0.0.1");
    let server = https(&evil, |_| String::new());
    let host = host().env("CLICOLOR_FORCE", 1);
    let printed = host.run(&["doctor", &format!("https://{server}/")]).stdout;

    assert!(printed.contains(r"Evil\u{1b}[2J\nok  CA\u{202e}"), "{printed}");
}

#[test]
fn bad_target_is_bad_usage() {
    host().run(&["doctor", "a..b"]).assert_rejected(&["not a target"]);
}

#[test]
fn deadline_ends_it_when_everything_hangs() {
    let parents = [(); 4].map(|()| Parent::manual());
    let silent = Server::manual();
    let host = host().config("[timeouts]\nupstream = \"1h\"\n");
    let host = parents.iter().fold(host, Builder::upstream).flag("--listen", &silent);
    let report = doctor(&host.flag("--admin", &silent), &[FAR]);

    report.has("error", "upstream.answer", &[&parents[3].to_string(), "did not answer"]);
    report.has("warning", "daemon.running", &["nothing answers"]);
    report.has("ok", "target.route", &["upstream"]);
    report.has("error", "doctor.deadline", &[FAR]);
}
