use super::*;
use crate::node::kubeconfig::{Credentials, Kubeconfig, Server};
use crate::target::Target;

/// A store with a clock that moves only when a test says so.
struct Rig(FactStore, Instant);

impl Rig {
    fn new() -> Self {
        let now = Instant::now();
        Self(FactStore::new(Knowledge::new(), now), now)
    }

    fn at(&mut self, second: u64, event: Event) -> Effects {
        self.0.on(event, self.1 + Duration::from_secs(second))
    }

    fn learned(&self) -> Learned {
        self.0.learn(&Learned::default()).0
    }

    fn rules(&self) -> String {
        let patterns: Vec<_> =
            self.learned().rules.iter().map(|it| it.pattern.to_string()).collect();
        patterns.join(" ")
    }

    fn lagging(&self) -> String {
        let lagging = self.0.status().into_iter().filter(|it| !it.in_step);
        lagging.map(|it| it.source).collect::<Vec<_>>().join(", ")
    }
}

fn scan(fill: impl FnOnce(&mut Scan)) -> Event {
    let mut scan = Scan {
        host: Facts::default(),
        users_servers: Default::default(),
        readings: Vec::new(),
        access: None,
        access_problems: Vec::new(),
        expects_nodes: false,
        published: Ok(None),
        is_published_locked: false,
        watch_list: Default::default(),
    };
    fill(&mut scan);
    Event::Scanned(scan.into())
}

/// An empty `network` gives no facts.
fn pods(from: &str, network: &str) -> Facts {
    let mut facts = Facts::default();
    facts.add(&from.into(), Fact::pods(network));
    facts
}

fn k3s(network: &str, problems: &[Problem]) -> Event {
    let (facts, problems) = (pods("cluster-cidr in /a", network), problems.to_vec());
    scan(|it| it.readings.push(("k3s", Reading { facts, problems, ..Reading::default() })))
}

fn credentials(server: &str, credentials: Result<Credentials, String>) -> Event {
    let target = Target::parse(server, Some(443)).unwrap();
    let name = target.host.clone();
    let server = Server { target, tls: true, prefix: String::new(), name, proxied: false };
    let kubeconfig = Kubeconfig { file: "/kubeconfig".into(), server, credentials };
    let kinds = Kind::BUILT_IN;
    scan(|it| it.access = Some(ApiAccess { kubeconfig, kinds, lists_nodes: true }))
}

fn usable(server: &str) -> Event {
    credentials(server, Ok(Credentials::default()))
}

fn node(name: &str, network: &str) -> Event {
    let facts = Fact::pods(network).into_iter().collect();
    Event::Api(Update::Changed(Kind::Nodes, Provenance::Node(name.into()), facts))
}

fn listed(kind: Kind) -> Event {
    Event::Api(Update::Listed(kind, Facts::default()))
}

fn down(kind: Kind) -> Event {
    Event::Api(Update::Health(kind, Health::Down("refused".into())))
}

#[test]
fn a_files_rule_goes_only_after_its_grace_and_while_every_file_is_readable() {
    let broken = [Problem { path: "/a".into(), cause: "cannot be parsed".into(), denied: false }];
    let (one, two, both) = ("10.1.0.0/16", "10.2.0.0/16", "10.1.0.0/16 10.2.0.0/16");
    let mut rig = Rig::new();
    for (second, event, rules, forget_at) in [
        (0, k3s(one, &[]), one, None),
        (10, k3s(two, &[]), both, Some(13)),
        (12, k3s(two, &[]), both, Some(13)),
        (12, Event::FilesTouched, both, None),
        (13, k3s(two, &[]), both, Some(16)),
        (16, k3s(two, &[]), two, None),
        (20, k3s("", &broken), two, None),
        (99, k3s("", &broken), two, None),
        (100, k3s("", &[]), two, Some(103)),
        (103, k3s("", &[]), "", None),
    ] {
        rig.at(second, event);
        let due = rig.0.forget_at().map(|at| (at - rig.1).as_secs());
        assert_eq!((&*rig.rules(), due), (rules, forget_at), "at {second} s");
    }
}

#[test]
fn only_a_real_change_of_a_node_calls_for_anything() {
    let mut rig = Rig::new();
    for (row, (event, rules, changes)) in [
        (node("a", "10.1.0.0/24"), "10.1.0.0/24", true),
        (node("a", "10.1.0.0/24"), "10.1.0.0/24", false),
        (node("b", ""), "10.1.0.0/24", false),
        (down(Kind::Nodes), "10.1.0.0/24", false),
        (node("a", ""), "", true),
        (
            Event::Api(Update::Listed(Kind::Nodes, pods("Node c", "10.3.0.0/24"))),
            "10.3.0.0/24",
            true,
        ),
        (listed(Kind::Nodes), "", true),
    ]
    .into_iter()
    .enumerate()
    {
        let changed = if changes { vec!["Nodes"] } else { vec![] };
        assert_eq!(rig.at(0, event), Effects { rebuild: changes, changed }, "row {row}");
        assert_eq!(rig.rules(), rules, "row {row}");
    }
}

#[test]
fn the_first_list_is_pending_until_each_kind_has_come_or_failed() {
    let mut rig = Rig::new();
    for (row, (event, pending)) in [
        (scan(|it| it.expects_nodes = true), false),
        (credentials("a.example", Err("needs a plugin".into())), false),
        (usable("a.example"), true),
        (listed(Kind::Nodes), true),
        (down(Kind::ServiceCidrs), false),
        (usable("a.example"), false),
        (usable("b.example"), true),
        (Event::KubeconfigSettingChanged, false),
    ]
    .into_iter()
    .enumerate()
    {
        let was_pending = rig.learned().first_list_pending;
        let effects = rig.at(0, event);
        assert_eq!(rig.learned().first_list_pending, pending, "row {row}");
        assert!(effects.rebuild || pending == was_pending, "row {row}");
    }
}

#[test]
fn the_api_server_goes_direct_while_it_is_known_to_be_private() {
    let located = || {
        let mut facts = Facts::default();
        facts.add(&"server in /kubeconfig".into(), Fact::host("a.example"));
        Event::Api(Update::Server(facts))
    };
    let mut rig = Rig::new();
    for (event, rules, name) in [
        (usable("10.0.0.1"), "10.0.0.1", None),
        (usable("192.0.2.1"), "", None),
        (usable("a.example"), "", Some("a.example")),
        (located(), "a.example", Some("a.example")),
        (scan(|_| {}), "a.example", Some("a.example")),
        (usable("a.example:6443"), "a.example", Some("a.example")),
        (usable("b.example"), "", Some("b.example")),
    ] {
        rig.at(0, event);
        assert_eq!(
            (&*rig.rules(), rig.learned().api_server.as_ref().map(Name::as_str)),
            (rules, name)
        );
    }
}

#[test]
fn a_publisher_is_believed_in_step_only_while_it_holds_the_lock_that_it_promised() {
    for (promises_lock, is_locked, lagging) in [
        (true, true, ""),
        (true, false, "firsthop discover, Nodes (firsthop discover)"),
        (false, false, ""),
    ] {
        let sources = Knowledge::from([("Nodes".into(), pods("Node a", "10.1.0.0/24"))]);
        let status = SourceStatus { source: "Nodes".into(), in_step: true, detail: String::new() };
        let mut state = State::new(&sources, true, vec![status]);
        (state.locked, state.first_list_pending) = (promises_lock, true);
        let state = State::parse(&serde_json::to_vec(&state).unwrap()).unwrap();
        let published = Ok(Some(Published { path: "/cluster.json".into(), hash: 0, state }));

        let mut rig = Rig::new();
        rig.at(0, scan(|it| (it.published, it.is_published_locked) = (published, true)));
        rig.at(1, scan(|it| it.is_published_locked = is_locked));
        assert_eq!((&*rig.lagging(), &*rig.rules()), (lagging, "10.1.0.0/24"));
        assert_eq!(rig.learned().first_list_pending, lagging.is_empty());
    }
}

#[test]
fn a_watch_adds_no_more_than_a_list_may_hold() {
    let mut nearly_full = Facts::default();
    nearly_full.0.insert("Node a".into(), vec![Fact::KubeletPort(20250); MAX_SIZE - 3]);
    let mut rig = Rig::new();
    rig.at(0, Event::Api(Update::Listed(Kind::Nodes, nearly_full)));
    for (event, is_taken) in [
        (node("b", "10.2.0.0/24"), true),
        (node("c", "10.3.0.0/24"), false),
        (node("b", "10.4.0.0/24"), true),
        (node("b", ""), true),
        (node("c", "10.3.0.0/24"), true),
    ] {
        assert_eq!(rig.at(0, event).rebuild, is_taken);
    }
    assert_eq!(rig.lagging(), "Nodes");
}
