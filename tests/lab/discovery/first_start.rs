//! A first start, with nothing stored, while the API or DNS is slow. Both are stand-ins.

use std::io::{BufRead as _, BufReader, Write as _};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use super::*;

/// Serves the worker's port 6443, and takes `delay` over each list. Its one Node has
/// [`WORKER_ROUTED_IP`], and pods in 10.2.1.0/24.
fn start_api(lab: &Lab, delay: Duration) {
    let node = json!({
        "metadata": {"name": "worker"},
        "spec": {"podCIDR": "10.2.1.0/24"},
        "status": {"addresses": [{"type": "InternalIP", "address": WORKER_ROUTED_IP}]},
    });
    let list = json!({"metadata": {"resourceVersion": "1"}, "items": [node]}).to_string();
    let serve = move |mut stream: &TcpStream| {
        let mut lines = BufReader::new(stream).lines().map_while(Result::ok);
        while let Some(request) = lines.next() {
            lines.find(String::is_empty);
            _ = if request.contains("watch=true") {
                write!(stream, "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
            } else if request.contains("/nodes") {
                thread::sleep(delay);
                write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{list}", list.len())
            } else {
                write!(stream, "HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
            };
        }
    };
    let listener = lab.worker.enter(|| TcpListener::bind("0.0.0.0:6443")).unwrap();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let serve = serve.clone();
            thread::spawn(move || serve(&stream));
        }
    });
}

/// Ignores every query until the flag is set, and then gives [`WORKER_ROUTED_IP`] for any name.
fn start_dns(lab: &Lab) -> Arc<AtomicBool> {
    lab.node.write("resolv.conf", "nameserver 127.0.0.1\noptions timeout:2 attempts:1\n");
    let socket = lab.node.enter(|| UdpSocket::bind("127.0.0.1:53")).unwrap();
    let answers = Arc::new(AtomicBool::new(false));
    let switch = answers.clone();
    thread::spawn(move || {
        let mut buffer = [0; 512];
        while let Ok((length, client)) = socket.recv_from(&mut buffer) {
            let mut reply = buffer[..length].to_vec();
            reply[2..4].copy_from_slice(&[0x81, 0x80]);
            if reply.ends_with(&[0, 1, 0, 1]) {
                reply[7] = 1;
                reply.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4]);
                reply.extend(WORKER_ROUTED_IP.parse::<Ipv4Addr>().unwrap().octets());
            }
            if answers.load(Relaxed) {
                _ = socket.send_to(&reply, client);
            }
        }
    });
    switch
}

fn flags(lab: &Lab, squid: &Squid, server: &str) -> Vec<String> {
    let kubeconfig = json!({
        "contexts": [{"name": "a", "context": {"cluster": "a"}}],
        "clusters": [{"name": "a", "cluster": {"server": format!("http://{server}:6443")}}],
    });
    lab.node.write("root/etc/hostname", "");
    vec![
        format!("--upstream={}", squid.url()),
        format!("--root={}", lab.node.path("root")),
        format!("--kubeconfig={}", lab.node.write("kubeconfig", kubeconfig.to_string())),
    ]
}

#[test]
fn nodes_and_pods_wait_for_the_first_list_here_or_in_firsthop_discover() {
    for is_published in [false, true] {
        let lab = Lab::new();
        let (_origin, squid) = (Origin::http(&lab.worker, 80), lab.squid().start());
        lab.worker.ip("address add 10.2.1.7/32 dev lo");
        start_api(&lab, Duration::from_millis(700));
        let mut flags = flags(&lab, &squid, WORKER_IP);
        let _publisher = is_published.then(|| {
            let publisher = Firsthop::start(lab.node.firsthop().arg("discover").args(&flags));
            flags.pop();
            publisher
        });
        let firsthop = lab.firsthop(flags);

        let curls = [WORKER_ROUTED_IP, "10.2.1.7"]
            .map(|address| lab.curl(&firsthop.url(), &format!("http://{address}/")).spawn());
        assert_eq!(curls.map(|curl| curl.wait().stdout()), [GREETING; 2]);
        assert!(squid.finish().is_empty());
    }
}

#[test]
fn api_server_never_goes_upstream_for_want_of_an_answer_from_dns() {
    let lab = Lab::new();
    let (_origin, squid) = (Origin::http(&lab.worker, 80), lab.squid().start());
    start_api(&lab, Duration::ZERO);
    let dns_answers = start_dns(&lab);
    let firsthop = lab.firsthop(flags(&lab, &squid, "api.other.example"));
    firsthop.wait_for_log("cannot reach the API");

    dns_answers.store(true, Relaxed);
    let curl = || lab.curl(&firsthop.url(), "http://api.other.example/").run();
    wait_until("a client reaches the server", || curl().status.success());
    wait_until("the server has a rule, and is asked", || {
        ["api.other.example", "Node worker"].iter().all(|it| stored(&lab).contains(it))
    });
    let seen: Vec<_> = squid.finish().into_iter().map(|access| access.target).collect();
    assert_eq!(seen, [""; 0]);
}

#[test]
fn discovery_waits_for_dns_under_no_resolve_too() {
    let lab = Lab::new();
    let squid = lab.squid().start();
    start_api(&lab, Duration::ZERO);
    let dns_answers = start_dns(&lab);
    let mut flags = flags(&lab, &squid, "api.other.example");
    flags.push("--no-resolve".into());
    let firsthop = lab.firsthop(flags);
    firsthop.wait_for_log("cannot reach the API");

    dns_answers.store(true, Relaxed);
    wait_until("the server is asked", || stored(&lab).contains("Node worker"));
    let seen: Vec<_> = squid.finish().into_iter().map(|access| access.target).collect();
    assert_eq!(seen, [""; 0]);
}
