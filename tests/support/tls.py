"""A certificate authority for one test."""

import ipaddress
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

PrivateKey = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey


@dataclass
class Certificate:
    cert: Path
    key: Path
    ca: Path


class Authority:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._key = new_key("ec")
        self._name = _random_name()
        self.ca = folder / f"ca-{secrets.token_hex(4)}.crt"
        constraints = x509.BasicConstraints(ca=True, path_length=None)
        self.ca.write_bytes(self._sign(self._name, self._key, constraints))

    def issue(self, *dns_names: str) -> Certificate:
        """For 127.0.0.1, localhost and these names."""
        key = new_key("ec")
        names: list[x509.GeneralName] = [x509.DNSName(name) for name in ("localhost", *dns_names)]
        names.append(x509.IPAddress(ipaddress.ip_address("127.0.0.1")))
        cert = self.ca.with_name(f"server-{secrets.token_hex(4)}.crt")
        cert.write_bytes(self._sign(_random_name(), key, x509.SubjectAlternativeName(names)))
        cert.with_suffix(".key").write_bytes(pem(key))
        return Certificate(cert, cert.with_suffix(".key"), self.ca)

    def _sign(self, subject: x509.Name, key: PrivateKey, extension: x509.ExtensionType) -> bytes:
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            issuer_name=self._name,
            subject_name=subject,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(days=2),
            not_valid_after=now + timedelta(days=30),
        ).add_extension(extension, critical=True)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(Encoding.PEM)


def new_key(kind: str) -> PrivateKey:
    """`rsa` or `ec`."""
    if kind == "rsa":
        return rsa.generate_private_key(65537, 2048)
    return ec.generate_private_key(ec.SECP256R1())


def pem(key: PrivateKey, form: PrivateFormat = PrivateFormat.PKCS8) -> bytes:
    return key.private_bytes(Encoding.PEM, form, NoEncryption())


def _random_name() -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, secrets.token_hex(8))])
