"""Tokens that no issuer would give on request, such as an expired one."""

import base64
import json
from typing import Any

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature

from .tls import PrivateKey


def encode(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def header(token: str) -> Any:
    return json.loads(base64.urlsafe_b64decode(token.split(".")[0] + "=="))


def claims(token: str) -> Any:
    return json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))


def sign(key: PrivateKey, key_id: str, payload: object) -> str:
    head = {"alg": "RS256" if isinstance(key, rsa.RSAPrivateKey) else "ES256", "kid": key_id}
    signed = ".".join(encode(json.dumps(part).encode()) for part in (head, payload))
    if isinstance(key, rsa.RSAPrivateKey):
        signature = key.sign(signed.encode(), padding.PKCS1v15(), hashes.SHA256())
    else:
        r, s = decode_dss_signature(key.sign(signed.encode(), ec.ECDSA(hashes.SHA256())))
        signature = r.to_bytes(32) + s.to_bytes(32)
    return f"{signed}.{encode(signature)}"


def jwk(key: PrivateKey, key_id: str) -> dict[str, str]:
    if isinstance(key, rsa.RSAPrivateKey):
        modulus = key.public_key().public_numbers().n.to_bytes(key.key_size // 8)
        return {"kty": "RSA", "alg": "RS256", "kid": key_id, "n": encode(modulus), "e": "AQAB"}
    point = key.public_key().public_numbers()
    x, y = encode(point.x.to_bytes(32)), encode(point.y.to_bytes(32))
    return {"kty": "EC", "alg": "ES256", "kid": key_id, "crv": "P-256", "x": x, "y": y}
