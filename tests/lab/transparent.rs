//! Programs that know of no proxy, behind the nftables table that `firsthop setup` writes.
//!
//! The node is the VM. Its default routes lead to `corp`, which forwards nothing, and `container`
//! hangs on its bridge `docker0`.

mod stand_in;

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener};
use std::sync::Arc;
use std::{fs, thread};

use crate::support::*;

const ORIGIN_IPV6: &str = "2001:db8::80";
const WORKER_IPV6: &str = "fd00:1::2";
const CONTAINER_IP: &str = "172.17.0.2";

/// These boot systemd, which needs root.
mod service {
    use super::*;
    use crate::setup::service::{files, sh};

    #[test]
    fn curl_without_variables_reaches_the_origin_by_name_and_the_cluster_directly() {
        let Vm { lab, container } = &Vm::new();
        let (_origin, squid) = (lab.origin(), lab.squid().basic("ann", "secret").start());
        let cluster = Origin::http(&lab.worker, 80);
        let machine = Systemd::boot(&lab.node);
        let upstream = squid.url().replace("://", "://ann:secret@");

        // A redirected program's user has to be found too.
        sh(
            &machine,
            "mkdir -p /etc/firsthop && echo 'allow_users = 0' >>/etc/firsthop/config.toml",
        );
        let setup = format!("firsthop setup --upstream {upstream} --bypass 10.2.0.0/16");
        sh(&machine, &format!("{setup} --transparent"));

        for host in [&lab.node, container] {
            for family in ["-4", "-6"] {
                for url in [HTTP_ORIGIN, HTTPS_ORIGIN] {
                    assert_eq!(curl(lab, host, url).arg(family).run().stdout(), GREETING);
                }
            }
            for address in [WORKER_IP, WORKER_ROUTED_IP] {
                assert_eq!(curl(lab, host, &format!("http://{address}/")).run().stdout(), GREETING);
                assert_eq!(cluster.requests().pop().unwrap().client.to_string(), NODE_IP);
            }
            let page = "HTTP/1.0 200 OK\r\n\r\nover IPv6";
            let server = serve_once(&lab.worker, &format!("[{WORKER_IPV6}]:80"), page);
            let said = curl(lab, host, &format!("http://[{WORKER_IPV6}]/")).run().stdout();
            assert_eq!(said, "over IPv6");
            server.join().unwrap();
        }
        let served = squid.finish().into_iter().filter(|access| access.status == 200);
        let mut targets: Vec<_> = served.map(|access| access.target).collect();
        targets.sort();
        assert_eq!(targets, [[HTTP_ORIGIN; 4], ["origin.web.example:443"; 4]].concat());
    }

    #[test]
    fn table_comes_and_goes_with_the_daemon_and_undo_removes_it() {
        let Vm { lab, .. } = &Vm::new();
        let _site = Origin::http(&lab.worker, 80);
        let machine = Systemd::boot(&lab.node);
        let before = files(&machine);
        let fetch = || curl(lab, &lab.node, "http://worker/").run();
        let assert_redirects = || {
            assert!(fetch().failure().contains("firsthop"));
            assert!(!machine.path("/run/motd.d/firsthop").exists());
        };
        sh(&machine, "firsthop setup --upstream direct --no-probe --block worker --transparent");
        assert_redirects();

        machine.systemctl("stop firsthop.socket firsthop");
        assert_eq!(fetch().stdout(), GREETING);
        assert!(sh(&machine, "cat /run/motd.d/firsthop").contains("firsthop is stopped"));
        wait_until("the hint", || machine.journal().contains("firsthop is stopped"));

        // As a boot does.
        machine.systemctl("start multi-user.target");
        wait_until("firsthop", || machine.property("firsthop", "ActiveState") == "active");
        assert_redirects();
        sh(&machine, "nft flush ruleset; systemctl reload firsthop");
        assert_redirects();

        // A daemon that dies, and cannot start again, takes its table along too.
        machine.write("/etc/firsthop/config.toml", 0o644, "nonsense");
        machine.systemctl("kill --signal KILL --kill-who main firsthop");
        wait_until("the end of the table", || sh(&machine, "nft list ruleset").is_empty());
        sh(&machine, "rm /etc/firsthop/config.toml; systemctl restart firsthop");
        assert_redirects();

        sh(&machine, "firsthop setup --undo");
        assert_eq!((files(&machine), sh(&machine, "nft list ruleset")), (before, String::new()));
        assert!(!machine.path("/run/motd.d/firsthop").exists());
    }
}

#[test]
fn other_hosts_are_not_redirected_and_cannot_reach_the_listener() {
    let vm = Vm::new();
    let (lab, url) = (&vm.lab, &format!("http://{CORP_IP}/"));
    let _site = Origin::http(&lab.corp, 80);
    lab.worker.ip(&format!("route add default via {NODE_IP}"));
    lab.corp.ip("route add 10.1.0.0/24 via 192.168.50.2");
    let _firsthop = vm.redirect(&format!("--upstream direct --block {CORP_IP}"));

    assert!(curl(lab, &vm.container, url).run().failure().contains("firsthop"));
    assert_eq!(curl(lab, &lab.worker, url).run().stdout(), GREETING);
    let straight = curl(lab, &lab.worker, &format!("http://{NODE_IP}:3129/")).run();
    assert_eq!(straight.status.code(), Some(7), "{straight:?}");
}

#[test]
fn bridge_that_is_the_lan_is_not_taken_for_a_containers() {
    let vm = Vm::new();
    let lab = &vm.lab;
    let _site = Origin::http(&lab.worker, 80);
    let neighbour = lab.host("neighbour");
    lab.node.link("10.3.0.1/24", &neighbour, "10.3.0.2/24");
    // The worker is that LAN's router, and the neighbour sends its packets by way of the VM.
    lab.node.ip(&format!(
        "link add br-lan up type bridge\naddress flush dev to-worker\naddress flush dev to-neighbour\n\
         link set to-worker master br-lan\nlink set to-neighbour master br-lan\n\
         address add {NODE_IP}/24 dev br-lan\naddress add 10.3.0.1/24 dev br-lan\n\
         route replace 10.2.0.0/16 via {WORKER_IP}"
    ));
    neighbour.ip("route add default via 10.3.0.1");
    lab.worker.ip(&format!("route add default via {NODE_IP}"));
    let _firsthop = vm.redirect("--upstream direct --block 10.2.0.0/16");

    let url = format!("http://{WORKER_ROUTED_IP}/");
    assert_eq!(curl(lab, &neighbour, &url).run().stdout(), GREETING);
}

#[test]
fn what_kube_proxy_translates_and_what_goes_to_containers_is_left_alone() {
    let vm = Vm::new();
    let lab = &vm.lab;
    let _sites = [&lab.worker, &lab.node, &vm.container].map(|host| Origin::http(host, 80));
    lab.worker.ip(&format!("route add default via {NODE_IP}"));
    let _firsthop = vm.redirect("--upstream direct --block *");
    // This daemon dials nothing, so the node's programs can be redirected too.
    vm.load_table(4242);
    let chain = |hook| {
        format!(
            "chain from_{hook} {{ type nat hook {hook} priority -100; \
             ip daddr 10.43.0.10 tcp dport 80 dnat to {WORKER_IP}; }}\n"
        )
    };
    vm.nft(&format!("table ip kube-proxy {{\n{}{}}}\n", chain("output"), chain("prerouting")));

    for host in [&lab.node, &vm.container] {
        let fetch = |address| curl(lab, host, &format!("http://{address}/")).run();
        for address in ["10.43.0.10", NODE_IP, CONTAINER_IP] {
            assert_eq!(fetch(address).stdout(), GREETING);
        }
        assert!(fetch(WORKER_IP).failure().contains("firsthop"));
    }
}

#[test]
fn server_that_speaks_first_is_reached_by_address() {
    let vm = Vm::new();
    let squid = vm.lab.squid().start();
    let server = serve_once(&vm.lab.internet, "0.0.0.0:22", "SSH-2.0-lab\r\n");
    let _firsthop = vm.redirect(&format!("--upstream {} --transparent-ports 22", squid.url()));

    let mut banner = String::new();
    vm.container.connect(&format!("{ORIGIN_IP}:22")).read_to_string(&mut banner).unwrap();

    assert_eq!(banner, "SSH-2.0-lab\r\n");
    squid.wait_for_access(|access| access.target == format!("{ORIGIN_IP}:22"));
    server.join().unwrap();
}

#[test]
fn web_client_that_connects_long_before_it_speaks_keeps_its_name() {
    let vm = Vm::new();
    let (_origin, squid) = (vm.lab.origin(), vm.lab.squid().start());
    let _firsthop = vm.redirect(&format!("--upstream {}", squid.url()));
    let mut client = vm.container.connect(&format!("{ORIGIN_IP}:80"));

    std::thread::sleep(std::time::Duration::from_secs(1));
    write!(client, "GET / HTTP/1.1\r\nHost: {ORIGIN_NAME}\r\nConnection: close\r\n\r\n").unwrap();

    assert!(std::io::read_to_string(client).unwrap().ends_with(GREETING));
    squid.wait_for_access(|access| access.target == HTTP_ORIGIN);
}

#[test]
fn claimed_name_cannot_turn_a_cluster_address_or_a_blocked_one() {
    let vm = Vm::new();
    let lab = &vm.lab;
    let (origin, squid) = (lab.origin(), lab.squid().start());
    let identity = lab.web_ca.server(&[ORIGIN_NAME]);
    let cluster = Origin::http(&lab.worker, 80).with_https(&lab.worker, 443, &identity);
    let rules =
        format!("--never-bypass {ORIGIN_NAME} --bypass 10.2.0.0/16 --block 198.51.100.0/24");
    let firsthop = vm.redirect(&format!("--upstream {} {rules}", squid.url()));

    for url in [HTTP_ORIGIN, HTTPS_ORIGIN] {
        let fetch = |address: &str| {
            curl(lab, &vm.container, url).args(["--connect-to", &format!("::{address}:")]).run()
        };
        assert_eq!(fetch(WORKER_ROUTED_IP).stdout(), GREETING);
        fetch("198.51.100.7").failure();
    }

    for target in ["origin.web.example:80", "origin.web.example:443"] {
        firsthop.wait_for_event(|event| event["target"] == target && event["outcome"] == "blocked");
    }
    assert_eq!((cluster.requests().len(), origin.requests().len()), (2, 0));
    assert!(squid.finish().is_empty());
}

#[test]
fn doctor_notices_a_table_that_is_gone_or_empty() {
    let vm = Vm::new();
    let _firsthop = vm.redirect("--upstream direct");
    assert_eq!(vm.finding("daemon.table", &[])["severity"], "ok");

    for flush in ["flush table inet firsthop", "flush ruleset"] {
        vm.nft(flush);
        let finding = vm.finding("daemon.table", &[]);
        assert_eq!(finding["severity"], "error");
        assert!(finding["fix"].to_string().contains("reload"), "{finding}");
    }
}

#[test]
fn doctor_notices_that_the_pods_address_is_gone() {
    let vm = Vm::new();
    vm.lab.node.ip("address add 169.254.31.28/32 dev lo");
    let _firsthop = vm.redirect("--upstream direct --pods");
    assert!(vm.finding("daemon.pods-address", &[]).is_null());

    vm.lab.node.ip("address del 169.254.31.28/32 dev lo\nroute del default");
    assert_eq!(vm.finding("daemon.pods-address", &[])["severity"], "error");
}

#[test]
fn doctor_makes_no_direct_attempt_that_would_be_redirected() {
    let vm = Vm::new();
    let (_origin, squid) = (vm.lab.origin(), vm.lab.squid().start());
    let _firsthop = vm.redirect(&format!("--upstream {}", squid.url()));
    let said = || vm.finding("target.other-route", &[HTTP_ORIGIN])["message"].to_string();

    assert!(said().contains("not tried directly"));
    vm.nft("flush ruleset");
    assert!(said().contains("directly instead"));
}

#[test]
fn straight_connection_is_refused() {
    let vm = Vm::new();
    let _firsthop = vm.redirect("--upstream direct");

    for address in ["127.0.0.1", "[::1]", NODE_IP] {
        let url = format!("http://{address}:3129/");
        let said = curl(&vm.lab, &vm.lab.node, &url).run().failure();
        assert!(said.contains("508") && said.contains("straight"), "{said}");
    }
}

#[test]
fn client_hello_split_over_packets_and_records_still_names_its_server() {
    let vm = Vm::new();
    let (_origin, squid) = (vm.lab.origin(), vm.lab.squid().start());
    let _firsthop = vm.redirect(&format!("--upstream {}", squid.url()));
    let roots = rustls::RootCertStore::empty();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let builder = rustls::ClientConfig::builder_with_provider(provider);
    let builder = builder.with_safe_default_protocol_versions().unwrap();
    let mut config = builder.with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = (0..40).map(|n| vec![b'a' + n; 200]).collect();
    config.max_fragment_size = Some(700);
    let name = ORIGIN_NAME.try_into().unwrap();
    let mut client = rustls::ClientConnection::new(Arc::new(config), name).unwrap();
    let mut hello = Vec::new();
    while client.wants_write() {
        client.write_tls(&mut hello).unwrap();
    }
    assert!(hello.len() > 8_000 && u16::from_be_bytes([hello[3], hello[4]]) <= 700);

    // An address that squid cannot reach, so that only the name leads to the origin.
    let mut stream = vm.container.connect("198.51.100.7:443");
    stream.set_nodelay(true).unwrap();
    hello.chunks(333).for_each(|piece| stream.write_all(piece).unwrap());
    let mut answer = [0; 1];
    stream.read_exact(&mut answer).unwrap();
    drop(stream);

    const HANDSHAKE: u8 = 22;
    assert_eq!(answer, [HANDSHAKE]);
    squid.wait_for_access(|access| access.target == "origin.web.example:443");
}

struct Vm {
    lab: Lab,
    container: Host,
}

impl Vm {
    fn new() -> Self {
        let lab = Lab::new();
        let container = lab.host("container");
        for host in [&lab.node, &lab.worker, &lab.corp, &container] {
            // An address must be usable at once.
            host.enter(|| sysctl("ipv6/conf/default/accept_dad", "0"));
        }
        lab.node
            .enter(|| ["ipv4/ip_forward", "ipv6/conf/all/forwarding"].map(|it| sysctl(it, "1")));
        lab.node.link("172.17.0.1/32", &container, &format!("{CONTAINER_IP}/16"));
        lab.node.ip(&format!(
            "link add docker0 up type bridge\naddress flush dev to-container\n\
             link set to-container master docker0\naddress add 172.17.0.1/16 dev docker0\n\
             address add fd00:17::1/64 dev docker0 nodad\n\
             address add fd00:1::1/64 dev to-worker nodad\n\
             address add fd00:50::2/64 dev to-corp nodad\n\
             route add default via {CORP_IP}\nroute add ::/0 via fd00:50::1"
        ));
        lab.worker.ip(&format!("address add {WORKER_IPV6}/64 dev to-node nodad"));
        lab.corp.ip("address add fd00:50::1/64 dev to-node nodad");
        container.ip("address add fd00:17::2/64 dev to-node nodad\n\
             route add default via 172.17.0.1\nroute add ::/0 via fd00:17::1");
        for host in [&lab.node, &container] {
            [ORIGIN_IP, ORIGIN_IPV6].iter().for_each(|ip| host.add_name(ORIGIN_NAME, ip));
        }
        Self { lab, container }
    }

    /// The daemon and the table that `setup --transparent` writes, without a service manager.
    /// Everything runs as one user here, so the table spares the node's programs along with
    /// the daemon, and only the container is redirected.
    fn redirect(&self, flags: &str) -> Firsthop {
        let node = &self.lab.node;
        fs::create_dir(node.path("root")).unwrap();
        let firsthop = |command| node.firsthop().args([command, "--root", "root"]);
        firsthop("setup")
            .args(flags.split(' '))
            .args(["--no-probe", "--transparent"])
            .run()
            .stdout();
        self.load_table(0);
        Firsthop::start(firsthop("run"))
    }

    fn load_table(&self, daemon_user: u32) {
        let table = fs::read_to_string(self.lab.node.path("root/etc/firsthop/transparent.nft"));
        self.nft(&format!("define daemon = {daemon_user}\n{}", table.unwrap()));
    }

    /// What doctor says under `id`, or null.
    fn finding(&self, id: &str, targets: &[&str]) -> serde_json::Value {
        let doctor = self.lab.node.firsthop().args(["doctor", "--json", "--root", "root"]);
        let said = doctor.args(targets).run();
        let report: serde_json::Value = serde_json::from_str(&said.stdout).unwrap();
        let mut findings = report["findings"].as_array().unwrap().iter();
        findings.find(|finding| finding["id"] == id).cloned().unwrap_or_default()
    }

    fn nft(&self, script: &str) {
        self.lab.node.program("nft").args(["-f", "-"]).stdin(script).run().stdout();
    }
}

/// curl with no proxy variable.
fn curl(lab: &Lab, host: &Host, url: &str) -> Program {
    let flags = ["--silent", "--show-error", "--fail-with-body", "--cacert", &lab.web_ca.path];
    host.program("curl").args(flags).args(["--globoff", url])
}

/// Says `text` to the first client, without waiting for it to speak.
fn serve_once(host: &Host, address: &str, text: &'static str) -> thread::JoinHandle<()> {
    let listener = host.enter(|| TcpListener::bind(address)).unwrap();
    thread::spawn(move || {
        let mut stream = listener.accept().unwrap().0;
        stream.write_all(text.as_bytes()).unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
        _ = stream.read_to_end(&mut Vec::new());
    })
}

/// For the network that this thread is in.
fn sysctl(name: &str, value: &str) {
    fs::write(format!("/proc/sys/net/{name}"), value).unwrap();
}
