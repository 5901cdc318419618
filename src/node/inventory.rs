//! Everything on the node that obeys the proxy variables.
//!
//! The files say what a service gets at its next start, which may not be what it runs with now.

use std::path::Path;

use super::distribution::Distribution;
use super::files::{Files, Problem};
use super::known_services;
use super::program::Program;
use super::rancher::{Flavor, Installation};
use super::service::Manager;

pub struct Inventory {
    pub files: Files,
    /// The servers and agents of k3s and RKE2 that are in use.
    pub installations: Vec<Installation>,
    pub programs: Vec<Program>,
    problems: Vec<Problem>,
}

impl Inventory {
    pub fn read(root: &Path) -> Self {
        let (installations, programs, problems) = Default::default();
        let mut node = Self { files: Files::under(root), installations, programs, problems };
        for flavor in Flavor::ALL {
            let installations = flavor.installations(&mut node.files);
            if installations.is_empty() {
                // A file that cannot be read is no sign that the distribution is there.
                node.files.take_problems();
            }
            node.admit(installations.iter().flat_map(Program::of_rancher).collect());
            node.installations.extend(installations);
        }
        let is_ranchers = |name| {
            Distribution::of_service(name)
                .is_some_and(|it| Flavor::ALL.map(Flavor::name).contains(&it.name))
        };
        for name in known_services::usual_names().filter(|name| !is_ranchers(name)) {
            let services =
                Manager::ALL.map(|it| it.services(&mut node.files, |found| found == name));
            let programs =
                services.iter().flatten().flat_map(|it| Program::of_service(it, &mut node.files));
            let programs = programs.collect();
            node.admit(programs);
        }
        let api_server = Program::of_api_server(&mut node.files);
        node.admit(api_server.into_iter().collect());
        node
    }

    /// What has gone wrong with any file since the last call.
    pub fn take_problems(&mut self) -> Vec<Problem> {
        self.problems.drain(..).chain(self.files.take_problems()).collect()
    }

    /// Adds `programs`, unless one of their files was closed to us. Half of a program's variables
    /// would lead to a wrong diagnosis.
    fn admit(&mut self, programs: Vec<Program>) {
        let problems = self.files.take_problems();
        if !problems.iter().any(|problem| problem.denied) {
            self.programs.extend(programs);
        }
        self.problems.extend(problems);
    }
}
