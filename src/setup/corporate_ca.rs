//! `--corporate-ca`: puts the CA with which a proxy re-signs TLS into the node's trust store.
//!
//! setup writes only anchors, one file for each CA, and those are recorded like any other file. The
//! bundle belongs to the system's own tool, which is run when they have changed.

use std::io;
use std::path::{Path, PathBuf};

use rustls::pki_types::CertificateDer;
use x509_parser::parse_x509_certificate;

use super::machine::Machine;
use super::output::{Output, usage};
use super::plan::{Content, Plan};
use super::record::{SetupRecord, Stage};
use super::request::SetupRequest;
use super::tree::Entry;
use crate::command::Error;
use crate::net::tls::{self, files};
use crate::node::files::Files;
use crate::node::tool;
use crate::node::trust_store::{self, CORPORATE_PREFIX, TrustStore};
use crate::probe::Roots;
use crate::text::printable;

/// The CAs that the node is to have from setup.
pub struct CorporateCas {
    given: Vec<Authority>,
    /// Those of an earlier run, as PEM. They stay unless they are replaced.
    kept: Vec<String>,
}

/// A certificate that may sign others.
struct Authority {
    pem: String,
    fingerprint: String,
    description: String,
}

impl CorporateCas {
    pub fn of(
        request: &SetupRequest,
        machine: &Machine,
        output: Output<'_>,
    ) -> Result<Self, Error> {
        let given = read(&request.corporate_cas, output)?;
        let mut kept = trust_store::corporate(&mut machine.tree.files());
        kept.retain(|_| given.is_empty() && !request.replace);
        Ok(Self { given, kept })
    }

    /// Shows the new CAs and plans their files. Says whether that changes whom the node trusts.
    pub fn plan(&self, plan: &mut Plan<'_>) -> Result<bool, Error> {
        let (before, mut wanted) = (plan.changes.len(), Vec::new());
        let store = TrustStore::of(&mut plan.tree.files());
        for Authority { pem, fingerprint, description } in &self.given {
            let missing = "--corporate-ca: this system has no trust store; install ca-certificates";
            let anchors = store.ok_or_else(|| usage(missing))?.anchors;
            plan.output.say(format_args!("To be trusted by every program here: {description}"));
            let path = format!("{anchors}/{CORPORATE_PREFIX}{fingerprint:.16}.crt");
            wanted.push(plan.tree.resolve(Path::new(&path))?);
            plan.want(Stage::Clients, path, Content::Given(Entry::file(&**pem, 0o644)))?;
        }
        let former =
            anchors(&plan.record).filter(|it| self.kept.is_empty() && !wanted.contains(it));
        for path in former.cloned().collect::<Vec<_>>() {
            plan.give_up(Stage::Clients, &path)?;
        }
        Ok(plan.changes.len() > before)
    }

    /// The node's roots as they will be.
    pub fn roots(&self, files: &mut Files) -> Roots {
        let former = trust_store::corporate(files);
        let others = former.iter().fold(Roots::of(files), |roots, pem| roots.without(pem));
        let all = self.given.iter().map(|it| &it.pem).chain(&self.kept);
        all.fold(others, |roots, pem| roots.with(pem))
    }

    /// What login shells need for them.
    pub fn variables(&self, files: &mut Files) -> Vec<(&'static str, &'static str)> {
        let has_any = !self.given.is_empty() || !self.kept.is_empty();
        let bundle = trust_store::bundle(files).filter(|_| has_any);
        bundle.into_iter().flat_map(trust_store::variables_for).collect()
    }
}

impl Authority {
    fn of(der: &CertificateDer<'_>) -> Result<Self, String> {
        let (_, certificate) = parse_x509_certificate(der).map_err(|why| why.to_string())?;
        let (subject, end) = (certificate.subject(), certificate.validity().not_after);
        // A root of version 1 has no extension in which to say that it is a CA.
        let is_old_root = certificate.version().0 == 0 && subject == certificate.issuer();
        if !certificate.is_ca() && !is_old_root {
            let issuer = certificate.issuer();
            return Err(format!(
                "\"{subject}\" is not a CA's certificate (its issuer is \"{issuer}\")"
            ));
        }
        let day = end.to_datetime().date();
        if end.timestamp() < jiff::Timestamp::now().as_second() {
            return Err(format!("\"{subject}\" expired on {day}"));
        }
        let fingerprint = tls::fingerprint(der);
        let style = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
        Ok(Self {
            pem: pem::encode_config(&pem::Pem::new("CERTIFICATE", der.to_vec()), style),
            description: printable(format_args!(
                "\"{subject}\", SHA-256 {fingerprint}, until {day}"
            )),
            fingerprint,
        })
    }
}

/// The CAs in `paths`. Every file must hold one.
fn read(paths: &[PathBuf], output: Output<'_>) -> Result<Vec<Authority>, Error> {
    let mut all: Vec<Authority> = Vec::new();
    for path in paths {
        let certificates =
            files::certificates(path).map_err(|why| usage(format!("--corporate-ca: {why}")))?;
        let (mut found, mut flaws) = (Vec::new(), Vec::new());
        for certificate in &certificates {
            match Authority::of(certificate) {
                Ok(authority) => found.push(authority),
                Err(flaw) => flaws.push(printable(flaw)),
            }
        }
        let path = path.display();
        if found.is_empty() {
            let flaws = flaws.join("; ");
            return Err(usage(format!("--corporate-ca: {path} holds no CA to trust: {flaws}")));
        }
        flaws.iter().for_each(|flaw| output.warn(format_args!("{path}: {flaw}, and is left out")));
        all.extend(found);
    }
    all.sort_by(|one, other| one.fingerprint.cmp(&other.fingerprint));
    all.dedup_by(|one, other| one.fingerprint == other.fingerprint);
    Ok(all)
}

/// Has the system's tool bring the bundle into line with the anchors, if setup has ever written any.
pub fn update_bundle(
    record: &SetupRecord,
    machine: &Machine,
    output: Output<'_>,
) -> io::Result<()> {
    let files = &mut machine.tree.files();
    let store = TrustStore::of(files).filter(|_| anchors(record).next().is_some());
    let Some(store) = store else { return Ok(()) };
    let has_removal = anchors(record).any(|path| !files.exists(path));
    let words = if has_removal { store.update_after_removal } else { store.update };
    let command = words.join(" ");
    if machine.tree.real("/") != Path::new("/") {
        let root = machine.root.display();
        output.warn(format_args!("to bring its CAs up to date, run `{command}` inside {root}"));
        return Ok(());
    }
    tool::run(words)?;
    match are_bundled(files) {
        true => Ok(()),
        false => {
            Err(io::Error::other(format!("`{command}` has left the CA out of {}", store.bundle)))
        }
    }
}

/// Whether the bundle has each of setup's anchors. A run that was killed may have left one out.
pub fn are_bundled(files: &mut Files) -> bool {
    let certificates = |pem: &String| files::parse_certificates(pem.as_bytes()).unwrap_or_default();
    let bundle = trust_store::bundle(files).and_then(|path| files.text(path));
    let bundle: Vec<_> = bundle.iter().flat_map(certificates).collect();
    trust_store::corporate(files).iter().flat_map(certificates).all(|it| bundle.contains(&it))
}

/// The anchors that setup has written, including those that it has since removed.
fn anchors(record: &SetupRecord) -> impl Iterator<Item = &PathBuf> {
    record.files.keys().filter(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.starts_with(CORPORATE_PREFIX)
            && name.ends_with(".crt")
            && path
                .parent()
                .is_some_and(|it| it.ends_with("anchors") || it.ends_with("ca-certificates"))
    })
}
