//! Internal names stay off the upstream whatever DNS does, and public ones stay on it.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpStream, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::Value;

use crate::support::*;

const PROXY: &str = "127.0.0.1:3128";
const NETWORK: &str = "bypass = '10.2.0.0/16'";
const SEARCH: &str = "nameserver 127.0.0.1\nsearch site.example\n";

#[derive(Clone, Copy)]
enum Reply {
    /// The worker's routed address, and no IPv6 address, after this many milliseconds.
    Worker(u64),
    Unknown,
    Failure,
    Silence,
}

/// Is given the name, and whether the query is for IPv4.
type Script = fn(&str, bool) -> Reply;

fn healthy(name: &str, _: bool) -> Reply {
    let is_internal = name.starts_with("db") && name.matches('.').count() == 2;
    if is_internal { Reply::Worker(20) } else { Reply::Unknown }
}

/// A node with a scripted name server, a web server on the worker, and a web server that plays a
/// corporate proxy by granting everything.
struct Site {
    lab: Lab,
    parent: Origin,
    dns: Arc<NameServer>,
    _worker: Origin,
}

struct NameServer {
    script: Mutex<Script>,
    asked: Mutex<HashSet<String>>,
}

impl NameServer {
    fn start(host: &Host) -> Arc<Self> {
        let socket = Arc::new(host.enter(|| UdpSocket::bind("127.0.0.1:53")).unwrap());
        socket.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
        _ = socket2::SockRef::from(&*socket).set_recv_buffer_size(4 << 20);
        let server = Arc::new(Self { script: Mutex::new(healthy), asked: Mutex::default() });
        let weak = Arc::downgrade(&server);
        thread::spawn(move || {
            let mut query = [0; 512];
            while let Some(server) = weak.upgrade() {
                let Ok((length, client)) = socket.recv_from(&mut query) else { continue };
                let Some((delay, answer)) = server.answer(&query[..length]) else { continue };
                let socket = socket.clone();
                thread::spawn(move || {
                    thread::sleep(Duration::from_millis(delay));
                    socket.send_to(&answer, client)
                });
            }
        });
        server
    }

    fn answer(&self, query: &[u8]) -> Option<(u64, Vec<u8>)> {
        let (mut labels, mut rest) = (Vec::new(), &query[12..]);
        while let [length @ 1..=255, tail @ ..] = rest {
            labels.push(String::from_utf8_lossy(&tail[..usize::from(*length)]));
            rest = &tail[usize::from(*length)..];
        }
        let (name, wants_ipv4) = (labels.join("."), rest[1..3] == [0, 1]);
        let reply = self.script.lock().unwrap()(&name, wants_ipv4);
        self.asked.lock().unwrap().insert(name);
        let (delay, code) = match reply {
            Reply::Worker(delay) => (delay, 0),
            Reply::Failure => (0, 2),
            Reply::Unknown => (0, 3),
            Reply::Silence => return None,
        };
        let mut answer = query.to_vec();
        answer[2..4].copy_from_slice(&[0x81, 0x80 | code]);
        if code == 0 && wants_ipv4 {
            answer[7] = 1;
            answer.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4, 10, 2, 0, 5]);
        }
        Some((delay, answer))
    }
}

impl Site {
    fn new(resolv_conf: &str) -> Self {
        let lab = Lab::new();
        lab.node.write("resolv.conf", resolv_conf);
        let (parent, _worker) = (Origin::http(&lab.corp, 3128), Origin::http(&lab.worker, 80));
        Self { dns: NameServer::start(&lab.node), lab, parent, _worker }
    }

    fn command(&self, command: &str) -> Program {
        let (config, upstream) = (self.lab.node.path("config.toml"), format!("{CORP_IP}:3128"));
        self.lab.node.firsthop().args([command, "--config", &config, "--upstream", &upstream])
    }

    fn start(&self, config: &str) -> Firsthop {
        self.lab.node.write("config.toml", config);
        Firsthop::start(self.command("run"))
    }

    fn dns(&self, script: Script) {
        *self.dns.script.lock().unwrap() = script;
    }

    fn send(&self, host: &str) -> TcpStream {
        let mut stream = self.lab.node.connect(PROXY);
        let head = format!("GET http://{host}/ HTTP/1.1\r\nHost: {host}\r\n\r\n");
        stream.write_all(head.as_bytes()).unwrap();
        stream
    }

    /// `direct`, `upstream`, or the status line of a request that failed.
    fn way(&self, host: &str) -> String {
        self.way_of(self.send(host), host)
    }

    fn way_of(&self, stream: TcpStream, host: &str) -> String {
        let mut line = String::new();
        BufReader::new(stream).read_line(&mut line).unwrap();
        let url = format!("http://{host}/");
        match self.parent.requests().iter().any(|request| request.uri == url) {
            true => "upstream".into(),
            false if line.starts_with("HTTP/1.1 200") => "direct".into(),
            false => line,
        }
    }

    #[track_caller]
    fn assert_unanswered(&self, host: &str, status: u16) {
        let line = self.way(host);
        assert!(line.starts_with(&format!("HTTP/1.1 {status} ")), "{host}: {line}");
        assert!(line.contains("DNS") && line.contains("never_bypass"), "{line}");
    }

    fn explain(&self, host: &str) -> Value {
        serde_json::from_str(&self.command("explain").args(["--json", host]).run().stdout())
            .unwrap()
    }
}

#[test]
fn burst_of_new_names_queues_for_its_lookups() {
    let site = Site::new(SEARCH);
    site.dns(|name, is_ipv4| match healthy(name, is_ipv4) {
        Reply::Worker(_) => Reply::Worker(300),
        other => other,
    });
    let _firsthop = site.start(&format!("{NETWORK}\ntimeouts.dial = '2m'"));

    let names = (0..300).map(|number| format!("db{number}.site.example"));
    for (stream, name) in names.map(|name| (site.send(&name), name)).collect::<Vec<_>>() {
        assert_eq!(site.way_of(stream, &name), "direct", "{name}");
    }
}

#[test]
fn servfail_fails_an_internal_name_for_a_moment_and_sends_a_public_one_upstream() {
    let site = Site::new(SEARCH);
    let firsthop = site.start(&format!("{NETWORK}\nnever_bypass = 'www.site.example'"));
    site.dns(|_, _| Reply::Failure);

    site.assert_unanswered("db.site.example", 502);
    assert_eq!(site.way("www.site.example"), "upstream");
    assert_eq!(site.way("www.example.com"), "upstream");
    assert_eq!(firsthop.connection("www.example.com:80")["lookup"], "no answer");
    assert_eq!(firsthop.connection("db.site.example:80")["outcome"], "dns");
    let (public, internal) = (site.explain("www.example.com"), site.explain("db.site.example"));
    assert_eq!([&public["route"], &public["lookup"]], ["upstream", "no answer"]);
    assert_eq!([&internal["route"], &internal["origin"]], ["block", "dns"]);

    site.dns(healthy);
    wait_until("the failure to be forgotten", || site.way("db.site.example") == "direct");
}

/// Red Hat lists `myhostname` after `dns`, and any module there has the same effect.
#[test]
fn later_module_of_nsswitch_does_not_turn_a_failure_into_no_such_name() {
    let site = Site::new(&format!("{SEARCH}options timeout:1 attempts:1\n"));
    site.lab.node.write("nsswitch.conf", "passwd: files\nhosts: dns files\n");
    let _firsthop = site.start(&format!("{NETWORK}\ntimeouts.dial = '2m'"));

    site.dns(|_, _| Reply::Failure);
    site.assert_unanswered("db1.site.example", 502);
    site.dns(|_, _| Reply::Silence);
    site.assert_unanswered("db2.site.example", 502);

    site.dns(healthy);
    assert_eq!(site.way("db3.site.example"), "direct");
    assert_eq!(site.way("unknown.site.example"), "upstream");
}

#[test]
fn missing_module_of_nsswitch_does_not_turn_no_such_name_into_a_failure() {
    let site = Site::new(SEARCH);
    site.lab.node.write("nsswitch.conf", "passwd: files\nhosts: files dns absent\n");
    let _firsthop = site.start("bypass = '10.2.0.0/16 fd00::/8'");
    assert_eq!(site.way("unknown.site.example"), "upstream");

    site.dns(|_, is_ipv4| if is_ipv4 { Reply::Unknown } else { Reply::Failure });
    site.assert_unanswered("db.site.example", 502);
}

#[test]
fn refuse_presumes_every_name_internal() {
    let site = Site::new(SEARCH);
    let _firsthop = site.start(&format!("{NETWORK}\nunresolved = 'refuse'\ntimeouts.dial = '2s'"));
    assert_eq!(site.way("unknown.example.com"), "upstream");

    site.dns(|_, _| Reply::Silence);
    site.assert_unanswered("www.example.com", 504);
}

#[test]
fn half_an_answer_is_no_answer_and_erases_nothing() {
    let site = Site::new("nameserver 127.0.0.1\n");
    let firsthop = site.start(NETWORK);
    assert_eq!(site.way("db1.lab.example"), "direct");
    site.dns(|_, is_ipv4| if is_ipv4 { Reply::Failure } else { Reply::Worker(0) });

    site.assert_unanswered("db2.lab.example", 502);
    // A restart ends the answer's freshness without a wait.
    firsthop.stop();
    let _firsthop = site.start(NETWORK);
    assert_eq!(site.way("db1.lab.example"), "direct");

    site.dns(|_, is_ipv4| if is_ipv4 { Reply::Worker(0) } else { Reply::Failure });
    assert_eq!(site.way("db3.lab.example"), "direct");
}

#[test]
fn dead_first_name_server_is_waited_out() {
    let site = Site::new(&format!("nameserver 127.0.0.2\n{SEARCH}options timeout:2\n"));
    let _dead = site.lab.node.enter(|| UdpSocket::bind("127.0.0.2:53")).unwrap();
    let _firsthop = site.start(&format!("{NETWORK}\ntimeouts.dial = '2m'"));

    assert_eq!(site.way("db.site.example"), "direct");
}

#[test]
fn ignored_public_names_do_not_shorten_the_wait_for_internal_ones() {
    let site = Site::new(SEARCH);
    site.dns(|name, _| if name.starts_with("db") { Reply::Worker(350) } else { Reply::Silence });
    let _firsthop = site.start(NETWORK);

    for number in 0..4 {
        assert_eq!(site.way(&format!("n{number}.example.com")), "upstream");
        assert_eq!(site.way(&format!("db{number}.site.example")), "direct");
    }
}

#[test]
fn answers_and_domains_survive_an_upgrade_while_dns_is_down() {
    let site = Site::new("nameserver 127.0.0.1\n");
    let firsthop = site.start(NETWORK);
    // The second comes in the pause after the file was written for the first.
    for name in ["db.lab.example", "db.other.example"] {
        assert_eq!(site.way(name), "direct");
    }
    site.dns(|_, _| Reply::Failure);

    firsthop.signal(Signal::USR2);
    firsthop.wait_for_log("handed over");
    wait_until("the old process to end", || !firsthop.is_running());

    for domain in ["lab.example", "other.example"] {
        assert_eq!(site.way(&format!("db.{domain}")), "direct");
        site.assert_unanswered(&format!("new.{domain}"), 502);
    }
    let file = fs::metadata(format!("{}/dns.json", site.lab.node.state_dir())).unwrap();
    assert_eq!(file.permissions().mode() & 0o777, 0o600);
}

#[test]
fn damaged_state_file_is_set_aside() {
    let site = Site::new(SEARCH);
    let file = site.lab.node.write("state/dns.json", "{\"version\":1,\"names\":{");
    let firsthop = site.start(NETWORK);

    assert_eq!(site.way("db.site.example"), "direct");
    assert!(firsthop.log().contains("dns.json.damaged"));
    wait_until("a new file", || fs::read_to_string(&file).is_ok_and(|it| it.contains("10.2.0.5")));
}

const POD: &str = "nameserver 127.0.0.1
search default.svc.cluster.local svc.cluster.local cluster.local lab.example\noptions ndots:5\n";

#[test]
fn service_in_a_pod_never_goes_upstream_while_dns_fails() {
    let site = Site::new(POD);
    let _firsthop = site.start(NETWORK);

    site.dns(|_, _| Reply::Failure);
    site.assert_unanswered("kubernetes.default", 502);
    assert_eq!(site.way("docker.io"), "upstream");

    site.dns(|name, _| if name.ends_with(".local") { Reply::Failure } else { Reply::Unknown });
    site.assert_unanswered("web.default", 502);
}

#[test]
fn wildcard_under_a_search_domain_captures_no_public_name() {
    for resolv_conf in ["nameserver 127.0.0.1\nsearch svc.cluster.local lab.example\n", POD] {
        let lab = Lab::new();
        lab.node.write("resolv.conf", resolv_conf);
        let dns = lab.node.program("dnsmasq").args(["--no-daemon", "--no-resolv", "--no-hosts"]);
        let dns = (dns.args(["--conf-file=/dev/null", "--local=/#/"]))
            .arg(format!("--address=/lab.example/{NODE_IP}"))
            .arg(format!("--host-record=web.default.svc.cluster.local,{WORKER_IP}"))
            .spawn();
        dns.wait_for_port(53);
        let upstream = format!("{CORP_IP}:3128");
        let (parent, worker) = (Origin::http(&lab.corp, 3128), Origin::http(&lab.worker, 80));
        let ingress = Origin::http(&lab.node, 80);
        let firsthop = lab.firsthop(["--upstream", &upstream]);

        for host in ["registry.example.com", ORIGIN_NAME, "web.default", "app.lab.example"] {
            lab.curl(&firsthop.url(), &format!("http://{host}/")).run().stdout();
        }
        assert_eq!([&parent, &worker, &ingress].map(|it| it.requests().len()), [2, 1, 1]);

        let flags = ["doctor", "--upstream", &upstream, "http://registry.example.com/"];
        let doctor = lab.node.firsthop().args(flags).spawn();
        doctor.wait();
        assert!(
            doctor.stdout().contains("registry.example.com:80: upstream"),
            "{}",
            doctor.stdout()
        );
    }
}

#[test]
fn script_cannot_send_an_internal_name_upstream_on_a_guess() {
    let site = Site::new(SEARCH);
    let way = format!("isInNet(host, '10.0.0.0', '255.0.0.0') ? 'DIRECT' : 'PROXY {CORP_IP}:3128'");
    let script = format!("function FindProxyForURL(url, host) {{ return {way} }}");
    let script = site.lab.node.write("a.pac", script);
    site.lab.node.write("config.toml", "timeouts.lookup = '100ms'");
    let firsthop = Firsthop::start(site.command("run").args(["--no-discovery", "--pac", &script]));

    site.dns(|_, _| Reply::Worker(500));
    assert_eq!(site.way("db1.site.example"), "direct");

    site.dns(|_, _| Reply::Failure);
    site.assert_unanswered("db2.site.example", 502);
    assert_eq!(site.way("www.example.com"), "upstream");
    assert_eq!(firsthop.connection("www.example.com:80")["lookup"], "no answer");
}

#[test]
fn list_that_begins_with_direct_does_not_pass_an_unanswered_internal_name_on() {
    let site = Site::new(SEARCH);
    let script = format!("function FindProxyForURL() {{ return 'DIRECT; PROXY {CORP_IP}:3128' }}");
    let script = site.lab.node.write("a.pac", script);
    site.lab.node.write("config.toml", "");
    let _firsthop = Firsthop::start(site.command("run").args(["--no-discovery", "--pac", &script]));
    site.dns(|_, _| Reply::Failure);

    site.assert_unanswered("db.site.example", 502);
    assert_eq!(site.way("www.example.com"), "upstream");
}

#[test]
fn long_hosts_file_does_not_stall_other_traffic() {
    let site = Site::new("nameserver 127.0.0.1\noptions timeout:30 attempts:5\n");
    let lines = (0..150_000).map(|number| format!("0.0.0.0 ad{number}.example.net\n"));
    site.lab.node.write("hosts", lines.collect::<String>());
    site.dns(|_, _| Reply::Silence);
    let firsthop = site.start(&format!("{NETWORK}\nthreads = 1\ntimeouts.lookup = '10ms'"));
    assert_eq!(site.way("first.example.com"), "upstream");
    // With one thread, the first carries all the traffic.
    let bytes_read = || {
        let io = fs::read_to_string(format!("/proc/{0}/task/{0}/io", firsthop.pid())).unwrap();
        io.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
    };

    let before = bytes_read();
    site.lab.node.add_name("added.lab.example", WORKER_ROUTED_IP);
    assert_eq!(site.way("added.lab.example"), "direct");
    for number in 0..5 {
        assert_eq!(site.way(&format!("n{number}.example.com")), "upstream");
    }
    assert!(bytes_read() - before < fs::metadata(site.lab.node.path("hosts")).unwrap().len());
}

#[test]
fn hung_lookups_do_not_hold_up_a_reload() {
    let site = Site::new("nameserver 127.0.0.1\noptions timeout:30 attempts:5\n");
    site.dns(|_, _| Reply::Silence);
    let firsthop = site.start("limits.lookups = 4096\ntimeouts.dial = '10m'");
    let began = Instant::now();
    // More than the 512 threads of the runtime's blocking pool.
    let mut clients: Vec<_> = (0..600).map(|number| site.send(&format!("hung{number}"))).collect();
    wait_until("the lookups", || site.dns.asked.lock().unwrap().len() >= 512);

    firsthop.reload();

    clients[0].set_nonblocking(true).unwrap();
    assert!(clients[0].read(&mut [0]).is_err(), "a lookup ended first: {:?}", began.elapsed());
}
