//! Files as people save them.

use crate::support::*;

/// `text`, which ends in a newline, as editors and shells write it.
fn savings(text: &str) -> Vec<(&'static str, Vec<u8>)> {
    let windows = text.replace('\n', "\r\n");
    let utf16 = |order: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{windows}").encode_utf16().flat_map(order).collect()
    };
    vec![
        ("clean", text.into()),
        ("no final newline", text.trim_end().into()),
        ("blank lines at the end", format!("{text} \n\n").into()),
        ("CRLF", windows.clone().into()),
        ("BOM", format!("\u{feff}{text}").into()),
        ("UTF-16LE", utf16(u16::to_le_bytes)),
        ("UTF-16BE", utf16(u16::to_be_bytes)),
    ]
}

#[test]
fn config_and_list_mean_the_same_however_they_are_saved() {
    let config = savings("block = ['bücher.example']\nbypass_files = ['list']\n");
    let list = savings("first.example\n# für später\nlast.example\n");

    for ((how, config), (_, list)) in config.into_iter().zip(list) {
        let builder = Proxy::builder().config(config).file("list", list);

        assert_eq!(builder.explain("xn--bcher-kva.example")["route"], "block", "{how}");
        assert_eq!(builder.explain("first.example")["rule"], "first.example", "{how}");
        assert_mentions(Line(builder.explain("last.example")).text("origin"), &["list:3"]);
    }
}

#[test]
fn white_space_separates_list_files_in_a_variable_but_not_in_a_flag() {
    let files = Proxy::builder().file("a", "a.example").file("b", "b.example");
    let files = files.file("a b", "both.example");

    for name in ["FIRSTHOP_BYPASS_FILE", "FIRSTHOP_BYPASS_FILES"] {
        for host in ["a.example", "b.example"] {
            assert_eq!(files.clone().env(name, "a b").explain(host)["rule"], host, "{name}");
        }
    }
    assert_eq!(files.flag("--bypass-file", "a b").explain("both.example")["rule"], "both.example");
}

#[test]
fn password_is_the_same_however_it_is_saved() {
    let parent = Parent::with_login("ann", " pä ss#");
    let config =
        format!("[[upstream]]\nurl = '{}'\nusername = 'ann'\npassword_file = 'pw'", parent.url());

    for (how, file) in savings(" pä ss#\n") {
        let proxy = Proxy::builder().config(&config).file("pw", file).start();

        assert_eq!(proxy.connect(OUTSIDE).status, 200, "{how}");
    }
}

/// systemd passes over the bytes of a comment, and ends a line at a carriage return.
#[test]
fn latin_1_comment_in_a_crlf_environment_file_hides_no_setting() {
    let unit = "[Service]\nEnvironmentFile=/etc/systemd/system/k3s.service.env\n\
                ExecStart=/usr/local/bin/k3s server\n";
    let variables = b"# B\xfcro\r\nK3S_CONFIG_FILE=/srv/k3s.yaml\r\n";
    let builder = Proxy::builder()
        .without("--no-discovery")
        .flag("--root", "root")
        .flag("--upstream", "http://127.0.0.1:1")
        .file("root/etc/systemd/system/k3s.service", unit)
        .file("root/etc/systemd/system/k3s.service.env", variables)
        .file("root/srv/k3s.yaml", "cluster-cidr: 10.52.0.0/16\n");

    assert_eq!(builder.explain("10.52.3.4")["rule"], "10.52.0.0/16");
}

#[test]
fn space_at_the_end_of_a_password_gets_a_warning() {
    let builder = Proxy::builder().config("[[client]]\nusername = 'ann'\npassword_file = 'pw'");
    assert_eq!(builder.clone().file("pw", "s3 cret\r\n").run(&["check"]).stderr, "");

    let checked = builder.file("pw", "s3cret \r\n").run(&["check"]);

    assert_eq!(checked.code, Some(0));
    assert_mentions(&checked.stderr, &["warning", "config.toml:3", "space"]);
}

#[test]
fn ca_is_the_same_however_it_is_saved() {
    let corp = Authority::new("corp");
    let parent = Parent::tls(corp.issue("127.0.0.1").server(), Wire::serve);
    let other = Authority::new("other").pem();
    let mut files = savings(&corp.pem());
    files.push(("DER", corp.der()));
    files.push(("DER with a newline", [&corp.der()[..], b"\r\n"].concat()));
    files.push(("two in DER", [Authority::new("other").der(), corp.der()].concat()));
    files.push((
        "bundle",
        format!("Bag Attributes\n{other}\nsubject=CN=corp\n{}", corp.pem()).into(),
    ));
    files.push(("joined by cat", format!("\u{feff}{other}\u{feff}{}", corp.pem()).into()));

    for (how, file) in files {
        let builder = Proxy::builder().upstream(&parent).flag("--upstream-ca", "ca");

        assert_eq!(builder.file("ca", file).start().connect(OUTSIDE).status, 200, "{how}");
    }
}

#[test]
fn certificate_and_key_are_the_same_however_they_are_saved() {
    let cluster = Authority::new("cluster");
    let identity = cluster.issue("localhost");
    let both = format!("{}{}", identity.key, identity.certificate).into_bytes();
    let pem = savings(&identity.certificate).into_iter().zip(savings(&identity.key));
    let mut files: Vec<_> =
        pem.map(|((how, certificate), (_, key))| (how, certificate, key)).collect();
    files.push(("DER", identity.der().to_vec(), identity.key_der().secret_der().to_vec()));
    files.push(("in one file", both.clone(), both));

    for (how, certificate, key) in files {
        let builder = Proxy::builder().args(&["--tls-cert", "crt", "--tls-key", "key"]);
        let proxy = builder.file("crt", certificate).file("key", key).start();

        proxy.dial().tls_client(cluster.trust(), "localhost").expect(how);
    }
}

#[test]
fn file_that_cannot_be_what_it_should_be_is_named() {
    let corp = Authority::new("corp");
    let (ours, theirs) = (corp.issue("localhost"), corp.issue("localhost"));
    let upstream = "[[upstream]]\nurl = 'https://a.example'\nusername = 'ann'";
    let ca = format!("{upstream}\npassword = 'pw'\nca_file = 'saved'");
    let password = format!("{upstream}\npassword_file = 'saved'");
    let (list, key) = ("bypass_files = ['saved']", "[tls]\ncert = 'ours.crt'\nkey = 'saved'");

    let trusted = corp.pem().replace(" CERTIFICATE", " TRUSTED CERTIFICATE");

    let cases: [(&str, &[u8], &[&str]); 10] = [
        (&ca, trusted.as_bytes(), &["openssl x509"]),
        (&ca, b"", &["certificate"]),
        (&ca, b"<html>Sign in</html>", &["certificate"]),
        (&ca, &ours.certificate.as_bytes()[..200], &[]),
        (&ca, ours.key.as_bytes(), &["certificate"]),
        (&password, b"", &["empty"]),
        (&password, b"p\xe4ss\n", &["UTF-8"]),
        (list, b"a.example\n10.0.0.0/33\n", &["saved:2", "10.0.0.0/33"]),
        (key, ours.certificate.as_bytes(), &["key"]),
        (key, theirs.key.as_bytes(), &["key"]),
    ];
    for (config, file, words) in cases {
        println!("{config}\n{}", file.escape_ascii());
        let builder = Proxy::builder().config(config).file("ours.crt", &ours.certificate);

        let refused = builder.file("saved", file).run(&["check"]);

        refused.assert_rejected(&[&["saved"], words].concat());
    }
}

#[test]
fn relative_path_in_a_config_starts_beside_that_file() {
    let builder = Proxy::builder()
        .flag("--config", "etc/firsthop.toml")
        .file("etc/firsthop.toml", "bypass_files = ['list']")
        .file("etc/list", "a.example");

    assert_eq!(builder.explain("a.example")["rule"], "a.example");
}
