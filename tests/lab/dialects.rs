//! Real clients that speak older or looser dialects, behind a squid that is particular.

use crate::support::*;

#[test]
fn curl_and_python_get_through_a_squid_that_wants_a_user_agent_and_a_token() {
    let lab = Lab::new();
    let (origin, worker) = (lab.origin(), Origin::http(&lab.worker, 80));
    lab.corp.ip("address add fd00:43::2/64 dev to-internet nodad");
    lab.internet.ip("address add fd00:43::1/64 dev to-corp nodad");
    lab.internet.write("ftp/a.txt", "a file by FTP\n");
    let python = |host: &Host| host.program("/usr/bin/python3");
    let ftp =
        python(&lab.internet).args("-m pyftpdlib -p 21 -d ftp -u ann -P pw".split(' ')).spawn();
    let web =
        python(&lab.internet).args("-m http.server -b fd00:43::1 -d ftp 8080".split(' ')).spawn();
    ftp.wait_for_port(21);
    web.wait_for_port(8080);
    let squid = lab.squid().config(
        "acl agent browser .
         acl token req_header X-Token ^open-sesame$
         http_access deny !agent
         http_access deny !token",
    );
    let squid = squid.start();
    let config = format!("[[upstream]]\nurl = '{}'\nheaders.X-Token = 'open-sesame'", squid.url());
    let firsthop = lab.firsthop(["--config", &lab.node.write("config.toml", config)]);
    let fetch = |scheme, url: &str| lab.curl(&firsthop.url().replace("http", scheme), url);

    for scheme in ["http", "socks4a", "socks5h"] {
        assert_eq!(fetch(scheme, HTTPS_ORIGIN).run().stdout(), GREETING, "{scheme}");
    }
    assert_eq!(fetch("socks4", &format!("http://{ORIGIN_IP}/")).run().stdout(), GREETING);
    let file = fetch("http", &format!("ftp://ann:pw@{ORIGIN_NAME}/a.txt;type=i"));
    assert_eq!(file.run().stdout(), "a file by FTP\n");

    let script = "import http.client as h; c = h.HTTPConnection('127.0.0.1', 3128)\n\
        c.set_tunnel('fd00:43::1', 8080); c.request('GET', '/a.txt')\n\
        print(c.getresponse().read().decode(), end='')";
    assert_eq!(python(&lab.node).args(["-c", script]).run().stdout(), "a file by FTP\n");

    for (address, server, host) in
        [(WORKER_IP, &worker, "app.corp.example"), (ORIGIN_IP, &origin, ORIGIN_IP)]
    {
        let curl = fetch("http", &format!("http://{address}/ping"));
        curl.args(["--header", "Host: app.corp.example"]).run().stdout();
        assert_eq!(server.requests().pop().unwrap().headers["host"], host);
    }
}
