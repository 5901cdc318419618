use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use ipnet::IpNet;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::list::{self, Meaning};
use super::*;
use crate::target::{Host, Name, Target};

fn patterns(text: &str) -> Vec<Pattern> {
    let pattern = |entry: list::Entry| match entry.meaning.unwrap() {
        Meaning::Pattern(pattern) | Meaning::Url(pattern) => pattern,
        Meaning::NotLoopback => panic!("not a pattern"),
    };
    list::parse(text).map(pattern).collect()
}

fn rules(text: &str, action: Action, origin: &Origin) -> Vec<Arc<Rule>> {
    let rule = |pattern| Arc::new(Rule { pattern, action, origin: origin.clone() });
    patterns(text).into_iter().map(rule).collect()
}

fn user() -> Origin {
    Origin::Setting("test".into())
}

fn way(table: &Table, client: Client, target: &str, resolved: &[&str]) -> Way {
    let resolved: Vec<IpAddr> = resolved.iter().map(|ip| ip.parse().unwrap()).collect();
    table.decide(client, &Target::parse(target, Some(443)).unwrap(), &resolved).way
}

const DIRECT: Way = Way::Direct(Vec::new());

#[test]
fn other_tools_entries_mean_what_their_authors_meant() {
    for (typed, meant) in [
        ("*.Corp.Example.", ".corp.example"),
        ("*corp.example", "corp.example"),
        ("10.*", "10.0.0.0/8"),
        ("192.168.*.*:80", "192.168.0.0/16:80"),
        ("169.254/16", "169.254.0.0/16"),
        ("10.1.2.3/255.255.0.0", "10.1.0.0/16"),
        ("::ffff:10.0.0.0/104", "10.0.0.0/8"),
        ("[::1]", "::1"),
        ("https://ann:pw@example.com/path", "example.com"),
        ("<LOCAL>", "<local>"),
        ("*-Prod.corp.example.:443", "*-prod.corp.example:443"),
        (".corp.*", "*.corp.*"),
        ("*.*.*.*", "0.0.0.0/0"),
        ("172.2?.*", "172.20.0.0/14 172.24.0.0/14 172.28.0.0/15"),
        ("10.1-2", "10.1-2"),
        ("10.0.0.1-10.0.0.8", "10.0.0.1 10.0.0.2/31 10.0.0.4/30 10.0.0.8"),
        ("10.0.0.4-7:22", "10.0.0.4/30:22"),
        ("172.16-31.*.*", "172.16.0.0/12"),
        ("0.0.0.0-255.255.255.255", "0.0.0.0/0"),
        ("fd00::-fd00::ff", "fd00::/120"),
        ("10-42-0-5.default.pod", "10-42-0-5.default.pod"),
        ("10.0.0.1-web.example", "10.0.0.1-web.example"),
    ] {
        assert_eq!(Vec::from_iter(patterns(typed).iter().map(Pattern::to_string)).join(" "), meant);
    }
}

#[test]
fn entries_that_mean_nothing_are_errors() {
    for typed in
        "10.0.0.0/33 192.168 . a/b 300.*.1.1 192.168.1? *.*.*.1 *. fd00:* 1.2.3.*.5 a*..b bü*.example a[b]* 10.0.0.9-10.0.0.1 \
        10.0.0.1-::1 10.0.0.1-300 10.0.1-5.7 10.*.1-5.* 10.0.0.1-"
            .split(' ')
    {
        assert!(list::parse(typed).next().unwrap().meaning.is_err(), "{typed}");
    }
}

#[test]
fn globs_match_names_or_addresses_and_the_most_specific_rule_wins() {
    let direct = "*-prod.corp.example, db?.lab.*, **shop.example, *corp.test, 10.*.3.4, 172.2?.*, \
        a*.x.example";
    let upstream = ".corp.example, web-prod.corp.example, a*-prod.corp.example, db1.lab.test, \
        172.21.0.0/16, **b.x.example, vault.*, *.svc*";
    let [direct, upstream] = [(direct, Action::Direct), (upstream, Action::Upstream)]
        .map(|(list, action)| rules(list, action, &user()));
    let table = Table::new([direct, upstream].concat(), true);

    for (target, is_direct) in [
        ("db-prod.corp.example", true),
        ("eu.db-prod.corp.example", true),
        ("db-test.corp.example", false),
        ("web-prod.corp.example", false),
        ("api-prod.corp.example", false),
        ("db2.lab.test", true),
        ("db22.lab.test", false),
        ("db1.lab.test", false),
        ("myshop.example", true),
        ("git.corp.test", true),
        ("badcorp.test", false),
        ("10.200.3.4", true),
        ("10.200.3.40", false),
        ("172.20.1.1", true),
        ("172.21.1.1", false),
        ("172.20.example.com", false),
        ("ab.x.example", false),
        ("vault.corp.test", false),
        ("web.default.svc", true),
    ] {
        assert_eq!(way(&table, Client::Local, target, &[]) == DIRECT, is_direct, "{target}");
    }
    let address = "10.9.3.4".parse().unwrap();
    assert_eq!(way(&table, Client::Local, "a.test", &["10.9.3.4"]), Way::Direct(vec![address]));
}

#[test]
fn built_in_rules_cover_the_host_and_the_cluster() {
    let table = Table::new([], true);
    let direct = "localhost a.localhost 127.0.0.9 ::1 169.254.1.1 fe80::1 fd00:ec2::254 node \
        168.63.129.16 100.100.100.200 a.b.svc a.cluster.local n.example:10250 10.0.0.1:2380";
    for target in direct.split_whitespace() {
        assert_eq!(way(&table, Client::Local, target, &[]), DIRECT, "{target}");
    }
    assert_eq!(way(&table, Client::Local, "10.0.0.1", &[]), Way::Upstream);
    assert!(!table.needs_addresses(&Target::parse("a.example:1", None).unwrap()));

    let table = Table::new([], false);
    for target in ["localhost", "127.0.0.1"] {
        assert_eq!(way(&table, Client::Local, target, &[]), Way::Upstream);
        assert_eq!(way(&table, Client::Remote, target, &[]), Way::Refuse(Refusal::LocalOnly));
    }
}

#[test]
fn never_bypass_beats_an_attached_subnet_but_not_a_cluster_network() {
    let all = [
        rules("10.0.0.0/8", Action::Upstream, &user()),
        rules("10.42.0.0/16", Action::Direct, &Origin::Discovered(Arc::new("k3s".into()))),
        rules("10.7.0.0/24,10.42.0.0/24", Action::Direct, &Origin::Attached("eth0".into())),
    ];
    let table = Table::new(all.concat(), true);
    assert_eq!(way(&table, Client::Local, "10.7.0.1", &[]), Way::Upstream);
    assert_eq!(way(&table, Client::Local, "10.42.0.1", &[]), DIRECT);
    assert_eq!(way(&table, Client::Pod, "10.42.0.1", &[]), Way::Refuse(Refusal::DirectForPod));
}

#[test]
fn a_name_is_dialled_only_at_the_addresses_that_matched() {
    let all =
        [rules("10.0.0.0/8", Action::Direct, &user()), rules("10.9.*", Action::Block, &user())];
    let table = Table::new(all.concat(), true);
    let matched = Way::Direct(vec!["10.3.0.7".parse().unwrap()]);
    assert_eq!(way(&table, Client::Local, "db.example", &["192.0.2.1", "10.3.0.7"]), matched);
    assert_eq!(way(&table, Client::Local, "db.example", &["0.0.0.0"]), Way::Upstream);
    assert_eq!(way(&table, Client::Local, "db", &["10.9.0.1"]), Way::Refuse(Refusal::Blocked));
}

#[test]
fn a_claimed_name_cannot_undo_what_the_address_decides() {
    let all = [
        rules("10.42.0.0/16,inside.example", Action::Direct, &user()),
        rules("outside.example", Action::Upstream, &user()),
        rules("192.0.2.0/24", Action::Block, &user()),
    ];
    let table = Table::new(all.concat(), true);
    let way = |name: &str, original: &str, resolved: &str| {
        let target = Target::parse(name, Some(443)).unwrap();
        let (original, resolved) = (original.parse().unwrap(), resolved.parse().unwrap());
        table.decide_redirected(Client::Local, &target, original, &[resolved]).way
    };
    let direct = |address: &str| Way::Direct(vec![address.parse().unwrap()]);
    assert_eq!(way("outside.example", "10.42.0.1", "203.0.113.1"), direct("10.42.0.1"));
    assert_eq!(way("inside.example", "203.0.113.1", "10.42.0.1"), direct("203.0.113.1"));
    assert_eq!(way("inside.example", "192.0.2.1", "10.42.0.1"), Way::Refuse(Refusal::Blocked));
    assert_eq!(way("other.example", "203.0.113.1", "192.0.2.1"), Way::Refuse(Refusal::Blocked));
    assert_eq!(way("other.example", "203.0.113.1", "203.0.113.1"), Way::Upstream);
}

// Few labels, addresses and ports, so that rules overlap often.
fn any_name() -> impl Strategy<Value = Name> {
    "([ab]\\.){1,3}[xy]".prop_map(|name| name.parse().unwrap())
}

fn any_address() -> impl Strategy<Value = IpAddr> {
    prop_oneof![
        (0..3_u8, 0..3_u8).prop_map(|(a, b)| Ipv4Addr::new(10, a << 6, 0, b).into()),
        (0..3_u16, 0..3_u16).prop_map(|(a, b)| Ipv6Addr::new(0xfd01, a, 0, 0, 0, 0, 0, b).into()),
    ]
}

fn any_pattern() -> impl Strategy<Value = Pattern> {
    let net = (any_address(), 0..=32_u8).prop_map(|(address, length)| {
        let length = if address.is_ipv6() { length * 4 } else { length };
        Hosts::Net(IpNet::new(address, length).unwrap().trunc())
    });
    let hosts = prop_oneof![
        1 => Just(Hosts::All),
        4 => any_name().prop_map(Hosts::Domain),
        4 => any_name().prop_map(Hosts::Subdomains),
        8 => net,
    ];
    (hosts, proptest::option::of(1..3_u16)).prop_map(|(hosts, port)| Pattern { hosts, port })
}

fn any_rule() -> impl Strategy<Value = Arc<Rule>> {
    (any_pattern(), 0..30).prop_map(|(pattern, kind)| {
        let (action, origin) = match kind {
            0 => (Action::Block, user()),
            1..10 => (Action::Upstream, user()),
            10..20 => (Action::Direct, user()),
            _ => (Action::Direct, Origin::Discovered(Arc::new("test".into()))),
        };
        Arc::new(Rule { pattern, action, origin })
    })
}

/// The manual's description, as a scan.
fn naive(rules: &[Arc<Rule>], target: &Target, resolved: Option<IpAddr>) -> Action {
    let specificity = |rule: &Rule| {
        let below = |name: &Name, domain: &Name| name.as_str().ends_with(&format!(".{domain}"));
        match (&rule.pattern.hosts, &target.host) {
            _ if rule.pattern.port.is_some_and(|port| port != target.port) => None,
            (Hosts::All, _) => Some((0, 0)),
            (Hosts::Net(net), Host::Ip(ip)) if net.contains(ip) => {
                Some((1, net.prefix_len().into()))
            }
            (Hosts::Net(net), Host::Name(_)) if resolved.is_some_and(|ip| net.contains(&ip)) => {
                Some((1, net.prefix_len().into()))
            }
            (Hosts::Domain(d), Host::Name(n)) if n == d || below(n, d) => {
                Some((2, d.as_str().len()))
            }
            (Hosts::Subdomains(d), Host::Name(n)) if below(n, d) => Some((2, d.as_str().len())),
            _ => None,
        }
    };
    let matching = rules.iter().filter_map(|rule| Some((rule, specificity(rule)?)));
    let best = matching.max_by_key(|&(rule, specificity)| {
        let (blocks, never) = (rule.action == Action::Block, rule.action == Action::Upstream);
        (blocks, specificity, rule.pattern.port.is_some(), rule.origin == user(), never)
    });
    best.map_or(Action::Upstream, |(rule, _)| rule.action)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn table_agrees_with_a_naive_matcher(
        rules in proptest::collection::vec(any_rule(), 0..24),
        name in any_name(),
        address in any_address(),
        port in 1..3_u16,
    ) {
        let table = Table::new(rules.clone(), true);
        let named = Target { host: Host::Name(name), port };
        let literal = Target { host: Host::Ip(address), port };
        for (target, known) in [(&named, None), (&named, Some(address)), (&literal, None)] {
            let looked_up = known.filter(|_| table.needs_addresses(target));
            let decided = table.decide(Client::Local, target, looked_up.as_slice());
            prop_assert_eq!(decided.way.action(), naive(&rules, target, known));
        }
    }

    #[test]
    fn a_printed_list_reads_back_whatever_stands_between_its_entries(
        entries in proptest::collection::vec((any_pattern(), "[,;| \t\n\"']{1,3}"), 0..8),
    ) {
        let text: String = entries.iter().map(|(p, gap)| format!("{p}{gap}a*..b{gap}")).collect();
        let text = text.to_uppercase();
        let read: Vec<_> = list::parse(&text).filter_map(|entry| entry.meaning.ok()).collect();
        let written: Vec<_> = entries.into_iter().map(|(p, _)| Meaning::Pattern(p)).collect();
        prop_assert_eq!(read, written);
    }

    #[test]
    fn any_text_gives_entries_that_lie_within_it(text in "[0-9a-fé*./:\\[\\]<>@, -]{0,40}") {
        for entry in list::parse(&text) {
            prop_assert!(text.get(entry.span).is_some_and(|word| !word.is_empty()));
        }
    }
}
