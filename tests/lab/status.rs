//! What firsthop tells about itself, as Prometheus, journald and a terminal take it.

use serde_json::Value;

use crate::support::*;

const ADMIN: &str = "127.0.0.1:9128";
const RULES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/prometheus/alerts.yaml");

#[test]
fn alert_rules_are_valid_and_fire_when_they_should() {
    let lab = Lab::new();
    let promtool = |args: [&str; 3]| lab.node.program("promtool").args(args).run().stdout();

    promtool(["check", "rules", RULES]);
    promtool(["test", "rules", &RULES.replace(".yaml", ".test.yaml")]);
}

#[test]
fn metrics_pass_promtool_and_match_the_alerts_and_the_manual() {
    let lab = Lab::new();
    let (_origin, squid) = (lab.origin(), lab.squid().start());
    let script = format!("function FindProxyForURL() {{ return 'PROXY {CORP_IP}:3128' }}");
    let script = lab.node.write("proxy.pac", script);
    let flags = ["--admin", ADMIN, "--upstream", &squid.url(), "--pac", &script];
    let firsthop = lab.firsthop(flags.into_iter().chain(["--block", "ads.example"]));
    lab.curl(&firsthop.url(), HTTPS_ORIGIN).run().stdout();
    lab.curl(&firsthop.url(), "http://ads.example/").run().failure();
    firsthop.connection("ads.example:80");

    let metrics = lab.curl("", &format!("http://{ADMIN}/metrics")).run().stdout();

    lab.node.program("promtool").args(["check", "metrics"]).stdin(&metrics).run().stdout();
    let served: Vec<_> = metrics
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next())
        .collect();
    let (rules, manual) = (
        include_str!("../../packaging/prometheus/alerts.yaml"),
        include_str!("../../docs/reference.md"),
    );
    for name in names(rules).chain(names(manual)) {
        assert!(served.contains(&name), "{name} is not served:\n{metrics}");
    }
    for name in served {
        assert!(names(manual).any(|it| it == name), "{name} is not in the manual");
    }
}

#[test]
fn status_has_colour_only_on_a_terminal_that_wants_it() {
    let lab = Lab::new();
    let _firsthop = lab.firsthop(["--admin", ADMIN]);
    let has_colour = |pipe: &str, variables: &[(&str, &str)]| {
        let command = format!("{} status --admin {ADMIN} {pipe}", env!("CARGO_BIN_EXE_firsthop"));
        let terminal = lab.node.program("script").args(["-qec", &command, "/dev/null"]);
        let shown = terminal.env("TERM", "xterm").envs(variables).run().stdout();
        assert!(shown.contains("Listeners"), "{shown}");
        shown.contains('\x1b')
    };

    assert!(has_colour("", &[]));
    assert!(!has_colour("", &[("NO_COLOR", "1")]));
    assert!(!has_colour("| cat", &[]));
}

fn names(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with("firsthop_"))
}

/// These boot systemd.
mod service {
    use std::io::{Read, Write};

    use super::*;

    const PROXY: &str = "127.0.0.1:3128";

    fn boot(lab: &Lab, config: &str) -> Systemd {
        let systemd = Systemd::boot(&lab.node);
        let config = format!("admin = '{ADMIN}'\nblock = ['ads.example']\n{config}");
        systemd.write("/etc/firsthop/config.toml", 0o644, config);
        systemd.systemctl("start firsthop");
        systemd
    }

    fn entry(systemd: &Systemd, matches: &[&str]) -> Value {
        wait_for(&format!("an entry with {matches:?}"), || {
            let search = systemd.program("journalctl").args(["--output", "json"]).args(matches);
            serde_json::from_str(search.run().stdout.lines().next()?).ok()
        })
    }

    #[test]
    fn journal_gets_fields_and_priorities_that_no_value_can_forge() {
        let lab = Lab::new();
        let systemd = boot(&lab, "");

        lab.curl(&format!("http://{PROXY}"), "https://ads.example/").run().failure();

        let record = entry(&systemd, &["--unit=firsthop", "FIRSTHOP_TARGET=ads.example:443"]);
        assert_eq!(record["FIRSTHOP_OUTCOME"], "blocked");
        assert_eq!((&record["PRIORITY"], &record["_TRANSPORT"]), (&"6".into(), &"journal".into()));
        assert!(record["MESSAGE"].as_str().unwrap().starts_with("connection client="), "{record}");

        systemd.write("/etc/firsthop/config.toml", 0o644, r#""a\nFORGED=1\n\nMESSAGE=b" = 1"#);
        systemd.systemctl("reload firsthop");

        let error = entry(&systemd, &["SYSLOG_IDENTIFIER=firsthop", "PRIORITY=3"]);
        assert!(error["MESSAGE"].as_str().unwrap().contains("FORGED=1"), "{error}");
        assert_eq!(error["FORGED"], Value::Null);
    }

    #[test]
    fn json_format_stays_json_in_the_journal() {
        let lab = Lab::new();
        let systemd = boot(&lab, "log.format = 'json'");

        let listening = entry(&systemd, &[&format!("FIRSTHOP_ADDRESS={PROXY}")]);

        let line: Value = serde_json::from_str(listening["MESSAGE"].as_str().unwrap()).unwrap();
        assert_eq!(line["message"], "listening");
    }

    #[test]
    fn redirected_log_stays_out_of_the_journal_though_the_variable_is_inherited() {
        let lab = Lab::new();
        let systemd = Systemd::boot(&lab.node);
        let unit = "[Service]\nExecStart=sh -c 'exec firsthop run 2>/run/own.log'\n";
        systemd.write("/etc/systemd/system/own.service", 0o644, unit);

        systemd.systemctl("start own");

        wait_until("the file has the log", || {
            std::fs::read_to_string(systemd.path("/run/own.log"))
                .is_ok_and(|it| it.contains("ready"))
        });
    }

    #[test]
    fn stalled_journald_costs_lines_and_stalls_no_client() {
        let lab = Lab::new();
        let systemd = boot(&lab, "");
        let request = format!("CONNECT {0}.{0}.{0}.ads.example:1 HTTP/1.1\r\n\r\n", "x".repeat(60));

        systemd.systemctl("kill --signal STOP systemd-journald.service");
        lab.node.enter(|| {
            for _ in 0..2_000 {
                let mut client = std::net::TcpStream::connect(PROXY).unwrap();
                client.set_read_timeout(Some(PATIENCE)).unwrap();
                client.write_all(request.as_bytes()).unwrap();
                let mut status = [0; 12];
                client.read_exact(&mut status).unwrap();
                assert_eq!(&status, b"HTTP/1.1 403");
            }
        });
        let metrics = lab.curl("", &format!("http://{ADMIN}/metrics")).run().stdout();
        systemd.systemctl("kill --signal CONT systemd-journald.service");

        assert!(!metrics.contains("\nfirsthop_log_lines_dropped_total 0\n"), "{metrics}");
        entry(&systemd, &["PRIORITY=4", "--grep", "lines were dropped"]);
    }
}
