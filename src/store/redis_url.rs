//! Says how to reach Redis. The `redis` crate's own parser knows neither host lists nor Sentinel,
//! nor the options of the URLs that PyTorch's users already have.
//!
//! A malformed URL may have its password anywhere, so no error here quotes any part of one.

use std::fmt;
use std::path::PathBuf;

use percent_encoding::percent_decode_str;

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct RedisUrl {
    pub(super) topology: Topology,
    pub(super) login: Login,
    pub(super) database: i64,
    pub(super) tls: Option<Tls>,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) enum Topology {
    Server(Host),
    Socket(PathBuf),
    Cluster(Vec<Host>),
    Sentinel { sentinels: Vec<Host>, service: String, login: Login },
}

pub(super) type Host = (String, u16);

#[derive(Clone, Default, PartialEq, Eq)]
pub(super) struct Login {
    pub(super) user: Option<String>,
    pub(super) password: Option<String>,
}

#[derive(Clone, Default, PartialEq, Eq)]
pub(super) struct Tls {
    pub(super) authority: Option<PathBuf>,
    pub(super) certificate: Option<PathBuf>,
    pub(super) private_key: Option<PathBuf>,
}

/// Options of Python's client that tune only that client.
const IGNORED_OPTIONS: [&str; 9] = [
    "socket_timeout",
    "socket_connect_timeout",
    "socket_keepalive",
    "retry_on_timeout",
    "health_check_interval",
    "max_connections",
    "client_name",
    "decode_responses",
    "protocol",
];

const BAD_SCHEME: &str = "the URL must start with redis://, rediss://, unix://, redis+cluster:// \
                          or redis+sentinel://";
const BAD_OPTION: &str = "the URL has an unknown option; the options are db, username, password, \
                          sentinel_username, sentinel_password, and with rediss:// ssl_ca_certs, \
                          ssl_certfile and ssl_keyfile";

impl RedisUrl {
    pub(crate) fn parse(url: &str) -> Result<Self, &'static str> {
        let (scheme, rest) = url.trim().split_once("://").ok_or(BAD_SCHEME)?;
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let (login, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = login.split_once(':').unwrap_or((login, ""));

        let scheme = scheme.to_ascii_lowercase().replace("valkey", "redis");
        let (transport, layout) = scheme.split_once('+').unwrap_or((&scheme, ""));
        let is_socket = matches!((transport, layout), ("unix", "") | ("redis", "unix"));
        if path.contains('@') && !(is_socket && hosts.is_empty()) {
            return Err("a '/' in the URL's password must be written as %2F");
        }
        let mut steps = path.split('/').filter(|step| !step.is_empty() && !is_socket);
        let topology = match (transport, layout) {
            _ if is_socket && (path.is_empty() || !hosts.is_empty()) => {
                return Err("a socket's URL needs an absolute path, as in unix:///run/redis.sock");
            }
            _ if is_socket => Topology::Socket(decode(path)?.unwrap_or_default().into()),
            ("redis" | "rediss", "") if hosts.contains(',') => {
                return Err("several hosts need redis+cluster:// or redis+sentinel://");
            }
            ("redis" | "rediss", "") => Topology::Server(host(hosts, 6379)?),
            ("redis" | "rediss", "cluster") => Topology::Cluster(host_list(hosts, 6379)?),
            ("redis" | "rediss", "sentinel") => Topology::Sentinel {
                sentinels: host_list(hosts, 26379)?,
                service: decode(steps.next().unwrap_or(""))?.ok_or(
                    "a Sentinel URL needs a service, as in redis+sentinel://host/mymaster",
                )?,
                login: Login::default(),
            },
            _ => return Err(BAD_SCHEME),
        };
        let mut parsed = Self {
            topology,
            login: Login { user: decode(user)?, password: decode(password)? },
            database: steps.next().map_or(Ok(0), database)?,
            tls: (transport == "rediss").then(Tls::default),
        };
        for option in query.split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').ok_or(BAD_OPTION)?;
            parsed.set(name, decode(value)?)?;
        }
        match &parsed.tls {
            Some(tls) if tls.certificate.is_some() != tls.private_key.is_some() => {
                Err("ssl_certfile and ssl_keyfile go together")
            }
            _ => Ok(parsed),
        }
    }

    fn set(&mut self, name: &str, value: Option<String>) -> Result<(), &'static str> {
        match (name, &mut self.tls, &mut self.topology) {
            ("db", ..) => self.database = database(&value.unwrap_or_default())?,
            ("username" | "user", ..) => self.login.user = value,
            ("password" | "pass", ..) => self.login.password = value,
            ("sentinel_username", _, Topology::Sentinel { login, .. }) => login.user = value,
            ("sentinel_password", _, Topology::Sentinel { login, .. }) => login.password = value,
            ("ssl_ca_certs", Some(tls), _) => tls.authority = value.map(PathBuf::from),
            ("ssl_certfile", Some(tls), _) => tls.certificate = value.map(PathBuf::from),
            ("ssl_keyfile", Some(tls), _) => tls.private_key = value.map(PathBuf::from),
            ("ssl_cert_reqs", ..) if value.as_deref() == Some("required") => {}
            ("ssl_cert_reqs", ..) => {
                return Err(
                    "the server's certificate is always checked; give its authority as ssl_ca_certs",
                );
            }
            _ if IGNORED_OPTIONS.contains(&name) => {}
            _ => return Err(BAD_OPTION),
        }
        Ok(())
    }

    /// Takes the passwords out of text from the server, which may echo a command.
    #[cfg(feature = "redis")]
    pub(super) fn redact(&self, text: String) -> String {
        let sentinel = match &self.topology {
            Topology::Sentinel { login, .. } => &login.password,
            _ => &None,
        };
        self.login
            .password
            .iter()
            .chain(sentinel)
            .fold(text, |text, secret| text.replace(secret, "***"))
    }
}

fn decode(text: &str) -> Result<Option<String>, &'static str> {
    let text = percent_decode_str(text).decode_utf8().map_err(|_| "the URL is not UTF-8")?;
    Ok(Some(text.into_owned()).filter(|text| !text.is_empty()))
}

fn database(text: &str) -> Result<i64, &'static str> {
    text.parse::<u32>().map(i64::from).map_err(|_| "the URL's database must be a number")
}

fn host_list(text: &str, default_port: u16) -> Result<Vec<Host>, &'static str> {
    text.split(',').map(|one| host(one.trim(), default_port)).collect()
}

fn host(text: &str, default_port: u16) -> Result<Host, &'static str> {
    let (name, port) = match text.rsplit_once(':') {
        Some((name, port)) if !text.ends_with(']') => {
            (name, port.parse().map_err(|_| "the URL's port must be a number below 65536")?)
        }
        _ => (text, default_port),
    };
    match name.trim_start_matches('[').trim_end_matches(']') {
        "" => Err("the URL names no host"),
        name => Ok((name.to_owned(), port)),
    }
}

/// Names the server, without its login.
impl fmt::Display for RedisUrl {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |hosts: &[Host]| {
            hosts.iter().map(|(name, port)| format!("{name}:{port}")).collect::<Vec<_>>().join(",")
        };
        match &self.topology {
            Topology::Server((name, port)) => write!(out, "Redis at {name}:{port}")?,
            Topology::Socket(path) => write!(out, "Redis at {}", path.display())?,
            Topology::Cluster(hosts) => write!(out, "Redis cluster at {}", list(hosts))?,
            Topology::Sentinel { sentinels, service, .. } => {
                write!(out, "Redis service {service} of the sentinels at {}", list(sentinels))?;
            }
        }
        if self.database == 0 { Ok(()) } else { write!(out, ", database {}", self.database) }
    }
}

impl fmt::Debug for RedisUrl {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}
