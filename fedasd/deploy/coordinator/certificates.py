"""The coordinator's TLS certificates, from its private certificate authority or an external one."""

import ipaddress
import re
import ssl
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedasd.deploy.keys import CA_CERTIFICATE_FILE, read_private_key, serialize_private_key
from fedasd.errors import FedasdError
from fedasd.storage import write_atomically

CA_KEY_FILE = "ca.key"
CERTIFICATE_FILE = "server.pem"
CERTIFICATE_KEY_FILE = "server.key"
# An external certificate chain and its key. If the file exists, the gateway presents it.
EXTERNAL_CERTIFICATE_FILE = "gateway.pem"
CA_VALIDITY_DAYS = 30 * 365
CERTIFICATE_VALIDITY_DAYS = 10 * 365
LOOPBACK_HOSTS = ("localhost", "127.0.0.1")  # the SuperLink uses the same certificate
CA_NAME = "fedasd authority"
CA_KEY_USAGE = x509.KeyUsage(
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=True,
    crl_sign=True,
    encipher_only=False,
    decipher_only=False,
)


def create_authority(directory: Path) -> None:
    """Write a new self-signed certificate authority and its key into `directory`."""
    ca_key = ec.generate_private_key(ec.SECP256R1())
    extensions = [x509.BasicConstraints(ca=True, path_length=0), CA_KEY_USAGE]
    certificate = _sign_certificate(ca_key, CA_NAME, ca_key, CA_VALIDITY_DAYS, extensions)
    write_atomically(directory / CA_CERTIFICATE_FILE, certificate, private=False)
    write_atomically(directory / CA_KEY_FILE, serialize_private_key(ca_key), durable=True)


def parse_hosts(hosts: Sequence[str]) -> list[x509.GeneralName]:
    """Convert host names and IP addresses into subject alternative names."""
    return [_parse_host(host) for host in hosts]


def issue_certificate(directory: Path, host_names: Sequence[x509.GeneralName]) -> None:
    """Issue a server certificate for `host_names`, loopback, and the current certificate's hosts.

    `directory` must contain the files that `create_authority` writes.
    """
    all_names = [*host_names, *parse_hosts(LOOPBACK_HOSTS), *_read_host_names(directory)]
    ca_key = read_private_key(directory / CA_KEY_FILE)
    server_key = ec.generate_private_key(ec.SECP256R1())
    extensions = [x509.SubjectAlternativeName(dict.fromkeys(all_names))]
    certificate = _sign_certificate(
        ca_key, "fedasd coordinator", server_key, CERTIFICATE_VALIDITY_DAYS, extensions
    )
    write_atomically(directory / CERTIFICATE_KEY_FILE, serialize_private_key(server_key))
    write_atomically(directory / CERTIFICATE_FILE, certificate, private=False)


def install_external_certificate(directory: Path, chain_path: Path, key_path: Path) -> None:
    """Validate an external certificate chain and its key, and install them for the gateway."""
    content = chain_path.read_bytes() + b"\n" + key_path.read_bytes()
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(chain_path, key_path, password="")
    except ssl.SSLError:
        raise FedasdError(
            f"{chain_path} and {key_path}: not a PEM certificate and its key. Export a matching "
            "pair as PEM, without a passphrase."
        ) from None
    write_atomically(directory / EXTERNAL_CERTIFICATE_FILE, content)


def get_gateway_files(directory: Path) -> tuple[str, str]:
    """Return the file names of the certificate and the key that the gateway uses."""
    if (directory / EXTERNAL_CERTIFICATE_FILE).exists():
        return EXTERNAL_CERTIFICATE_FILE, EXTERNAL_CERTIFICATE_FILE
    return CERTIFICATE_FILE, CERTIFICATE_KEY_FILE


def _read_host_names(directory: Path) -> list[x509.GeneralName]:
    path = directory / CERTIFICATE_FILE
    if not path.exists():
        return []
    certificate = x509.load_pem_x509_certificate(path.read_bytes())
    return list(certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value)


def _sign_certificate(
    ca_key: ec.EllipticCurvePrivateKey,
    subject_name: str,
    subject_key: ec.EllipticCurvePrivateKey,
    validity_days: int,
    extensions: Sequence[x509.ExtensionType],
) -> bytes:
    """Return a PEM certificate for `subject_key`, backdated by a day to tolerate clock skew."""
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer_name=_build_name(CA_NAME),
        subject_name=_build_name(subject_name),
        public_key=subject_key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=validity_days),
    )
    for extension in (
        *extensions,
        x509.SubjectKeyIdentifier.from_public_key(subject_key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
    ):
        is_critical = isinstance(extension, x509.BasicConstraints)
        builder = builder.add_extension(extension, critical=is_critical)
    return builder.sign(ca_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def _build_name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])


def _parse_host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not re.fullmatch(r"[A-Za-z0-9._-]+", host):
            raise FedasdError(
                f"--host {host}: expected a host name or an IP address, without a port."
            ) from None
        return x509.DNSName(host)
