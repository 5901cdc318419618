//! What firsthop says about a login is true, and never holds the credentials.

use super::*;

#[test]
fn status_shows_that_logins_are_rejected_until_one_works() {
    let corp = Corp::offering(&["Basic"]);
    corp.state().password = "another";
    let proxy = observed(&corp, ANN).start();
    proxy.connect(OUTSIDE).assert_failure(502, &["rejected"]);

    let (text, json) = (proxy.run(&["status"]), proxy.run(&["status", "--json"]).json());
    assert_mentions(text.success(), &["logins fail", "rejected the credentials of `ann`"]);
    assert!(!text.stdout.contains("no fault seen"), "{}", text.stdout);
    assert_mentions(json["upstreams"][0]["login_fault"].as_str().unwrap(), &["rejected"]);
    assert_eq!(json["upstreams"][0]["down"], false);

    corp.state().password = "right";
    proxy.reload();
    proxy.tunnel(OUTSIDE);
    assert_mentions(proxy.run(&["status"]).success(), &["no fault seen"]);
}

#[test]
fn credentials_that_the_parent_repeats_are_shown_nowhere() {
    const PASSWORD: &str = "hunter2x";
    let token = basic("ann", PASSWORD)[6..].to_owned();
    let heads = [
        format!("400 Bad field Basic {token}"),
        format!("403 Got {}...", &token[..12]),
        format!("403 No access for ann:{PASSWORD}"),
        format!("302 Found\r\nLocation: http://portal.example/{token}"),
        format!("407 Who\r\nProxy-Authenticate: {token}"),
        format!("503 Sorry\r\nServer: {token}\r\nX-Squid-Error: ERR Basic {token}"),
    ];
    for head in heads {
        let parent = Parent::answering(format!("HTTP/1.1 {head}\r\nContent-Length: 0\r\n\r\n"));
        let keys = format!("username = 'ann'\npassword = '{PASSWORD}'\nauth = 'basic'");
        let mut proxy = observed(&parent, &keys)
            .flag("--bypass", "<-loopback>")
            .file("root/etc/hostname", "")
            .start();

        let refusal = proxy.connect(OUTSIDE);
        proxy.record(OUTSIDE);
        let status = proxy.run(&["status", "--json"]).stdout;
        let page = format!("http://{}/", closed_port());
        let doctor = proxy.run(&["doctor", "--root", "root", &page]).stdout;

        assert_mentions(&doctor, &[&parent.url()]);
        let said = [refusal.line.clone(), refusal.text(), status, doctor, proxy.stop()].concat();
        assert!(!said.contains(&token[..12]) && !said.contains(PASSWORD), "{head}: {said}");
    }
}

#[test]
fn head_of_a_plain_response_does_not_pass_our_credentials_to_the_client() {
    let field = basic("ann", "right");
    let head = format!("400 Bad {field}\r\nX-Got: {field}\r\nX-Rule: 7\r\nContent-Length: 0");
    let parent = Parent::answering(format!("HTTP/1.1 {head}\r\n\r\n"));

    let reply = through(&parent, &format!("{ANN}\nauth = 'basic'")).get(PAGE);

    assert_eq!((&*reply.reason, reply.field("x-rule")), ("Bad Request", Some("7")));
    assert_mentions(reply.field("x-got").unwrap(), &["hidden"]);
}

#[test]
fn reason_that_holds_no_secret_is_quoted() {
    let parent = Parent::answering("HTTP/1.1 403 Blocked for ann by rule 7\r\n\r\n");

    let proxy = through(&parent, &format!("{ANN}\nauth = 'basic'"));

    proxy.connect(OUTSIDE).assert_failure(403, &["Blocked for ann by rule 7"]);
}
