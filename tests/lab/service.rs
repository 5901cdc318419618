//! The units in `systemd/`, unchanged, under a real systemd.

use std::io::ErrorKind;
use std::{fs, thread};

use crate::support::*;

const ADDRESS: &str = "127.0.0.1:3128";
const URL: &str = "http://127.0.0.1:3128";
const CONFIG: &str = "/etc/firsthop/config.toml";

#[test]
fn units_are_valid_and_rated_safe() {
    let lab = Lab::new();
    let systemd = Systemd::boot(&lab.node);
    let analyze = |command: &str| {
        let analyze = systemd.program("systemd-analyze").args(command.split(' '));
        analyze.arg("/etc/systemd/system/firsthop.service").run()
    };

    // It only warns about a key that it does not know.
    let verify = analyze("verify --man=no /etc/systemd/system/firsthop.socket");
    assert!(verify.status.success() && !verify.stderr.contains("firsthop"), "{verify:#?}");
    // The threshold is in tenths of a point.
    analyze("security --offline=true --threshold=20").stdout();
}

#[test]
fn serves_unprivileged_before_k3s_with_a_password_that_only_root_can_read() {
    let lab = Lab::new();
    let (_origin, squid) = (lab.origin(), lab.squid().basic("ann", "secret").start());
    let systemd = Systemd::boot(&lab.node);
    systemd.write("/etc/credstore/firsthop.password", 0o600, "secret\n");
    let account = "username = 'ann'\npassword_credential = 'firsthop.password'";
    systemd.write(CONFIG, 0o644, format!("[[upstream]]\nurl = '{}'\n{account}\n", squid.url()));
    // This k3s fails unless firsthop has already said that it is ready.
    let k3s = "[Service]\nType=oneshot\nExecStart=systemctl is-active firsthop\n";
    systemd.write(
        "/etc/systemd/system/k3s.service",
        0o644,
        format!("[Unit]\nWants=firsthop.service\n{k3s}"),
    );

    systemd.systemctl("start k3s");

    let assert_serves = || assert_eq!(lab.curl(URL, HTTPS_ORIGIN).run().stdout(), GREETING);
    assert_serves();
    let status = fs::read_to_string(systemd.path(&format!("/proc/{}/status", main_pid(&systemd))));
    let status = status.unwrap();
    assert!(!status.contains("Uid:\t0\t"), "{status}");
    assert!(status.contains("CapBnd:\t0000000000000000"), "{status}");
    let ca = systemd.program("cat").arg("/var/lib/firsthop/ca.crt").run().stdout();
    let curl = lab.curl(&format!("https://{ADDRESS}"), HTTPS_ORIGIN);
    assert_eq!(
        curl.args(["--proxy-cacert", &lab.node.write("ca.crt", ca)]).run().stdout(),
        GREETING
    );

    // The credential is read again by a reload, and by a successor.
    systemd.systemctl("reload firsthop");
    wait_for_journal(&systemd, "reloaded");
    assert_serves();
    upgrade(&systemd);
    assert_serves();
}

#[test]
fn reload_applies_a_good_file_ignores_a_bad_one_and_breaks_no_tunnel() {
    let lab = Lab::new();
    let _worker = Origin::http(&lab.worker, 80);
    let (systemd, mut traffic) = serving(&lab, "");
    let pid = main_pid(&systemd);
    let fetch = || lab.curl(URL, "http://worker/").run();
    traffic.open(10);
    assert_eq!(fetch().stdout(), GREETING);

    for (config, outcome) in [("block = ['worker']", "reloaded"), ("blok = []", "reload failed")] {
        systemd.write(CONFIG, 0o644, config);
        systemd.systemctl("reload firsthop");
        wait_for_journal(&systemd, outcome);
        assert!(fetch().failure().contains("error: 403"));
        traffic.assert_flowing();
    }

    traffic.finish();
    assert_eq!(main_pid(&systemd), pid);
}

#[test]
fn thousand_busy_tunnels_outlive_ten_upgrades() {
    let lab = Lab::new();
    let (systemd, mut traffic) = serving(&lab, "");
    traffic.open(1000);

    for _ in 0..10 {
        upgrade(&systemd);
        // Each process gets tunnels of its own, so all eleven serve at once.
        traffic.open(5);
    }
    assert_eq!(processes(&systemd).len(), 11);
    traffic.finish();

    wait_until("the old processes to end", || processes(&systemd) == [main_pid(&systemd)]);
    assert_eq!(systemd.property("firsthop", "NRestarts"), "0");
    assert_eq!(systemd.property("firsthop", "SubState"), "running");
}

#[test]
fn no_client_is_turned_away_during_ten_restarts_or_a_crash() {
    let lab = Lab::new();
    let (systemd, traffic) = serving(&lab, "");

    let failures = visits_during(&traffic, || {
        for _ in 0..10 {
            let pid = main_pid(&systemd);
            systemd.systemctl("restart firsthop");
            assert_ne!(main_pid(&systemd), pid);
        }
    });
    assert_eq!(failures, []);

    // A crash takes with it the one visit that was under way.
    let failures = visits_during(&traffic, || replace_main(&systemd, "KILL"));
    assert!(failures.len() <= 1 && failures != [ErrorKind::ConnectionRefused], "{failures:?}");
    traffic.visit().unwrap();
}

#[test]
fn crash_of_a_successor_is_noticed_while_its_predecessor_drains() {
    let lab = Lab::new();
    let (systemd, mut traffic) = serving(&lab, "WatchdogSec=0");
    traffic.open(1);
    upgrade(&systemd);

    replace_main(&systemd, "KILL");

    traffic.visit().unwrap();
    // The restart waits for the predecessor, which has to cut its long drain short on SIGTERM.
    assert!(!systemd.journal().contains("timed out"));
}

#[test]
fn watchdog_is_fed_only_by_the_process_that_serves() {
    let lab = Lab::new();
    let (systemd, mut traffic) = serving(&lab, "WatchdogSec=10");
    let assert_fed = || {
        let (pid, fed) =
            (main_pid(&systemd), || systemd.property("firsthop", "WatchdogTimestampMonotonic"));
        let last = fed();
        wait_until("the watchdog to be fed", || fed() != last);
        assert_eq!(main_pid(&systemd), pid);
    };
    assert_fed();
    // This keeps the old process alive and well, which must not hide that the new one hangs.
    traffic.open(1);
    upgrade(&systemd);
    assert_fed();

    replace_main(&systemd, "STOP");

    wait_for_journal(&systemd, "Watchdog timeout");
    traffic.visit().unwrap();
}

/// The service, started with no configuration and with `settings` in a drop-in.
fn serving(lab: &Lab, settings: &str) -> (Systemd, Traffic) {
    let systemd = Systemd::boot(&lab.node);
    let drop_in = "/etc/systemd/system/firsthop.service.d/test.conf";
    systemd.write(drop_in, 0o644, format!("[Service]\n{settings}\n"));
    systemd.write(CONFIG, 0o644, "");
    systemd.systemctl("daemon-reload");
    systemd.systemctl("start firsthop");
    (systemd, Traffic::new(lab, ADDRESS))
}

/// Replaces the binary as a package manager does, and has the daemon hand over to it.
fn upgrade(systemd: &Systemd) {
    let replace =
        "cp /usr/bin/firsthop /usr/bin/firsthop.new && mv /usr/bin/firsthop.new /usr/bin/firsthop";
    systemd.program("sh").args(["-c", replace]).run().stdout();
    replace_main(systemd, "USR2");
    let running = fs::read_link(systemd.path(&format!("/proc/{}/exe", main_pid(systemd)))).unwrap();
    assert!(running.ends_with("usr/bin/firsthop"), "the successor runs {running:?}");
    assert_eq!(systemd.property("firsthop", "NRestarts"), "0");
}

/// Signals the main process, and waits until another one is ready in its place.
fn replace_main(systemd: &Systemd, signal: &str) {
    let old = main_pid(systemd);
    systemd.program("kill").args(["-s", signal, &old]).run().stdout();
    wait_until("a new main process", || {
        ![&old, "0"].contains(&&*main_pid(systemd))
            && systemd.property("firsthop", "SubState") == "running"
    });
}

/// Makes one visit after another for as long as `event` lasts, and returns how any failed.
fn visits_during(traffic: &Traffic, event: impl FnOnce() + Send) -> Vec<ErrorKind> {
    const MOST: usize = 20_000;
    thread::scope(|scope| {
        let event = scope.spawn(event);
        let visits = (0..MOST).take_while(|_| !event.is_finished()).map(|_| traffic.visit());
        let visits: Vec<_> = visits.collect();
        event.join().unwrap();
        assert!((1..MOST).contains(&visits.len()), "the visits did not span the event");
        visits.into_iter().filter_map(|visit| Some(visit.err()?.kind())).collect()
    })
}

fn main_pid(systemd: &Systemd) -> String {
    systemd.property("firsthop", "MainPID")
}

/// The ids of the service's processes, as systemd sees them.
fn processes(systemd: &Systemd) -> Vec<String> {
    let list =
        format!("/sys/fs/cgroup{}/cgroup.procs", systemd.property("firsthop", "ControlGroup"));
    systemd.program("cat").arg(list).run().stdout().lines().map(String::from).collect()
}

fn wait_for_journal(systemd: &Systemd, text: &str) {
    wait_until(&format!("`{text}` in the journal"), || systemd.journal().contains(text));
}

/// The first release sets the variable to `1`, and so does not say whether it has an upstream.
#[test]
fn successor_asks_a_predecessor_that_does_not_tell_of_its_upstream() {
    let (lab, binary) = (Lab::new(), env!("CARGO_BIN_EXE_firsthop"));
    let squid = lab.squid().start();
    let upstream = format!("upstream = '{}'", squid.url());

    // Only the admin endpoint can tell this one from a daemon with no upstream.
    let script = lab.node.write("proxy.pac", "function FindProxyForURL() { return 'DIRECT' }");
    let scripted = format!("pac = '{script}'\nadmin = '{}'", lab.node.path("admin.sock"));

    for (name, config, outcome) in [
        ("chained", upstream.as_str(), "upgrade failed"),
        ("scripted", scripted.as_str(), "upgrade failed"),
        ("direct", "", "handed over"),
    ] {
        let (link, config) = (lab.node.path(name), lab.node.write("config.toml", config));
        std::os::unix::fs::symlink(binary, &link).unwrap();
        let flags = ["run", "--config", &config, "--listen", "127.0.0.1:0", "--log-format", "json"];
        let program = lab.node.program(&link).env("FIRSTHOP_STATE_DIR", lab.node.state_dir());
        let firsthop =
            Firsthop::start(program.env("RUNTIME_DIRECTORY", lab.node.dir()).args(flags));
        let script = format!("#!/bin/sh\n: >{config}\nFIRSTHOP_HANDOVER=1 exec {binary} \"$@\"\n");
        let script = lab.node.write("successor", script);
        lab.node.program("chmod").args(["+x", &script]).run().stdout();
        std::fs::rename(script, link).unwrap();

        firsthop.signal(Signal::USR2);

        firsthop.wait_for_log(outcome);
        assert_eq!(firsthop.log().contains("has no upstream"), name != "direct");
    }
}
