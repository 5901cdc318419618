//! The corporate proxies: squid and dante.

use std::ops::Deref;

use super::process::{read, show_on_failure};
use super::{CORP_IP, Host, Identity, Lab, PROXY_NAME, Process};

#[must_use]
pub struct SquidBuilder {
    host: Host,
    identity: Identity,
    ports: [u16; 2],
    plain_options: String,
    tls_options: String,
    config: String,
    env: Vec<(String, String)>,
}

impl SquidBuilder {
    pub(super) fn new(host: &Host, identity: Identity) -> Self {
        let (plain_options, tls_options, config, env) = Default::default();
        Self {
            host: host.clone(),
            identity,
            ports: [3128, 3129],
            plain_options,
            tls_options,
            config,
            env,
        }
    }

    /// Another certificate for its TLS port.
    pub fn identity(self, identity: Identity) -> Self {
        Self { identity, ..self }
    }

    /// More options for `https_port`, such as `clientca=FILE`.
    pub fn tls_options(self, options: &str) -> Self {
        Self { tls_options: options.into(), ..self }
    }

    /// More lines of squid.conf. They come before the rule that allows everything.
    pub fn config(self, lines: &str) -> Self {
        Self { config: format!("{}{lines}\n", self.config), ..self }
    }

    /// A variable for squid and its helpers.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Admits only this account, by Basic.
    pub fn basic(self, user: &str, password: &str) -> Self {
        let openssl = self.host.program("openssl").args(["passwd", "-6", password]);
        let accounts = self.host.fresh_path("accounts");
        self.host.write(&accounts, format!("{user}:{}", openssl.run().stdout()));
        self.accounts(&accounts)
    }

    /// Admits only the accounts in this `htpasswd` file, by Basic.
    pub fn accounts(self, accounts: &str) -> Self {
        self.config(&format!(
            "auth_param basic program /usr/lib/squid/basic_ncsa_auth {accounts}
             acl account proxy_auth REQUIRED
             http_access deny !account"
        ))
    }

    /// Ends the TLS of every tunnel on its plain port, under certificates from the lab's `corp_ca`.
    /// It then answers 200 to a CONNECT that it denies, and refuses inside TLS.
    pub fn inspecting(self, lab: &Lab) -> Self {
        let Identity { cert, key } = lab.corp_ca.identity();
        let plain_options =
            format!("ssl-bump generate-host-certificates=on tls-cert={cert} tls-key={key}");
        Self { plain_options, ..self }.config(&format!(
            "sslcrtd_program /usr/lib/squid/security_file_certgen
             sslcrtd_children 1 startup=1
             tls_outgoing_options cafile={}
             acl first at_step SslBump1
             ssl_bump peek first
             ssl_bump bump all",
            lab.web_ca.path
        ))
    }

    pub fn start(self) -> Squid {
        let Self { host, identity, ports: [plain, tls], plain_options, tls_options, config, env } =
            self;
        let Identity { cert, key } = &identity;
        let access_log = host.fresh_path("access.log");
        let config = format!(
            "http_port {plain} {plain_options}
             https_port {tls} tls-cert={cert} tls-key={key} {tls_options}
             visible_hostname {PROXY_NAME}
             logformat lab %lp %rm %>Hs %un %ru
             access_log stdio:{access_log} lab
             strip_query_terms off
             cache_log /dev/null
             pid_filename none
             netdb_filename none
             pinger_enable off
             cache deny all
             cache_mem 0
             max_filedescriptors 4096
             shutdown_lifetime 0 seconds
             dns_retransmit_interval 100 milliseconds
             dns_timeout 200 milliseconds
             {config}
             # Squid 5 would answer 500 for a name that it cannot resolve; later ones say 503.
             acl resolved dst 0.0.0.0/1 128.0.0.0/1 ipv6
             deny_info 503:ERR_DNS_FAIL resolved
             http_access deny !resolved
             http_access allow all\n"
        );
        let config = host.write(&host.fresh_path("squid.conf"), config);
        let name = format!("lab{plain}");
        let squid = host.unprivileged("squid").args(["-N", "-d1", "-n", &name, "-f", &config]);
        let process = env.iter().fold(squid, |squid, (name, value)| squid.env(name, value)).spawn();
        process.wait_for_port(plain);
        process.wait_for_port(tls);
        Squid { identity, process, ports: [plain, tls], access_log }
    }
}

pub struct Squid {
    /// The certificate on its TLS port.
    pub identity: Identity,
    process: Process,
    ports: [u16; 2],
    access_log: String,
}

/// A line of squid's access log.
#[derive(Clone, Debug)]
pub struct Access {
    /// The port of squid that the request came to.
    pub port: u16,
    pub status: u16,
    pub user: Option<String>,
    /// `host:port` for a tunnel, else the URL.
    pub target: String,
}

impl Squid {
    pub fn url(&self) -> String {
        format!("http://{PROXY_NAME}:{}", self.ports[0])
    }

    pub fn tls_url(&self) -> String {
        format!("https://{PROXY_NAME}:{}", self.ports[1])
    }

    /// The access log so far. A tunnel enters it only when it closes.
    pub fn accesses(&self) -> Vec<Access> {
        let log = read(&self.access_log);
        log.split_inclusive('\n')
            .filter_map(|line| Access::parse(line.strip_suffix('\n')?))
            .collect()
    }

    #[track_caller]
    pub fn wait_for_access(&self, wanted: impl Fn(&Access) -> bool) -> Access {
        self.wait_for("a line in the access log", || self.accesses().into_iter().find(&wanted))
    }

    /// Stops squid, which logs what was still open, and returns the whole access log.
    pub fn finish(&self) -> Vec<Access> {
        self.stop().stdout();
        self.accesses()
    }
}

impl Deref for Squid {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl Drop for Squid {
    fn drop(&mut self) {
        show_on_failure("squid's access log", || read(&self.access_log));
    }
}

impl Access {
    /// `None` for a connection that carried no request.
    fn parse(line: &str) -> Option<Self> {
        let [port, _method, status, user, target] = line.splitn(5, ' ').collect::<Vec<_>>()[..]
        else {
            panic!("not a line of the access log: {line}");
        };
        (!target.starts_with("error:")).then(|| Self {
            port: port.parse().unwrap_or_default(),
            status: status.parse().unwrap_or_default(),
            user: (user != "-").then(|| user.into()),
            target: target.into(),
        })
    }
}

/// A SOCKS5 server that admits everybody. Its log names each connection.
pub struct Dante(Process);

impl Dante {
    pub(super) fn start(host: &Host) -> Self {
        let config = format!(
            "logoutput: stderr
             internal: {CORP_IP} port = 1080
             external: to-internet
             clientmethod: none
             socksmethod: none
             client pass {{ from: 0/0 to: 0/0 }}
             socks pass {{ from: 0/0 to: 0/0 log: connect error }}\n"
        );
        let config = host.write("danted.conf", config);
        let args = ["-f", &config, "-p", &host.path("danted.pid")];
        let process = host.unprivileged("danted").args(args).spawn();
        process.wait_for_port(1080);
        Self(process)
    }

    pub fn url(&self) -> String {
        format!("socks5h://{PROXY_NAME}:1080")
    }
}

impl Deref for Dante {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.0
    }
}
