//! How the hosts of a run find and authenticate each other.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use ibtun::control::{EncryptionPolicy, Link, Membership};
use ibtun::wire::{Authority, Credentials, SharedKey, TlsFiles};

use crate::packets::inner_address;
use crate::topology::{HOSTS, endpoint};

/// The wall clock at this time into a run. Every run starts on the same date.
pub fn wall_clock(elapsed: Duration) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_hours(500_000) + elapsed
}

/// Two editions of a host's credentials. Every other host accepts both.
type Editions = [Credentials; 2];

/// The same two keys in either order. A host proves the first.
static KEYS: LazyLock<Editions> = LazyLock::new(|| {
    [[1, 2], [2, 1]].map(|order| {
        Credentials::from_keys(order.map(|n| Some(SharedKey::from_bytes([n; 32]))).into())
    })
});

/// Two certificates for each host. All runs share them, because their random keys do not affect the
/// course of a run.
static CERTIFICATES: LazyLock<[Editions; HOSTS]> = LazyLock::new(|| {
    let (now, lifetime) = (wall_clock(Duration::ZERO), Duration::from_hours(24));
    let authority = Authority::new(now).unwrap();
    let issue = |host: usize| {
        let name = format!("host{host}");
        let issued = authority.issue(&name, &[inner_address(host)], now, lifetime).unwrap();
        let files = TlsFiles {
            ca: Some(authority.certificate_pem().into()),
            crl: None,
            cert: Some(issued.cert_pem.as_bytes().into()),
            key: Some(issued.key_pem.as_bytes().into()),
        };
        Credentials::new(Vec::new(), files).unwrap()
    };
    std::array::from_fn(|host| [issue(host), issue(host)])
});

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Authentication {
    None,
    Key,
    Certificates,
}

/// Which hosts ask for encryption.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encryption {
    Nobody,
    /// Every connection still has an end that asks, so every connection must be encrypted.
    AllButFirst,
    All,
}

#[derive(Clone, Copy, Debug)]
pub struct AdmissionSetup {
    pub discover: bool,
    pub seeded: bool,
    pub authentication: Authentication,
    pub encryption: Encryption,
}

impl AdmissionSetup {
    pub fn random(has_multicast: bool, random: &mut fastrand::Rng) -> Self {
        let discover = random.bool();
        let kinds = [Authentication::None, Authentication::Key, Authentication::Certificates];
        let authentication = random.choice(kinds).unwrap();
        let encryption = if authentication == Authentication::None || random.bool() {
            Encryption::Nobody
        } else {
            random.choice([Encryption::AllButFirst, Encryption::All]).unwrap()
        };
        Self { discover, seeded: discover && !has_multicast, authentication, encryption }
    }

    pub fn is_encrypted(self) -> bool {
        self.encryption != Encryption::Nobody
    }

    /// The name of this kind of run, for the test of coverage.
    pub fn name(self) -> &'static str {
        match (self.authentication, self.is_encrypted()) {
            (Authentication::None, _) => "run without credentials",
            (Authentication::Key, false) => "run with a key",
            (Authentication::Key, true) => "encrypted run with a key",
            (Authentication::Certificates, false) => "run with certificates",
            (Authentication::Certificates, true) => "encrypted run with certificates",
        }
    }

    /// The membership of a host that uses this edition of its credentials, which is 0 or 1.
    pub fn membership(self, host: usize, edition: usize) -> Membership {
        Membership {
            discover: self.discover,
            seeds: self.seeded.then(|| endpoint(0)).into_iter().collect(),
            allow: self.discover.then(|| "198.18.0.0/16".parse().unwrap()).into_iter().collect(),
            credentials: match self.authentication {
                Authentication::None => Credentials::default(),
                Authentication::Key => KEYS[edition].clone(),
                Authentication::Certificates => CERTIFICATES[host][edition].clone(),
            },
            encryption: match (self.encryption, host) {
                (Encryption::Nobody, _) | (Encryption::AllButFirst, 0) => EncryptionPolicy::Off,
                _ => EncryptionPolicy::Required,
            },
        }
    }

    /// Lists every other host as a neighbour, unless the run uses discovery.
    pub fn list_neighbours(self, host: usize, link: &mut Link, now: Instant) {
        for other in (0..HOSTS).filter(|&other| other != host && !self.discover) {
            link.set_neighbour(inner_address(other), Some(endpoint(other).into()), now).unwrap();
        }
    }
}
