//! How `rustls` is configured.

use std::net::Ipv4Addr;
use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use rustls::client::Resumption;
use rustls::crypto::aws_lc_rs::{cipher_suite, default_provider};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::UnixTime;
use rustls::server::NoServerSessionStorage;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::time_provider::TimeProvider;
use rustls::version::TLS13;
use rustls::{ClientConfig, ClientConnection, Connection, Error, ServerConfig, ServerConnection};

use super::Side;
use super::trust::unix_time;
use super::verifier::Verifier;
use crate::wire::cipher::Suite;

/// The algorithms with which certificates, revocation lists and handshakes may be signed.
pub(super) fn signature_algorithms() -> &'static WebPkiSupportedAlgorithms {
    static ALGORITHMS: LazyLock<WebPkiSupportedAlgorithms> =
        LazyLock::new(|| default_provider().signature_verification_algorithms);
    &ALGORITHMS
}

/// The configurations for both sides, which are built once for each set of credentials.
pub(super) struct Configs {
    client: ClientConfig,
    server: ServerConfig,
}

impl Configs {
    pub(super) fn new(own: CertifiedKey, verifier: &Arc<Verifier>) -> Result<Self, Error> {
        Self::for_cpu(own, verifier, Suite::has_aes())
    }

    /// The suite of the handshake also seals the messages. An end without AES instructions leaves
    /// AES out, so that it is chosen only if both ends have them.
    pub(super) fn for_cpu(
        own: CertifiedKey,
        verifier: &Arc<Verifier>,
        has_aes: bool,
    ) -> Result<Self, Error> {
        let aes = has_aes.then_some(cipher_suite::TLS13_AES_256_GCM_SHA384);
        let cipher_suites =
            aes.into_iter().chain([cipher_suite::TLS13_CHACHA20_POLY1305_SHA256]).collect();
        let provider = Arc::new(CryptoProvider { cipher_suites, ..default_provider() });
        let own = Arc::new(SingleCertAndKey::from(own));

        // A resumed session would skip the checks of the certificates, so both sides disable that.
        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(verifier.clone())
            .with_client_cert_resolver(own.clone());
        client.resumption = Resumption::disabled();
        client.enable_sni = false;

        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(verifier.clone())
            .with_cert_resolver(own);
        server.session_storage = Arc::new(NoServerSessionStorage {});
        server.send_tls13_tickets = 0;
        Ok(Self { client, server })
    }

    /// Starts a connection whose clock stands at `now`. The copy of the configuration shares
    /// everything else with the original.
    pub(super) fn connect(&self, side: Side, now: SystemTime) -> Result<Connection, Error> {
        let clock = Arc::new(FixedTime(unix_time(now)));
        match side {
            Side::Sender => {
                let mut config = self.client.clone();
                config.time_provider = clock;
                // `rustls` demands a server name, which is neither sent nor checked.
                let name = Ipv4Addr::UNSPECIFIED.into();
                ClientConnection::new(Arc::new(config), name).map(Connection::from)
            }
            Side::Receiver => {
                let mut config = self.server.clone();
                config.time_provider = clock;
                ServerConnection::new(Arc::new(config)).map(Connection::from)
            }
        }
    }
}

#[derive(Debug)]
struct FixedTime(UnixTime);

impl TimeProvider for FixedTime {
    fn current_time(&self) -> Option<UnixTime> {
        Some(self.0)
    }
}
