//! What is known of a login outlives a reload, and a client that gives up does not spoil it.

use std::io;

use super::*;

const HANGS: &str = "hangs.example:443";

/// Wants Basic, and says nothing about `hangs.example` to a client that has logged in.
fn parent_with_a_hung_site() -> Parent {
    Parent::scripted(|mut wire| {
        while let Some(request) = wire.request() {
            if request.field("proxy-authorization") != Some(&basic("ann", "right")) {
                wire.challenge(&["Basic realm=corp"]);
            } else if request.target.contains("hangs") {
                return drop(io::copy(&mut wire, &mut io::sink()));
            } else {
                return wire.grant(request);
            }
        }
    })
}

fn logins(parent: &Parent) -> usize {
    parent.requests().iter().filter(|it| it.field("proxy-authorization").is_some()).count()
}

/// Resets three requests in a row, each once the parent has its login.
fn give_up_three_times(proxy: &Proxy, parent: &Parent, ask: fn(&mut Wire)) {
    for _ in 0..3 {
        let (mut client, before) = (proxy.dial(), logins(parent));
        ask(&mut client);
        eventually("the login arrives", || logins(parent) > before);
        client.reset();
    }
}

#[test]
fn login_that_works_outlives_a_reload() {
    let (listed, scripted) = (Corp::offering(&["Basic"]), Corp::offering(&["Basic"]));
    let script = format!("function FindProxyForURL() {{ return 'PROXY {}' }}", scripted.address());
    let by_script = configured(&format!("pac = 'a.pac'\n[pac_credentials]\n{ANN}"));
    for (corp, proxy) in
        [(&listed, through(&listed, ANN)), (&scripted, by_script.file("a.pac", script).start())]
    {
        proxy.tunnel(OUTSIDE);

        proxy.reload();
        proxy.reload();
        proxy.tunnel(OUTSIDE);

        assert_eq!(corp.schemes(), ["-", "Basic", "Basic"]);
    }
}

#[test]
fn reload_takes_up_new_credentials_though_the_old_ones_work() {
    let parent = Parent::accepting();
    let keys = |user| format!("username = '{user}'\npassword_file = 'pw'\nauth = 'basic'");
    let proxy = configured(&entry(&parent, &keys("ann"))).file("pw", "old").start();
    proxy.tunnel(OUTSIDE);

    for (user, password) in [("ann", "new"), ("bob", "new")] {
        proxy.write("pw", password);
        proxy.write("config.toml", entry(&parent, &keys(user)));
        proxy.reload();
        proxy.tunnel(OUTSIDE);

        let request = parent.requests().pop().unwrap();
        assert_eq!(request.field("proxy-authorization"), Some(&*basic(user, password)));
    }
}

#[test]
fn client_that_gives_up_after_a_reload_shuts_nobody_out() {
    let parent = parent_with_a_hung_site();
    let proxy = through(&parent, ANN);
    proxy.tunnel(OUTSIDE);
    proxy.reload();

    give_up_three_times(&proxy, &parent, |client| client.send_connect(HANGS, &[]));

    proxy.tunnel(OUTSIDE).assert_echoes();
}

#[test]
fn client_that_gives_up_on_the_first_logins_shuts_nobody_out() {
    let asks: [fn(&mut Wire); 2] = [
        |client| client.send_connect(HANGS, &[]),
        |client| client.send_head("GET", "http://hangs.example/", &[]),
    ];
    let shuts_nobody_out = |ask| {
        let parent = parent_with_a_hung_site();
        let proxy = through(&parent, ANN);

        give_up_three_times(&proxy, &parent, ask);

        proxy.tunnel(OUTSIDE).assert_echoes();
    };
    std::thread::scope(|scope| _ = asks.map(|ask| scope.spawn(move || shuts_nobody_out(ask))));
}

#[test]
fn rejection_counts_though_its_client_has_gone() {
    let parent = Parent::manual();
    let proxy = observed(&parent, &format!("{ANN}\nauth = 'basic'")).start();
    let client = proxy.ask_for_tunnel(Protocol::Connect, HANGS);
    let mut judge = parent.accept();
    judge.request().unwrap();
    client.reset();
    proxy.record(HANGS);

    judge.challenge(&["Basic realm=corp"]);

    eventually("it is noticed", || proxy.run(&["status"]).stdout.contains("rejected"));
    proxy.connect(OUTSIDE).assert_failure(502, &["rejected", "backing off"]);
    assert_eq!(logins(&parent), 1);
}
