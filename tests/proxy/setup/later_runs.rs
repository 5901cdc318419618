//! What a later run does to a node that is set up.

use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};

use super::*;

const NEXT_PASSWORD: &str = "etc/credstore/firsthop.next-password";

impl Node {
    /// Runs setup with no trial, and gives what `--json` prints.
    #[track_caller]
    fn report(&self, arguments: &str) -> Value {
        let arguments = format!("--json --no-probe {arguments}");
        self.setup(&arguments.split_whitespace().collect::<Vec<_>>()).json()
    }

    /// Every file but the record, which tells of the past too.
    fn state(&self) -> BTreeMap<PathBuf, (u32, Vec<u8>)> {
        let all = self.snapshot().into_iter().filter(|(path, _)| !path.is_dir());
        let inside = all.map(|(path, it)| (path.strip_prefix(self.path("")).unwrap().into(), it));
        inside.filter(|(path, _): &(PathBuf, _)| path != RECORD).collect()
    }
}

#[test]
fn password_file_alone_rotates_the_password_and_a_wrong_one_changes_nothing() {
    let (parent, node) = (Parent::with_login("ann", "new"), Node::k3s());
    node.report(&format!("--upstream {}", parent.url_as("ann:old")));
    let before = node.snapshot();

    node.0.write("password", "wrong\n");
    assert_eq!(node.setup(&["--password-file", "password"]).code, Some(1));
    assert_eq!(node.snapshot(), before);

    node.0.write("password", "new\n");
    node.setup(&["--password-file", "password"]).success();
    assert_eq!(node.text(PASSWORD), "new\n");
}

#[test]
fn upstream_that_is_named_again_keeps_its_roots_and_passwords() {
    let node = Node::k3s();
    node.0.write("ca.pem", Authority::new("corp").pem());
    node.0.write("old", "old\n");
    node.0.write("new", "new\n");
    let upstream = "--upstream https://ann@127.0.0.1:9";
    node.report(&format!("{upstream} --upstream-ca ca.pem --password-file old"));

    node.report("--next-password-file new");

    assert_eq!((node.text(NEXT_PASSWORD).as_str(), node.mode(NEXT_PASSWORD)), ("new\n", 0o600));
    assert_eq!(node.report(upstream)["changed"], false);
    assert_eq!(node.report(&format!("{upstream} --password-file old"))["changed"], false);

    node.report("--password-file new");
    assert_eq!(node.text(PASSWORD), "new\n");
    assert!(!node.path(NEXT_PASSWORD).exists());
    let settings = node.text(SETTINGS);
    assert!(settings.contains("ca.pem") && !settings.contains("next"), "{settings}");
}

#[test]
fn password_that_fits_no_one_login_is_refused() {
    for (upstreams, word) in [
        ("--upstream 127.0.0.1:9", "no upstream has a user"),
        ("--upstream ann:a@127.0.0.1:7 --upstream bob:b@127.0.0.1:9", "different users"),
    ] {
        let node = Node::k3s();
        node.0.write("password", "new\n");
        node.report(upstreams);
        for flag in ["--password-file", "--next-password-file"] {
            node.setup(&[flag, "password"]).assert_rejected(&[word]);
        }
    }
}

#[test]
fn replace_leaves_what_its_flags_would_make_of_a_fresh_node() {
    let [node, fresh] = [(); 2].map(|()| Node::k3s().with(K3S_ENV, "NO_PROXY=own.example\n"));
    let bare = node.snapshot();
    node.0.write("list.txt", "listed.example\n");
    node.report(
        "--upstream ann:secret@127.0.0.1:9 --bypass gone.example,kept.example --block a.example \
         --bypass-file list.txt --shells --pods --transparent",
    );
    let flags = "--replace --upstream 127.0.0.1:7 --bypass kept.example";

    assert_eq!(node.report(flags)["changed"], true);

    fresh.report(flags);
    let (state, expected) = (node.state(), fresh.state());
    assert_eq!(Vec::from_iter(state.keys()), Vec::from_iter(expected.keys()));
    for (path, (_, bytes)) in &expected {
        assert_eq!(str::from_utf8(&state[path].1), str::from_utf8(bytes), "{path:?}");
    }
    assert_eq!(node.report(flags)["changed"], false);
    node.report("--undo");
    assert_eq!(node.snapshot(), bare);
}

#[test]
fn json_tells_of_changes_restarts_and_warnings_in_a_dry_run_too() {
    let node = Node::k3s().with(K3S_ENV, "NO_PROXY=10.0.0.0/33\n");
    let before = node.snapshot();

    let dry = node.report("--upstream direct --dry-run");

    assert_eq!(node.snapshot(), before);
    assert_eq!(node.report("--upstream direct"), dry);
    assert_mentions(&dry["warnings"].to_string(), &["10.0.0.0/33"]);
    let report = |changed, names: &[&str]| json!({"changed": changed, "restart_needed": names, "warnings": dry["warnings"]});
    assert_eq!(dry, report(true, &["firsthop", "k3s"]));
    for again in ["--upstream direct", "--dry-run"] {
        assert_eq!(node.report(again), report(false, &[]));
    }

    let failed = node.setup(&["--json", "--upstream", "127.0.0.1:3128"]);
    assert_eq!(failed.code, Some(2));
    assert_eq!(serde_json::from_str::<Value>(&failed.stdout).unwrap()["changed"], false);
    assert_eq!(node.report("--undo")["changed"], true);
    assert_eq!(node.report("--undo")["changed"], false);
}

#[test]
fn undo_keeps_firsthop_for_whatever_has_copied_its_address() {
    let url = "http://127.0.0.1:3128";
    let pod = json!({"spec": {"containers": [{"env": [{"name": "https_proxy", "value": url}]}]}});
    for (path, text) in [
        ("etc/kubernetes/manifests/kube-vip.yaml", pod.to_string()),
        (K3S_ENV, format!("HTTPS_PROXY='{url}'\n")),
        (K3S_ENV, "CONTAINERD_HTTP_PROXY=localhost:3128\n".into()),
        ("etc/docker/daemon.json", json!({"proxies": {"https-proxy": url}}).to_string()),
        ("etc/environment", format!("http_proxy={url}\n")),
        ("etc/systemd/system/runner.service", format!("[Service]\nEnvironment=HTTP_PROXY={url}")),
        ("var/snap/microk8s/current/args/containerd-env", format!("HTTPS_PROXY={url}\n")),
    ] {
        let node = Node::k3s().with(path, "");
        let before = node.snapshot();
        node.report("--upstream direct --shells");
        node.put(path, &text);

        for flags in [&["--undo", "--dry-run"][..], &["--undo"]] {
            let said = node.setup(flags);
            assert_eq!(said.code, Some(1), "{path}");
            assert_mentions(&said.stderr, &[path, "still point"]);
            assert!(!said.stdout.contains("Undone") && node.path(SETTINGS).exists());
        }

        node.setup(&["--undo", "--force"]).success();
        node.put(path, "");
        assert_eq!(node.snapshot(), before);
    }
}

/// Each fixture has a node's files before and after `setup --shells --pods --bypass old.example`
/// of the first release: for each path, its mode in octal and its text or target.
#[test]
fn node_of_the_first_release_takes_this_setup_and_is_restored_whole() {
    for fixture in
        [include_str!("first-release/systemd.json"), include_str!("first-release/openrc.json")]
    {
        let (fixture, node) = (serde_json::from_str::<Value>(fixture).unwrap(), Node::new());
        lay_out(&node, &fixture["before"]);
        let before = node.snapshot();
        lay_out(&node, &fixture["after"]);
        // The files belong to whoever runs this test.
        let owner = fs::metadata(node.path("")).unwrap();
        let mut record: Value = serde_json::from_str(&node.text(RECORD)).unwrap();
        let files = record["files"].as_object_mut().unwrap().values_mut();
        for stored in files.filter_map(|it| it.pointer_mut("/original/file/owner")) {
            *stored = json!([owner.uid(), owner.gid()]);
        }
        node.put(RECORD, record.to_string());

        let report = node.report("--bypass new.example");

        assert!(!report["warnings"].to_string().contains("edited"), "{report}");
        assert_mentions(&node.text(SETTINGS), &["old.example", "new.example", "corp.example"]);
        assert_eq!(node.text(PASSWORD), "secret\n");
        assert_eq!(node.report("")["changed"], false);
        node.report("--undo");
        assert_eq!(node.snapshot(), before);
    }
}

fn lay_out(node: &Node, files: &Value) {
    for (path, entry) in files.as_object().unwrap() {
        let [mode, text] = [0, 1].map(|at| entry[at].as_str().unwrap());
        let (path, mode) = (node.path(path), u32::from_str_radix(mode, 8).unwrap());
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        match mode >> 12 {
            0o12 => {
                symlink(text, path).unwrap();
                continue;
            }
            0o04 => fs::create_dir_all(&path).unwrap(),
            _ => fs::write(&path, text).unwrap(),
        }
        fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    }
}
