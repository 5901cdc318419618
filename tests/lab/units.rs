//! firsthop's reading of `Environment=` against that of `systemd-analyze verify`.

use std::fs;

use crate::support::*;

const SERVICES: [&str; 4] = ["containerd", "crio", "docker", "kubelet"];
/// doctor dials nothing for these.
const NAMES: [&str; 4] = ["NO_PROXY", "no_proxy", "ALL_PROXY", "all_proxy"];
const PIECES: [&str; 16] = [
    "%", "%%", "40", "N", "-", "\"", "'", r"\", r"\s", r"\x25", r"\x0", r"\303", r"\251",
    r"\u00e9", r"\400", "é",
];

#[test]
fn doctor_says_that_systemd_drops_exactly_the_lines_that_it_drops() {
    let lab = Lab::new();
    let letters = ('a'..='z').chain('A'..='Z');
    let singles = letters.flat_map(|letter| [format!("%{letter}"), format!(r"\{letter}")]);
    let pairs = PIECES.iter().flat_map(|first| PIECES.map(|second| format!("{first}{second}")));
    let values: Vec<_> = singles.chain(pairs).collect();
    let (root, units) = (lab.node.path("root"), lab.node.path("root/etc/systemd/system"));
    fs::create_dir_all(&units).unwrap();

    let mut dropped = 0;
    for batch in values.chunks(SERVICES.len() * NAMES.len()) {
        let mut lines = Vec::new();
        let mut verify = lab.node.program("systemd-analyze").args(["verify", "--man=no"]);
        for (service, values) in SERVICES.iter().zip(batch.chunks(NAMES.len())) {
            let mut unit = String::from("[Service]\nExecStart=/bin/true\n");
            for (name, value) in NAMES.iter().zip(values) {
                unit += &format!("Environment={name}=a{value}.\n");
                lines.push((service, unit.lines().count(), name, value));
            }
            let path = format!("{units}/{service}.service");
            fs::write(&path, unit).unwrap();
            verify = verify.arg(path);
        }

        let theirs = verify.run().stderr;
        let ours = lab.node.firsthop().args(["doctor", "--root", &root]).run().stdout;

        for (service, number, name, value) in lines {
            let is_dropped = theirs.contains(&format!("{service}.service:{number}: "));
            let start = format!("{service} does not get {name} ");
            let says_so = ours.lines().any(|it| it.contains(&start) && it.contains("drops it"));
            assert_eq!(says_so, is_dropped, "{value}\n{theirs}\n{ours}");
            dropped += usize::from(is_dropped);
        }
    }
    assert!((100..values.len() - 100).contains(&dropped), "{dropped}");
}
