//! Who may ask for what, loops, and a host whose DNS or disk lets firsthop down.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::support::*;

const ON_THE_NODE: &str = "127.0.0.1:3128";
const FROM_THE_WORKER: &str = "10.1.0.1:3128";

/// The status line that `proxy` gives `client` for a request line's method and target.
fn ask(client: &Host, proxy: &str, request: &str) -> String {
    let mut stream = client.connect(proxy);
    stream.write_all(format!("{request} HTTP/1.1\r\nHost: ignored\r\n\r\n").as_bytes()).unwrap();
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line).unwrap();
    line
}

/// The SOCKS5 reply code for `target`, whose host is sent as a name however it is spelled.
fn socks(client: &Host, proxy: &str, target: &str) -> u8 {
    let (host, port) = target.rsplit_once(':').unwrap();
    let (host, port) = (host.trim_matches(['[', ']']), port.parse::<u16>().unwrap());
    let start = [5, 1, 0, 5, 1, 0, 3, host.len().try_into().unwrap()];
    let mut stream = client.connect(proxy);
    stream.write_all(&[&start, host.as_bytes(), &port.to_be_bytes()].concat()).unwrap();
    let mut replies = [0; 4];
    stream.read_exact(&mut replies).unwrap();
    replies[3]
}

/// Asserts what a tunnel, a plain request and SOCKS5 each get for `target`.
#[track_caller]
fn assert_answer(client: &Host, proxy: &str, target: &str, (status, code): (u16, u8)) {
    for request in [format!("CONNECT {target}"), format!("GET http://{target}/")] {
        let line = ask(client, proxy, &request);
        assert!(line.starts_with(&format!("HTTP/1.1 {status} ")), "{request}: {line}");
    }
    assert_eq!(socks(client, proxy, target), code, "{target}");
}

const SERVED: (u16, u8) = (200, 0);
const FORBIDDEN: (u16, u8) = (403, 2);
const LOOP: (u16, u8) = (508, 1);

/// Starts firsthop on the node with this configuration, behind a web server that plays a corporate
/// proxy by granting everything.
fn start(lab: &Lab, config: &str) -> (Firsthop, Origin) {
    let (parent, config) = (Origin::http(&lab.corp, 3128), lab.node.write("config.toml", config));
    let upstream = format!("http://{CORP_IP}:3128");
    (lab.firsthop(["--config", &config, "--upstream", &upstream]), parent)
}

fn targets(parent: &Origin) -> Vec<String> {
    parent.requests().into_iter().map(|request| request.uri).collect()
}

#[test]
fn own_port_is_a_loop_under_every_address_and_name_even_a_new_one() {
    let lab = Lab::new();
    let _running = start(&lab, "listen = ['0.0.0.0:3128']\nbypass = '10.0.0.0/8'");
    lab.node.ip("address add 10.7.7.7/32 dev to-worker");
    lab.node.add_name("alias.lab.example", "10.7.7.7");

    for host in ["127.0.0.1", "127.9.9.9", "node", NODE_IP, "10.7.7.7", "alias.lab.example"] {
        assert_answer(&lab.node, ON_THE_NODE, &format!("{host}:3128"), LOOP);
    }

    let _other = Origin::http(&lab.worker, 3128);
    assert_answer(&lab.node, ON_THE_NODE, "worker:3128", SERVED);
}

#[test]
fn upstream_that_is_an_alias_of_our_own_address_is_refused_or_found_to_loop() {
    let lab = Lab::new();
    let flags = ["--listen", "0.0.0.0:3128", "--upstream", "http://alias.lab.example:3128"];
    lab.node.add_name("alias.lab.example", "10.7.7.7");
    let firsthop = lab.firsthop(flags);
    lab.node.ip("address add 10.7.7.7/32 dev lo");

    assert_answer(&lab.node, ON_THE_NODE, "a.example:443", LOOP);

    drop(firsthop);
    let flags = ["run", "--listen", "0.0.0.0:3128", "--upstream", "http://10.7.7.7:3128"];
    assert_eq!(lab.node.firsthop().args(flags).run().status.code(), Some(2));
}

#[test]
fn two_instances_that_name_each_other_find_the_loop_after_one_round() {
    let lab = Lab::new();
    let start = |host: &Host, other: &str| {
        let flags = ["run", "--listen", "0.0.0.0:3128", "--allow", other, "--upstream"];
        Firsthop::start(host.firsthop().args(flags).arg(format!("http://{other}:3128")))
    };
    let (_here, there) = (start(&lab.node, WORKER_IP), start(&lab.worker, NODE_IP));

    assert_answer(&lab.node, ON_THE_NODE, "a.example:443", LOOP);

    assert_eq!(there.stop().stderr.matches(r#""connection""#).count(), 3);
}

#[test]
fn shared_listener_serves_this_host_and_only_those_that_it_allows() {
    let lab = Lab::new();
    let config = "allow = '192.168.50.0/24'
        listen = ['0.0.0.0:3128', { address = '[::]:3129', allow = '10.1.0.0/24' }]";
    let (firsthop, parent) = start(&lab, config);

    assert_answer(&lab.worker, FROM_THE_WORKER, "refused.example:80", FORBIDDEN);
    assert_answer(&lab.corp, "192.168.50.2:3129", "refused.example:80", FORBIDDEN);
    assert_eq!(targets(&parent), [""; 0]);

    assert_answer(&lab.node, FROM_THE_WORKER, "a.example:80", SERVED);
    assert_answer(&lab.corp, "192.168.50.2:3128", "a.example:80", SERVED);
    assert_answer(&lab.worker, "10.1.0.1:3129", "a.example:80", SERVED);

    lab.node.write("config.toml", "listen = ['0.0.0.0:3128']");
    firsthop.reload();
    assert_answer(&lab.corp, "192.168.50.2:3128", "a.example:80", FORBIDDEN);
    assert_answer(&lab.node, "192.168.50.2:3128", "a.example:80", SERVED);
}

#[test]
fn remote_client_reaches_nothing_that_is_private_to_the_host() {
    let lab = Lab::new();
    let private = Origin::http(&lab.node, 80);
    for address in ["169.254.169.254", "168.63.129.16", "100.100.100.200"] {
        lab.node.ip(&format!("address add {address}/32 dev lo"));
    }
    lab.node.add_name("innocent.example", "127.0.0.1");
    lab.node.add_name("metadata", "169.254.169.254");
    lab.node.add_name("mapped.example", "::ffff:127.0.0.1");
    let config = "listen = ['0.0.0.0:3128']\nallow = '10.1.0.2'\nadmin = '0.0.0.0:9090'
        bypass = '10.0.0.0/8 innocent.example mapped.example'";
    let (_firsthop, parent) = start(&lab, config);

    let reachable = "127.0.0.1 127.9.9.9 127.1 2130706433 0x7f.1 0177.0.0.1 127.0.0.1. 0.0.0.0
        [::ffff:127.0.0.1] [::ffff:7f00:1] localhost LocalHost. a.localhost innocent.example
        mapped.example 169.254.169.254 metadata 168.63.129.16 100.100.100.200";
    for host in
        reachable.split_whitespace().chain(["[::1]", "[::]", "[fe80::1]", "[fd00:ec2::254]"])
    {
        assert_answer(&lab.worker, FROM_THE_WORKER, &format!("{host}:80"), FORBIDDEN);
    }
    for admin in ["127.0.0.1:9090", "10.1.0.1:9090", "node:9090"] {
        assert_answer(&lab.worker, FROM_THE_WORKER, admin, FORBIDDEN);
    }
    assert_eq!(private.requests().len(), 0);

    // It was the client that made the difference, and no more than that is denied to it.
    for host in reachable.split_whitespace() {
        assert_answer(&lab.node, FROM_THE_WORKER, &format!("{host}:80"), SERVED);
    }
    assert_answer(&lab.worker, FROM_THE_WORKER, "10.1.0.1:80", SERVED);
    assert_eq!(targets(&parent), [""; 0]);
}

#[test]
fn listener_for_pods_serves_them_only_what_goes_upstream() {
    let lab = Lab::new();
    let pod = lab.host("pod");
    lab.node.link("10.42.0.1/24", &pod, "10.42.0.5/24");
    let inside = [Origin::http(&lab.node, 80), Origin::http(&lab.worker, 80)];
    let config = "bypass = '10.0.0.0/8'
        listen = [{ address = '10.42.0.1:3128', allow = '10.42.0.0/16', pods = true }]";
    let (_firsthop, parent) = start(&lab, config);
    let proxy = "10.42.0.1:3128";

    for host in
        ["worker", WORKER_NAME, WORKER_IP, NODE_IP, "127.0.0.1", "169.254.169.254", "a.b.svc"]
    {
        assert_answer(&pod, proxy, &format!("{host}:80"), FORBIDDEN);
    }
    assert!(inside.iter().chain([&parent]).all(|server| server.requests().is_empty()));

    assert_answer(&pod, proxy, "a.example:80", SERVED);
    assert_eq!(parent.requests().len(), 3);
    assert_answer(&lab.node, proxy, "worker:80", SERVED);
}

#[test]
fn block_by_network_holds_against_any_name_for_it() {
    let lab = Lab::new();
    let worker = Origin::http(&lab.worker, 80);
    for name in ["bare", "bypassed.example", "sent-up.example", "unruled.example", "both.example"] {
        lab.node.add_name(name, WORKER_ROUTED_IP);
    }
    lab.node.add_name("both.example", WORKER_IP);
    let config = "block = '10.2.0.0/16'
        bypass = 'bypassed.example both.example'\nnever_bypass = 'sent-up.example'";
    let (_firsthop, parent) = start(&lab, config);

    for host in ["bare", "bypassed.example", "sent-up.example", "unruled.example", "both.example"] {
        assert_answer(&lab.node, ON_THE_NODE, &format!("{host}:80"), FORBIDDEN);
    }
    assert!(worker.requests().is_empty() && parent.requests().is_empty());

    assert_answer(&lab.node, ON_THE_NODE, "unknown.example:80", SERVED);
}

#[test]
fn cluster_name_that_does_not_resolve_is_a_502_and_never_goes_upstream() {
    let lab = Lab::new();
    let (_firsthop, parent) = start(&lab, "");

    for target in ["ghost:443", "api.default.svc:443", "a.b.svc.cluster.local:443"] {
        assert_answer(&lab.node, ON_THE_NODE, target, (502, 4));
        assert!(ask(&lab.node, ON_THE_NODE, &format!("CONNECT {target}")).contains("resolve"));
    }
    assert_eq!(targets(&parent), [""; 0]);
}

#[test]
fn name_with_a_dead_address_is_reached_by_its_other_one() {
    let lab = Lab::new();
    let _worker = Origin::http(&lab.worker, 80);
    // The worker forwards nothing, so a SYN for this address vanishes there.
    lab.node.write("hosts", format!("10.2.9.9 twin\n{WORKER_ROUTED_IP} twin\n"));
    let _running = start(&lab, "[timeouts]\ndial = '1h'");

    assert_answer(&lab.node, ON_THE_NODE, "twin:80", SERVED);
}

/// The node's name server. It gives each name that starts with `db` the worker's routed address.
#[derive(Default)]
struct NameServer {
    is_silent: AtomicBool,
    /// The first label of each query for an IPv4 address.
    asked: Mutex<Vec<String>>,
}

impl NameServer {
    fn start(host: &Host) -> Arc<Self> {
        let socket = host.enter(|| UdpSocket::bind("127.0.0.1:53")).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
        let server = Arc::new(Self::default());
        let weak = Arc::downgrade(&server);
        thread::spawn(move || {
            let mut query = [0; 512];
            while let Some(server) = weak.upgrade() {
                let Ok((length, client)) = socket.recv_from(&mut query) else { continue };
                if let Some(answer) = server.answer(&query[..length]) {
                    socket.send_to(&answer, client).unwrap();
                }
            }
        });
        server
    }

    fn answer(&self, query: &[u8]) -> Option<Vec<u8>> {
        let label = String::from_utf8_lossy(&query[13..][..query[12].into()]);
        let (is_known, wants_ipv4) = (label.starts_with("db"), query.ends_with(&[0, 1, 0, 1]));
        if wants_ipv4 {
            self.asked.lock().unwrap().push(label.into());
        }
        let mut answer = query.to_vec();
        answer[2..4].copy_from_slice(&[0x81, if is_known { 0x80 } else { 0x83 }]);
        if is_known && wants_ipv4 {
            answer[7] = 1;
            answer.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4, 10, 2, 0, 5]);
        }
        (!self.is_silent.load(Ordering::Relaxed)).then_some(answer)
    }

    fn queries_for(&self, label: &str) -> usize {
        self.asked.lock().unwrap().iter().filter(|asked| *asked == label).count()
    }
}

/// Whether a plain request for `host` is served, and not by `parent`.
fn goes_direct(lab: &Lab, parent: &Origin, host: &str) -> bool {
    let before = parent.requests().len();
    let line = ask(&lab.node, ON_THE_NODE, &format!("GET http://{host}/"));
    assert!(line.starts_with("HTTP/1.1 200 "), "{host}: {line}");
    parent.requests().len() == before
}

#[test]
fn answers_and_failures_are_remembered_up_to_the_limit() {
    let lab = Lab::new();
    let (dns, _worker) = (NameServer::start(&lab.node), Origin::http(&lab.worker, 80));
    let config = "bypass = '10.2.0.0/16'\nlimits.names = 8\ntimeouts.lookup = '1m'";
    let (_firsthop, parent) = start(&lab, config);

    for _ in 0..20 {
        assert!(goes_direct(&lab, &parent, "db.example"));
        assert!(!goes_direct(&lab, &parent, "public.example"));
    }
    // A slow machine may see an entry expire.
    assert!(dns.queries_for("db") < 10 && dns.queries_for("public") < 10);

    for _ in 0..2 {
        for number in 0..50 {
            assert!(goes_direct(&lab, &parent, &format!("db{number}.example")));
        }
    }
    assert!((0..50).filter(|number| dns.queries_for(&format!("db{number}")) == 1).count() <= 8);
}

#[test]
fn silent_dns_delays_few_names_spares_known_ones_and_is_used_again_on_its_return() {
    let lab = Lab::new();
    let (dns, _worker) = (NameServer::start(&lab.node), Origin::http(&lab.worker, 80));
    let (_firsthop, parent) = start(&lab, "bypass = '10.2.0.0/16'\ntimeouts.lookup = '2s'");
    assert!(goes_direct(&lab, &parent, "db.example"));

    dns.is_silent.store(true, Ordering::Relaxed);
    let start = Instant::now();
    for number in 0..100 {
        assert!(!goes_direct(&lab, &parent, &format!("public{number}.example")));
    }
    assert!(start.elapsed() < Duration::from_secs(100), "half of the names waited");

    assert!(goes_direct(&lab, &parent, "db.example"), "the last good answer");
    assert!(goes_direct(&lab, &parent, WORKER_NAME), "/etc/hosts");
    lab.node.add_name("added.example", WORKER_ROUTED_IP);
    wait_until("a new line of /etc/hosts counts", || goes_direct(&lab, &parent, "added.example"));

    dns.is_silent.store(false, Ordering::Relaxed);
    let mut names = (0..).map(|number| format!("db{number}.example"));
    wait_until("DNS is used again", || goes_direct(&lab, &parent, &names.next().unwrap()));
}

#[test]
fn slow_lookup_does_not_make_a_script_say_direct() {
    let lab = Lab::new();
    let (dns, _worker) = (NameServer::start(&lab.node), Origin::http(&lab.worker, 80));
    dns.is_silent.store(true, Ordering::Relaxed);
    lab.node.write("resolv.conf", "nameserver 127.0.0.1\noptions timeout:3 attempts:5\n");
    let way = format!("isResolvable('db.example') ? 'PROXY {CORP_IP}:3128' : 'DIRECT'");
    lab.node.write("a.pac", format!("function FindProxyForURL() {{ return {way} }}"));
    let (_firsthop, parent) =
        start(&lab, "pac = 'a.pac'\ntimeouts = { lookup = '1ms', pac = '1m' }");

    thread::scope(|scope| {
        let is_direct = scope.spawn(|| goes_direct(&lab, &parent, WORKER_ROUTED_IP));
        wait_until("the lookup", || dns.queries_for("db") > 0);
        dns.is_silent.store(false, Ordering::Relaxed);
        assert!(!is_direct.join().unwrap());
    });
}

#[test]
fn crowded_lookups_do_not_make_a_script_say_direct() {
    let lab = Lab::new();
    let (dns, _worker) = (NameServer::start(&lab.node), Origin::http(&lab.worker, 80));
    dns.is_silent.store(true, Ordering::Relaxed);
    lab.node.write("resolv.conf", "nameserver 127.0.0.1\noptions timeout:30 attempts:5\n");
    let way = format!("isResolvable('db.example') ? 'PROXY {CORP_IP}:3128' : 'DIRECT'");
    lab.node.write("a.pac", format!("function FindProxyForURL() {{ return {way} }}"));
    let (_firsthop, parent) = start(&lab, "pac = 'a.pac'\nlimits.lookups = 2\ntimeouts.pac = '1m'");
    let mut stalled = lab.node.connect(ON_THE_NODE);
    stalled.write_all(b"CONNECT ignored:80 HTTP/1.1\r\n\r\n").unwrap();
    wait_until("the lookup", || dns.queries_for("ignored") > 0);
    dns.is_silent.store(false, Ordering::Relaxed);

    assert!(!goes_direct(&lab, &parent, WORKER_ROUTED_IP));
}

#[test]
fn stalled_lookups_are_shared_and_bounded_and_delay_nobody_else() {
    let lab = Lab::new();
    let (dns, _worker) = (NameServer::start(&lab.node), Origin::http(&lab.worker, 80));
    dns.is_silent.store(true, Ordering::Relaxed);
    lab.node.write("resolv.conf", "nameserver 127.0.0.1\noptions timeout:30 attempts:5\n");
    let config = "threads = 1\nlimits.lookups = 4\ntimeouts = { lookup = '1h', dial = '2s' }";
    let (firsthop, parent) = start(&lab, config);
    let stall = |name: &str| {
        let mut client = lab.node.connect(ON_THE_NODE);
        client.write_all(format!("CONNECT {name}:80 HTTP/1.1\r\n\r\n").as_bytes()).unwrap();
        client
    };

    let _same: Vec<_> = (0..30).map(|_| stall("same")).collect();
    let _others = ["one", "two", "three"].map(stall);
    wait_until("four lookups", || {
        ["same", "one", "two", "three"].iter().all(|it| dns.queries_for(it) > 0)
    });

    let queued: Vec<_> = (0..40).map(|number| stall(&format!("more{number}"))).collect();
    for client in queued {
        let line = BufReader::new(client).lines().next().unwrap().unwrap();
        assert!(line.starts_with("HTTP/1.1 503 ") && line.contains("lookups"), "{line}");
    }
    assert!(goes_direct(&lab, &parent, WORKER_IP) && goes_direct(&lab, &parent, "worker"));
    assert!(dns.queries_for("same") <= 5);
    assert!(fs::read_dir(format!("/proc/{}/task", firsthop.pid())).unwrap().count() < 20);
}

#[test]
fn full_or_read_only_state_directory_gets_a_warning_and_stops_no_protocol() {
    for spoil in ["mount -o remount,ro state", "! cat /dev/zero > state/filler"] {
        let lab = Lab::new();
        let script = format!("mkdir state && mount -t tmpfs -o size=16k tmpfs state && {spoil}");
        lab.node.program("sh").args(["-c", &script]).run().stdout();

        let (firsthop, _worker) = (lab.firsthop([""; 0]), Origin::http(&lab.worker, 80));
        firsthop.reload();

        for scheme in ["http", "https", "socks5h"] {
            let curl = lab.curl(&format!("{scheme}://{ON_THE_NODE}"), "http://worker/");
            assert_eq!(curl.arg("--proxy-insecure").run().stdout(), GREETING, "{spoil}");
        }
        firsthop.wait_for_log(&lab.node.state_dir());
        let left = lab.node.program("find").args(["state", "-type", "f", "-empty"]).run().stdout();
        assert_eq!(left, "", "half-written files");
    }
}

#[test]
fn link_local_and_metadata_addresses_are_direct_with_no_rule() {
    let lab = Lab::new();

    for target in ["169.254.0.9", "fe80::1", "fd00:ec2::254", "168.63.129.16", "100.100.100.200"] {
        let flags = ["explain", "--json", "--no-discovery", "--upstream", PROXY_NAME, target];
        let answer = lab.node.firsthop().args(flags).run().stdout();
        assert!(answer.contains(r#""route":"direct""#), "{answer}");
    }
}
