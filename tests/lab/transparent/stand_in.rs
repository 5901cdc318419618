//! Transparent mode where DNS knows no outside name, and firsthop answers with stand-in addresses.
//!
//! The name server is a dnsmasq on `corp`. Only squid's hosts file has [`OUTSIDE`].

use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, UdpSocket};

use hickory_proto::op::ResponseCode::{self, NXDomain, NoError, Refused};
use hickory_proto::op::{Message, MessageType, OpCode, Query};
use hickory_proto::rr::RecordType::{self, A, AAAA, TXT};
use hickory_proto::rr::{Name, RData};

use super::{Vm, curl};
use crate::support::*;

const OUTSIDE: &str = "www.example.org";
const OUTSIDE_URL: &str = "https://www.example.org/";
const LISTENER: &str = "127.0.0.1:3153";

/// These boot systemd, which needs root.
mod service {
    use super::*;
    use crate::setup::service::{files, sh};

    /// Makes a repository, a Debian package and a wheel under `site`, and a key for ssh.
    const PUBLISH: &str = r#"
        git init -q work && cd work && echo cloned >file && git add file
        git -c user.name=a -c user.email=a@example.org commit -qm first && cd ..
        git clone -q --bare work site/repo && git -C site/repo update-server-info
        mkdir -p deb/DEBIAN lab-1.dist-info
        printf 'Package: lab\nVersion: 1\nArchitecture: all\nMaintainer: a\nDescription: a\n' >deb/DEBIAN/control
        dpkg-deb --build deb site/lab.deb && (cd site && dpkg-scanpackages . >Packages)
        printf 'Metadata-Version: 2.1\nName: lab\nVersion: 1\n' >lab-1.dist-info/METADATA
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\n' >lab-1.dist-info/WHEEL
        touch lab-1.dist-info/RECORD && echo 'print("installed")' >lab.py
        /usr/bin/python3 -m zipfile -c site/lab-1-py3-none-any.whl lab.py lab-1.dist-info
        ssh-keygen -q -t ed25519 -N '' -f key
        printf 'git:x:0:0::%s:/bin/sh\nsshd:x:65534:65534::/:/bin/false\n' "$PWD" >passwd
        mount --bind passwd /etc/passwd && mkdir /run/sshd
        cd site && find . -type f | cut -c2-"#;

    const JAVA: &str = "class Get { public static void main(String[] url) throws Exception {
        new java.net.URL(url[0]).openStream().transferTo(System.out); } }";

    #[test]
    fn one_setup_lets_every_tool_through_with_no_variable() {
        let office = Office::new();
        let Vm { lab, container } = &office.vm;
        let internet = &lab.internet;
        let pages = internet.program("sh").args(["-ec", PUBLISH]).run().stdout();
        for page in pages.lines().filter(|line| line.starts_with('/')) {
            office.origin.publish(page, fs::read(internet.path(&format!("site{page}"))).unwrap());
        }
        let httpd = internet.program("busybox").args(["httpd", "-f", "-p", "8080", "-h", "site"]);
        let key = internet.path("key");
        let sshd = internet.program(&unpacked("openssh-server/usr/sbin/sshd"));
        let sshd = sshd.args(["-De", "-f", "/dev/null", "-h", &key, "-o", "StrictModes no"]);
        let sshd = sshd.args(["-o", &format!("AuthorizedKeysFile {key}.pub")]);
        let servers = [(httpd.spawn(), 8080), (sshd.spawn(), 22)];
        servers.iter().for_each(|(server, port)| server.wait_for_port(*port));

        let machine = office.boot();
        machine.write("/tmp/key", 0o600, fs::read(key).unwrap());
        machine.write("/tmp/Get.java", 0o644, JAVA);
        machine.write("/etc/sudoers.d/dev", 0o440, "dev ALL=NOPASSWD: ALL\n");
        // The copy of /etc may hold the mirrors and proxies of the machine that runs the tests.
        let sources = format!("deb [trusted=yes] http://{OUTSIDE}:8080/ ./");
        sh(
            &machine,
            &format!(
                "rm -rf /etc/apt /etc/pip.conf /etc/gitconfig /etc/environment /etc/ssh
                 mkdir -p /etc/apt /var/lib/dpkg /var/lib/apt/lists /var/cache/apt/archives
                 echo '{sources}' >/etc/apt/sources.list; touch /var/lib/dpkg/status
                 useradd --no-log-init --home-dir /tmp dev; chown dev /tmp/key"
            ),
        );
        let as_dev = |script: &str| {
            let user = ["--reuid=dev", "--regid=dev", "--clear-groups", "env", "-i", "-C", "/tmp"];
            let shell = ["HOME=/tmp", "PATH=/usr/bin", "sh", "-ec", script];
            machine.program("setpriv").args(user).args(shell).run()
        };
        let get = &format!("curl -sS --cacert ca {OUTSIDE_URL}");
        assert!(as_dev(get).failure().contains("Could not resolve host"));

        sh(&machine, &office.setup());

        let ssh = "ssh -i /tmp/key -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null";
        let clone = |options: &str, url: &str| {
            format!("rm -rf repo; git -c '{options}' clone -q {url}; cat repo/file")
        };
        for (script, said) in [
            (get.clone(), GREETING),
            (format!("curl -sS http://{OUTSIDE}/"), GREETING),
            (clone("http.sslCAInfo=/tmp/ca", &format!("{OUTSIDE_URL}repo")), "cloned\n"),
            (clone(&format!("core.sshCommand={ssh}"), &format!("git@{OUTSIDE}:site/repo")), "cloned\n"),
            (
                "sudo apt-get update >&2; sudo apt-get download lab >&2; dpkg-deb -f lab_1_all.deb Package".into(),
                "lab\n",
            ),
            (
                format!(
                    "python3 -m pip install -q --disable-pip-version-check --cert ca --target pip \
                     {OUTSIDE_URL}lab-1-py3-none-any.whl; python3 pip/lab.py"
                ),
                "installed\n",
            ),
            (
                format!(
                    "NODE_EXTRA_CA_CERTS=ca node -e \
                     'fetch(\"{OUTSIDE_URL}\").then(it => it.text()).then(it => process.stdout.write(it))'"
                ),
                GREETING,
            ),
            (
                format!(
                    "keytool -importcert -noprompt -file ca -keystore roots -storepass secret
                     java -Djavax.net.ssl.trustStore=roots -Djavax.net.ssl.trustStorePassword=secret \
                     Get.java {OUTSIDE_URL}"
                ),
                GREETING,
            ),
        ] {
            assert_eq!(as_dev(&script).stdout(), said, "{script}");
        }
        assert_eq!(curl(lab, container, OUTSIDE_URL).run().stdout(), GREETING);
        assert_eq!(doctor(&machine), "ok");

        let targets: Vec<_> = office.squid.finish().into_iter().map(|it| it.target).collect();
        for wanted in [":22", ":443", ":8080/./lab.deb"] {
            assert!(
                targets.iter().any(|it| it.ends_with(&format!("{OUTSIDE}{wanted}"))),
                "{targets:?}"
            );
        }
        assert!(targets.iter().all(|target| !target.contains("198.1")), "{targets:?}");
    }

    #[test]
    fn systemd_resolved_is_served_and_is_itself_again_once_firsthop_has_gone() {
        let office = Office::new();
        let machine = office.boot();
        let unit = format!(
            "[Service]\nType=notify\nExecStart={}\n",
            unpacked("systemd-resolved/lib/systemd/systemd-resolved")
        );
        machine.write("/etc/systemd/system/resolved.service", 0o644, unit);
        machine.write("/etc/systemd/resolved.conf", 0o644, format!("[Resolve]\nDNS={CORP_IP}\n"));
        sh(
            &machine,
            &format!(
                "useradd --system --no-log-init systemd-resolve; cp -r {}/. /usr/lib
                 ln -sf /run/systemd/resolve/stub-resolv.conf /etc/resolv.conf
                 sed -i 's/files dns/files resolve [!UNAVAIL=return] dns/' /etc/nsswitch.conf
                 systemctl daemon-reload; systemctl start resolved",
                unpacked("libnss-resolve/usr/lib")
            ),
        );
        let before = files(&machine);
        let address = |name| {
            let said = machine.program("getent").args(["ahostsv4", name]).run().stdout;
            said.split(' ').next().unwrap().parse::<Ipv4Addr>().ok()
        };
        let assert_own_dns = || {
            assert_eq!(address("wiki.example.com"), WORKER_IP.parse().ok());
            assert_eq!(address(OUTSIDE), None);
        };
        assert_own_dns();
        assert!(sh(&machine, "getent -s resolve hosts wiki.example.com").contains(WORKER_IP));

        sh(&machine, &format!("{} --no-probe", office.setup()));
        assert_eq!(doctor(&machine), "warning");
        sh(&machine, &office.setup());

        assert_eq!(sh(&machine, &format!("curl -sS --cacert /tmp/ca {OUTSIDE_URL}")), GREETING);
        let Vm { lab, container } = &office.vm;
        assert_eq!(curl(lab, container, OUTSIDE_URL).run().stdout(), GREETING);
        assert_eq!(address("wiki.example.com"), WORKER_IP.parse().ok());
        let stand_in = address(OUTSIDE).unwrap();
        assert!(sh(&machine, &office.setup()).contains("Nothing to change"));

        machine.systemctl("stop firsthop.socket firsthop");
        assert_own_dns();
        machine.systemctl("start firsthop");
        assert_eq!(address(OUTSIDE), Some(stand_in));

        // It dies, and cannot start again.
        machine.write("/etc/firsthop/config.toml", 0o644, "nonsense");
        machine.systemctl("kill --signal KILL --kill-who main firsthop");
        wait_until("the end of the table", || sh(&machine, "nft list ruleset").is_empty());
        assert_own_dns();

        sh(&machine, "rm /etc/firsthop/config.toml; firsthop setup --undo");
        assert_eq!(files(&machine), before);
    }

    impl Office {
        fn boot(&self) -> Systemd {
            let machine = Systemd::boot(&self.vm.lab.node);
            machine.write("/tmp/ca", 0o644, fs::read(&self.vm.lab.web_ca.path).unwrap());
            machine
        }

        fn setup(&self) -> String {
            format!("firsthop setup --upstream {} --transparent", self.squid.url())
        }
    }

    /// The severity of `daemon.dns`.
    fn doctor(machine: &Systemd) -> String {
        let said = machine.program("firsthop").args(["doctor", "--json"]).run().stdout;
        let report: serde_json::Value = serde_json::from_str(&said).unwrap();
        let finding =
            report["findings"].as_array().unwrap().iter().find(|it| it["id"] == "daemon.dns");
        finding.unwrap()["severity"].as_str().unwrap().into()
    }
}

#[test]
fn only_a_name_that_would_go_upstream_and_has_no_address_gets_a_stand_in() {
    let office = Office::new();
    let node = &office.vm.lab.node;
    node.write("resolv.conf", format!("nameserver {CORP_IP}\nsearch corp.example.net\n"));
    let script = format!(
        "function FindProxyForURL(url, host) {{
             return host == 'by-script.example.org' ? 'DIRECT' : 'PROXY {PROXY_NAME}:3128';
         }}"
    );
    let script = node.write("proxy.pac", script);
    let rules = "--bypass direct.example.org,10.2.0.0/16 --block blocked.example.org";
    let _firsthop = office.firsthop(&format!("--pac {script} {rules}"));

    for name in [OUTSIDE, "WWW.Example.COM", "refused.example.org", "silent.example.org"] {
        assert!(is_stand_in(office.address(name)), "{name}");
        assert_eq!(outcome(&ask(node, LISTENER, name, AAAA)), (NoError, None), "{name}");
    }
    assert_eq!(office.address("wiki.example.com").to_string(), WORKER_IP);
    assert_eq!(ask(node, LISTENER, OUTSIDE, TXT).metadata.response_code, NXDomain);
    // Its neighbours are presumed internal once a connection has shown that it goes direct.
    office.vm.lab.curl("127.0.0.1:3128", "http://git.inside.example.com:1/").run().failure();
    for name in [
        "direct.example.org",
        "by-script.example.org",
        "blocked.example.org",
        "other.inside.example.com",
        "www.example.org.corp.example.net",
        "db.prod",
        "printer.lan",
        "printer",
        "1.0.18.198.in-addr.arpa",
    ] {
        assert_eq!(outcome(&ask(node, LISTENER, name, A)), (NXDomain, None), "{name}");
    }
}

#[test]
fn name_keeps_its_address_and_its_sockets_through_a_reload_an_upgrade_and_a_crash() {
    let office = Office::new();
    let node = &office.vm.lab.node;
    let mut given = Vec::new();
    let mut assert_serves = |name: &'static str| {
        let new = office.address(name);
        assert!(is_stand_in(new) && given.iter().all(|&(_, old)| old != new));
        given.push((name, new));
        for &(name, address) in &given {
            assert_eq!(office.address(name), address);
            assert_eq!(outcome(&ask_over_tcp(node, name, A)), (NoError, Some(address)));
        }
    };
    let first = office.firsthop("");
    assert_serves("a.example.org");
    first.signal(Signal::KILL);
    first.wait();

    let second = office.firsthop("");
    assert_serves("b.example.org");
    second.reload();
    assert_serves("c.example.org");
    second.signal(Signal::USR2);
    second.wait().stdout();
    assert_serves("d.example.org");
}

#[test]
fn stand_in_address_matches_no_rule_and_never_reaches_the_upstream() {
    let office = Office::new();
    let lab = &office.vm.lab;
    let firsthop = office.firsthop("--block 198.18.0.0/15");
    let address = office.address(OUTSIDE);
    let unknown = Ipv4Addr::from_bits(address.to_bits() ^ 0x100);

    for (proxy, flag) in [("http", "--silent"), ("http", "--proxytunnel"), ("socks5", "--silent")] {
        let proxy = format!("{proxy}://{}", firsthop.address());
        let fetch = |address| lab.curl(&proxy, &format!("http://{address}/")).arg(flag).run();
        assert_eq!(fetch(address).stdout(), GREETING);
        fetch(unknown).failure();
    }

    assert_eq!(office.origin.requests()[0].headers["host"], OUTSIDE);
    let mut targets: Vec<_> = office.squid.finish().into_iter().map(|it| it.target).collect();
    targets.sort();
    assert_eq!(targets, ["http://www.example.org/", "www.example.org:80", "www.example.org:80"]);
}

#[test]
fn firsthop_takes_no_stand_in_for_an_address_even_when_resolv_conf_names_it() {
    let office = Office::new();
    let lab = &office.vm.lab;
    lab.node.write("resolv.conf", format!("nameserver 127.0.0.1\nnameserver {CORP_IP}\n"));
    let firsthop = office.firsthop("--dns 127.0.0.1:53 --block 198.18.0.0/15");

    assert!(is_stand_in(office.address(OUTSIDE)));
    assert_eq!(office.address("wiki.example.com").to_string(), WORKER_IP);
    firsthop.signal(Signal::KILL);
    firsthop.wait();

    // This one has the stand-in ready when its own lookup asks for it.
    let firsthop = office.firsthop("--dns 127.0.0.1:53 --block 198.18.0.0/15");
    assert_eq!(lab.curl(&firsthop.url(), OUTSIDE_URL).run().stdout(), GREETING);
}

#[test]
fn listener_is_no_open_resolver_and_outlives_nonsense() {
    let office = Office::new();
    let Vm { lab, container } = &office.vm;
    let _firsthop = office.firsthop("--dns [::]:5353 --allow 172.17.0.0/16");
    let socket = lab.node.enter(|| UdpSocket::bind("127.0.0.1:0")).unwrap();
    for nonsense in [&[][..], &[0xc0; 12], &[0xff; 9000]] {
        socket.send_to(nonsense, LISTENER).unwrap();
    }

    // The answer has to come from this address, and not from the one on the container's bridge.
    let server = format!("{NODE_IP}:5353");
    assert!(outcome(&ask(container, &server, OUTSIDE, A)).1.is_some_and(is_stand_in));
    for name in [OUTSIDE, "wiki.example.com"] {
        assert_eq!(outcome(&ask(&lab.worker, &server, name, A)), (Refused, None));
    }
    assert!(is_stand_in(office.address(OUTSIDE)));
}

#[test]
fn container_is_answered_whichever_server_it_asks() {
    let office = Office::new();
    let Vm { lab, container } = &office.vm;
    let _firsthop = office.vm.redirect(&format!("--upstream {} --dns", office.squid.url()));

    for server in [CORP_IP, "198.51.100.53", "10.9.9.9", "2001:db8::53"] {
        container.write("resolv.conf", format!("nameserver {server}\n"));
        assert_eq!(curl(lab, container, OUTSIDE_URL).run().stdout(), GREETING, "{server}");
    }
    let table = fs::read_to_string(lab.node.path("root/etc/firsthop/transparent.nft")).unwrap();
    assert!(!table.contains("fib"));
}

#[test]
fn answer_that_is_too_long_for_udp_comes_whole_over_tcp() {
    let office = Office::new();
    let (node, _firsthop) = (&office.vm.lab.node, office.firsthop(""));

    assert!(ask(node, LISTENER, "long.example.com", TXT).metadata.truncation);
    let whole = ask_over_tcp(node, "long.example.com", TXT);
    assert_eq!(whole.answers[0].data.to_string().matches('x').count(), 750);
}

#[test]
fn setup_refuses_a_dns_listener_that_could_not_serve() {
    let node = Lab::new().node;
    fs::create_dir(node.path("root")).unwrap();
    for (flags, why) in [
        ("--dns", "needs --transparent"),
        ("--transparent --dns [::]:53", "below 1024"),
        ("--transparent --dns 127.0.0.1:3153", "containers could not reach"),
    ] {
        let flags = format!("setup --root root --upstream direct --no-probe {flags}");
        let said = node.firsthop().args(flags.split(' ')).run().failure();
        assert!(said.contains(why), "{said}");
    }
}

struct Office {
    squid: Squid,
    origin: Origin,
    _dnsmasq: Process,
    vm: Vm,
}

impl Office {
    fn new() -> Self {
        let vm = Vm::new();
        let lab = &vm.lab;
        for host in [&lab.node, &vm.container] {
            host.write("resolv.conf", format!("nameserver {CORP_IP}\n"));
        }
        // The second is what setup probes.
        [OUTSIDE, "example.com"].iter().for_each(|name| lab.corp.add_name(name, ORIGIN_IP));
        let dnsmasq = lab.corp.program("dnsmasq").args([
            "--no-daemon",
            "--conf-file=/dev/null",
            "--no-hosts",
            "--no-resolv",
            "--bind-interfaces",
            &format!("--listen-address={CORP_IP}"),
            "--local=/#/",
            "--server=/refused.example.org/#",
            &format!("--server=/silent.example.org/{ORIGIN_IP}"),
            &format!("--host-record=wiki.example.com,db.prod.corp.example.net,{WORKER_IP}"),
            &format!("--host-record=git.inside.example.com,{WORKER_ROUTED_IP}"),
            &format!("--txt-record=long.example.com,{0},{0},{0}", "x".repeat(250)),
        ]);
        let dnsmasq = dnsmasq.spawn();
        dnsmasq.wait_for_port(53);
        let identity = lab.web_ca.server(&[OUTSIDE]);
        let origin = Origin::http(&lab.internet, 80).with_https(&lab.internet, 443, &identity);
        Self { squid: lab.squid().start(), origin, _dnsmasq: dnsmasq, vm }
    }

    /// A daemon with a DNS listener at [`LISTENER`], and with no table.
    fn firsthop(&self, flags: &str) -> Firsthop {
        let flags = format!("--upstream {} --dns {LISTENER} {flags}", self.squid.url());
        self.vm.lab.firsthop(flags.split_whitespace())
    }

    #[track_caller]
    fn address(&self, name: &str) -> Ipv4Addr {
        let answer = ask(&self.vm.lab.node, LISTENER, name, A);
        outcome(&answer).1.unwrap_or_else(|| panic!("no address for {name}: {answer:?}"))
    }
}

fn is_stand_in(address: Ipv4Addr) -> bool {
    matches!(address.octets(), [198, 18 | 19, ..])
}

fn query(name: &str, kind: RecordType) -> Vec<u8> {
    let mut query = Message::new(7, MessageType::Query, OpCode::Query);
    query.metadata.recursion_desired = true;
    let name = Name::from_ascii(format!("{name}.")).unwrap();
    query.add_query(Query::query(name, kind)).to_vec().unwrap()
}

fn ask(host: &Host, server: &str, name: &str, kind: RecordType) -> Message {
    let socket = host.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.connect(server).and_then(|()| socket.send(&query(name, kind))).unwrap();
    let mut answer = [0; 512];
    let length = socket.recv(&mut answer).unwrap();
    Message::from_vec(&answer[..length]).unwrap()
}

fn ask_over_tcp(host: &Host, name: &str, kind: RecordType) -> Message {
    let (mut stream, query) = (host.connect(LISTENER), query(name, kind));
    stream.write_all(&[&(query.len() as u16).to_be_bytes(), &query[..]].concat()).unwrap();
    let mut length = [0; 2];
    stream.read_exact(&mut length).unwrap();
    let mut answer = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut answer).unwrap();
    Message::from_vec(&answer).unwrap()
}

fn outcome(answer: &Message) -> (ResponseCode, Option<Ipv4Addr>) {
    let address = answer.answers.iter().find_map(|record| match record.data {
        RData::A(address) => Some(address.0),
        _ => None,
    });
    (answer.metadata.response_code, address)
}
