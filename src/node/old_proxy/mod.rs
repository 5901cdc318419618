//! The settings of the local proxy that firsthop is to replace: cntlm or px.

mod cntlm;
mod px;
mod settings;

pub use self::settings::OldProxy;

/// Reads a cntlm.conf or a px.ini, whatever the file is called. No error quotes a secret.
pub fn parse(text: &str) -> Result<OldProxy, String> {
    let old = if px::is_its_file(text) { px::parse(text) } else { cntlm::parse(text) }?;
    if old.upstreams.is_empty() && old.pac.is_none() {
        return Err("it names no proxy, as `Proxy` does in a cntlm.conf and `server` or `pac` \
                    under [proxy] in a px.ini"
            .into());
    }
    Ok(old)
}
