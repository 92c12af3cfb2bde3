//! What the Secret holds, and how it moves from one certificate to the next. No I/O.
//!
//! Each certificate has an authority of its own, whose key is dropped once it has signed. So
//! every renewal is a renewal of the CA, and there is one path to get right:
//!
//! 1. the next certificate is made, and its authority joins the bundle;
//! 2. once the API servers have had time to learn that bundle, it is served;
//! 3. the old authority stays in the bundle until the renewal after, for a replica that lags.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::ByteString;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};

/// A certificate starts this long before it is made, for an API server whose clock is behind.
const BACKDATING: Duration = Duration::from_secs(3600);

/// The certificates to make.
#[derive(Clone, Debug)]
pub(super) struct Wanted {
    /// The hosts by which the API server calls the webhook.
    pub hosts: Vec<String>,
    pub lifetime: Duration,
}

/// The certificate being served, and its neighbours in time.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Keyring {
    pub current: Identity,
    next: Option<Identity>,
    previous_authority: String,
}

impl Keyring {
    pub(super) fn new(wanted: &Wanted, now: Timestamp) -> Result<Self, rcgen::Error> {
        Ok(Self {
            current: Identity::make(wanted, now)?,
            next: None,
            previous_authority: String::new(),
        })
    }

    /// Reads a Secret's data. One without a usable certificate gives `None`.
    pub(super) fn read(data: &BTreeMap<String, ByteString>) -> Option<Self> {
        let text = |key: &str| String::from_utf8(data.get(key)?.0.clone()).ok();
        let identity = |prefix: &str| {
            let part = |name: &str| text(&format!("{prefix}{name}"));
            Identity::parse(part("ca.crt")?, part("tls.crt")?, part("tls.key")?)
        };
        Some(Self {
            current: identity("")?,
            next: identity("next-"),
            previous_authority: text("previous-ca.crt").unwrap_or_default(),
        })
    }

    pub(super) fn data(&self) -> BTreeMap<String, ByteString> {
        let identities = [("", Some(&self.current)), ("next-", self.next.as_ref())];
        let mut data = BTreeMap::from([("previous-ca.crt".to_owned(), &self.previous_authority)]);
        for (prefix, identity) in identities {
            let Some(identity) = identity else { continue };
            data.insert(format!("{prefix}ca.crt"), &identity.authority);
            data.insert(format!("{prefix}tls.crt"), &identity.certificate);
            data.insert(format!("{prefix}tls.key"), &identity.key);
        }
        data.into_iter()
            .map(|(key, pem)| (key, ByteString(pem.clone().into_bytes())))
            .collect()
    }

    /// Every authority that the API server must trust, as PEM.
    pub(super) fn bundle(&self) -> String {
        let next = self.next.as_ref().map_or("", |next| &next.authority);
        [&self.previous_authority, &self.current.authority, next].concat()
    }

    /// The next step, if one is due. `trusted_for` is how long the webhook's configuration has
    /// been seen to hold this keyring's bundle.
    pub(super) fn advance(
        &self,
        wanted: &Wanted,
        trusted_for: Duration,
        now: Timestamp,
    ) -> Result<Option<Self>, rcgen::Error> {
        let Some(next) = self.next.as_ref().filter(|next| next.serves(wanted, now)) else {
            if self.current.serves(wanted, now) && now < self.current.renewal() {
                return Ok(None);
            }
            let next = Some(Identity::make(wanted, now)?);
            return Ok(Some(Self {
                next,
                ..self.clone()
            }));
        };
        // Nothing is gained by waiting while the current certificate fails every call.
        let wait = if self.current.serves(wanted, now) {
            settling(wanted.lifetime)
        } else {
            Duration::ZERO
        };
        Ok((trusted_for >= wait).then(|| Self {
            current: next.clone(),
            next: None,
            previous_authority: self.current.authority.clone(),
        }))
    }
}

/// How long API servers get to learn a bundle. They need milliseconds, unless one is cut off.
pub(super) fn settling(lifetime: Duration) -> Duration {
    (lifetime / 10).min(Duration::from_secs(600))
}

/// A serving certificate with its key and its authority, each as PEM.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Identity {
    authority: String,
    pub certificate: String,
    pub key: String,
    hosts: Vec<String>,
    made: Timestamp,
    pub expires: Timestamp,
}

impl Identity {
    fn make(wanted: &Wanted, now: Timestamp) -> Result<Self, rcgen::Error> {
        let made =
            rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(now.as_second().unsigned_abs());
        let parameters = |hosts: Vec<String>, name: String| {
            let mut parameters = CertificateParams::new(hosts)?;
            parameters.distinguished_name.push(DnType::CommonName, name);
            parameters.not_before = made - BACKDATING;
            parameters.not_after = made + wanted.lifetime;
            Ok::<_, rcgen::Error>(parameters)
        };

        let mut authority = parameters(
            Vec::new(),
            format!("podcred webhook CA {}", now.as_second()),
        )?;
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;

        let mut server = parameters(wanted.hosts.clone(), "podcred webhook".to_owned())?;
        server.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        server.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        server.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let certificate = server.signed_by(&key, &authority)?;
        Self::parse(authority.pem(), certificate.pem(), key.serialize_pem())
            .ok_or(rcgen::Error::CouldNotParseCertificate)
    }

    fn parse(authority: String, certificate: String, key: String) -> Option<Self> {
        use x509_parser::extensions::GeneralName;

        KeyPair::from_pem(&key).ok()?;
        let (_, pem) = x509_parser::pem::parse_x509_pem(certificate.as_bytes()).ok()?;
        let parsed = pem.parse_x509().ok()?;
        let names = &parsed.subject_alternative_name().ok()??.value.general_names;
        let hosts = names.iter().filter_map(|name| match name {
            GeneralName::DNSName(name) => Some((*name).to_owned()),
            GeneralName::IPAddress(octets) => <[u8; 4]>::try_from(*octets)
                .map(std::net::IpAddr::from)
                .or_else(|_| <[u8; 16]>::try_from(*octets).map(std::net::IpAddr::from))
                .ok()
                .map(|address| address.to_string()),
            _ => None,
        });
        let start = Timestamp::from_second(parsed.validity().not_before.timestamp()).ok()?;
        Some(Self {
            hosts: hosts.collect(),
            made: start.checked_add(BACKDATING).ok()?,
            expires: Timestamp::from_second(parsed.validity().not_after.timestamp()).ok()?,
            authority,
            certificate,
            key,
        })
    }

    fn serves(&self, wanted: &Wanted, now: Timestamp) -> bool {
        now < self.expires && wanted.hosts.iter().all(|host| self.hosts.contains(host))
    }

    /// Two thirds of the way through its life.
    fn renewal(&self) -> Timestamp {
        self.expires - self.expires.duration_since(self.made) / 3
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Duration = Duration::from_secs(86_400);
    const START: Timestamp = Timestamp::constant(1_800_000_000, 0);

    fn wanted(host: &str) -> Wanted {
        Wanted {
            hosts: vec![host.to_owned(), "::1".to_owned()],
            lifetime: 90 * DAY,
        }
    }

    #[test]
    fn an_authority_is_trusted_before_and_after_its_certificate_is_served() {
        let wanted = wanted("podcred.podcred-system.svc");
        let first = Keyring::new(&wanted, START).unwrap();
        assert!(
            first
                .advance(&wanted, DAY, START + 59 * DAY)
                .unwrap()
                .is_none()
        );

        let now = START + 60 * DAY;
        let staged = first.advance(&wanted, DAY, now).unwrap().unwrap();
        assert!(staged.current == first.current);
        assert!(
            staged
                .advance(&wanted, Duration::from_secs(599), now)
                .unwrap()
                .is_none()
        );

        let renewed = staged
            .advance(&wanted, Duration::from_secs(600), now)
            .unwrap()
            .unwrap();
        assert_eq!(renewed.current.expires, now + 90 * DAY);
        assert_eq!(renewed.bundle(), staged.bundle());
        assert!(staged.bundle().contains(&first.current.authority));
        assert!(staged.bundle().contains(&renewed.current.authority));
    }

    #[test]
    fn a_useless_certificate_is_replaced_as_soon_as_the_next_is_trusted() {
        let first = Keyring::new(&wanted("old.svc"), START).unwrap();
        for (wanted, now) in [
            (wanted("new.svc"), START),
            (wanted("old.svc"), START + 91 * DAY),
        ] {
            let staged = first
                .advance(&wanted, Duration::ZERO, now)
                .unwrap()
                .unwrap();
            let renewed = staged
                .advance(&wanted, Duration::ZERO, now)
                .unwrap()
                .unwrap();
            assert!(renewed.current.serves(&wanted, now));
        }
    }

    #[test]
    fn the_secret_holds_everything() {
        let wanted = wanted("127.0.0.1");
        let first = Keyring::new(&wanted, START).unwrap();
        let staged = first
            .advance(&wanted, Duration::ZERO, START + 70 * DAY)
            .unwrap()
            .unwrap();
        assert!(Keyring::read(&staged.data()) == Some(staged.clone()));

        let mut damaged = staged.data();
        damaged.insert("tls.key".to_owned(), ByteString(b"rubbish".to_vec()));
        assert!(Keyring::read(&damaged).is_none());
    }
}
