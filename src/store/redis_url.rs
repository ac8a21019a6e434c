//! Says how to reach Redis. The `redis` crate's own parser knows neither host lists nor Sentinel,
//! nor the options of the URLs that PyTorch's users already have.
//!
//! A malformed URL may have its password anywhere, so no error here quotes any part of one.

use std::collections::BTreeMap;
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
    /// Authorities under the names that `openssl rehash` gives them.
    pub(super) authority_folder: Option<PathBuf>,
    pub(super) authority_text: Option<String>,
    /// It holds the private key too, unless that has a file of its own.
    pub(super) certificate: Option<PathBuf>,
    pub(super) private_key: Option<PathBuf>,
    pub(super) trusts_any_certificate: bool,
    pub(super) trusts_any_name: bool,
}

/// Options of Python's client that tune only that client, or that relax a check that we keep.
const IGNORED_OPTIONS: [&str; 18] = [
    "socket_timeout",
    "socket_connect_timeout",
    "socket_keepalive",
    "socket_read_size",
    "retry_on_timeout",
    "retry_on_error",
    "health_check_interval",
    "max_connections",
    "timeout",
    "client_name",
    "lib_name",
    "lib_version",
    "encoding",
    "encoding_errors",
    "decode_responses",
    "legacy_responses",
    "protocol",
    "ssl_exclude_verify_flags",
];
/// How TLS numbers its release 1.2, the oldest that we speak.
const TLS_1_2: u32 = 0x303;

const BAD_SCHEME: &str = "the URL must start with redis://, rediss://, unix://, redis+cluster:// \
                          or redis+sentinel://";
const NO_SOCKET: &str = "a socket's URL needs an absolute path, as in unix:///run/redis.sock";
const BAD_OPTION: &str = "the URL has an unknown option; the options are db, username, password, \
                          sentinel_username, sentinel_password, and with rediss:// ssl_ca_certs, \
                          ssl_ca_path, ssl_ca_data, ssl_certfile, ssl_keyfile, ssl_cert_reqs and \
                          ssl_check_hostname";
const STRICTER_TLS: &str = "the URL asks for a TLS check that Shapewise cannot make: one of \
                            ssl_ciphers, ssl_include_verify_flags, ssl_validate_ocsp, or an \
                            ssl_min_version above TLS 1.2";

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
                return Err(NO_SOCKET);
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
        parsed.checked()
    }

    /// Reads a URL as Python's client does, which is how PyTorch reads it. That client has defaults
    /// for all parts, takes a query as a web form, and settles repeats in its own way.
    pub(crate) fn parse_as_python(url: &str) -> Result<Self, &'static str> {
        let (scheme, rest) = url.trim().split_once("://").ok_or(BAD_SCHEME)?;
        let scheme = scheme.to_ascii_lowercase();
        if !matches!(scheme.as_str(), "redis" | "rediss" | "unix") {
            return Self::parse(url);
        }
        let rest = rest.split_once('#').map_or(rest, |(rest, _fragment)| rest);
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let (login, address) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let (name, port) = split_port(address);

        // Each setting takes the first value that is not empty.
        let query = query.replace('+', "%20");
        let mut given = vec![("username", user), ("password", password)];
        given.extend(if scheme == "unix" {
            vec![("path", path)]
        } else {
            vec![("host", name), ("port", port.unwrap_or(""))]
        });
        given.extend(query.split('&').filter_map(|option| option.split_once('=')));
        let number = path.replace('/', "");
        given.extend(database(&number).is_ok().then_some(("db", number.as_str())));
        let mut settings = BTreeMap::new();
        for (name, value) in given {
            if let Some(value) = decode(value)? {
                settings.entry(name).or_insert(value);
            }
        }

        let topology = if scheme == "unix" {
            Topology::Socket(settings.remove("path").ok_or(NO_SOCKET)?.into())
        } else {
            let name = settings.remove("host").unwrap_or_else(|| "localhost".into());
            let port = settings.remove("port").unwrap_or_else(|| "6379".into());
            Topology::Server(host(&format!("{name}:{port}"), 6379)?)
        };
        let tls = (scheme == "rediss").then(Tls::default);
        let mut parsed = Self { topology, login: Login::default(), database: 0, tls };
        settings.into_iter().try_for_each(|(name, value)| parsed.set(name, Some(value)))?;
        parsed.checked()
    }

    fn checked(self) -> Result<Self, &'static str> {
        match &self.tls {
            Some(tls) if tls.certificate.is_none() && tls.private_key.is_some() => {
                Err("ssl_keyfile needs ssl_certfile")
            }
            _ => Ok(self),
        }
    }

    fn set(&mut self, name: &str, value: Option<String>) -> Result<(), &'static str> {
        match (name, &mut self.tls, &mut self.topology) {
            ("db", ..) => self.database = database(&value.unwrap_or_default())?,
            ("username" | "user", ..) => self.login.user = value,
            ("password" | "pass", ..) => self.login.password = value,
            ("sentinel_username", _, Topology::Sentinel { login, .. }) => login.user = value,
            ("sentinel_password", _, Topology::Sentinel { login, .. }) => login.password = value,
            _ if IGNORED_OPTIONS.contains(&name) => {}
            (_, Some(tls), _) => tls.set(name, value)?,
            ("ssl_cert_reqs", ..) if value.as_deref() == Some("required") => {}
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

impl Tls {
    /// A check is dropped only on request, and one that we cannot make is an error.
    fn set(&mut self, name: &str, value: Option<String>) -> Result<(), &'static str> {
        let text = value.as_deref().unwrap_or("");
        let is_off = ["0", "f", "false", "n", "no", "off"].contains(&&*text.to_ascii_lowercase());
        match name {
            "ssl_ca_certs" => self.authority = value.map(PathBuf::from),
            "ssl_ca_path" => self.authority_folder = value.map(PathBuf::from),
            "ssl_ca_data" => self.authority_text = value,
            "ssl_certfile" => self.certificate = value.map(PathBuf::from),
            "ssl_keyfile" => self.private_key = value.map(PathBuf::from),
            "ssl_check_hostname" => self.trusts_any_name = is_off,
            // A server always sends a certificate, so an optional one is checked too.
            "ssl_cert_reqs" if ["none", "optional", "required"].contains(&text) => {
                self.trusts_any_certificate = text == "none";
            }
            "ssl_cert_reqs" => return Err("ssl_cert_reqs must be required, optional or none"),
            "ssl_password" => return Err("ssl_password is not supported; give a decrypted key"),
            "ssl_min_version" if text.parse().is_ok_and(|oldest: u32| oldest <= TLS_1_2) => {}
            "ssl_validate_ocsp" | "ssl_validate_ocsp_stapled" if is_off => {}
            "ssl_min_version"
            | "ssl_ciphers"
            | "ssl_include_verify_flags"
            | "ssl_validate_ocsp"
            | "ssl_validate_ocsp_stapled"
            | "ssl_ocsp_expected_cert" => return Err(STRICTER_TLS),
            _ => return Err(BAD_OPTION),
        }
        Ok(())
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

fn split_port(text: &str) -> (&str, Option<&str>) {
    match text.rsplit_once(':') {
        Some((name, port)) if !text.ends_with(']') => (name, Some(port)),
        _ => (text, None),
    }
}

fn host(text: &str, default_port: u16) -> Result<Host, &'static str> {
    let (name, port) = split_port(text);
    let port = port.map_or(Ok(default_port), str::parse);
    let port = port.map_err(|_| "the URL's port must be a number below 65536")?;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pythons_spellings_mean_what_they_do_there() {
        for (pythons, ours) in [
            ("redis://", "redis://localhost:6379"),
            ("REDIS://:secret@:7000/2", "redis://:secret@localhost:7000/2"),
            ("redis://[::1]:/name#part", "redis://[::1]"),
            ("redis:///1?host=cache&port=7000&db=2&db=3", "redis://cache:7000/2"),
            ("redis://cache:1?host=other&port=2&flag&db=", "redis://cache:1"),
            ("redis://me@cache?username=you&password=a+b%2B", "redis://me:a%20b+@cache"),
            ("unix://me@ignored/run/r.sock?db=1", "unix://me@/run/r.sock?db=1"),
            ("unix://?path=/run/r.sock", "unix:///run/r.sock"),
            ("redis+cluster://a,b", "redis+cluster://a,b"),
            ("rediss://cache?ssl_cert_reqs=optional&ssl_check_hostname=maybe", "rediss://cache"),
            ("rediss://cache?ssl_min_version=771&ssl_validate_ocsp=False", "rediss://cache"),
        ] {
            assert_eq!(RedisUrl::parse_as_python(pythons), Ok(RedisUrl::parse(ours).unwrap()));
        }
    }
}
