//! A stand-in for an API server's signer, for this crate's tests.

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::rsa::KeySize;
use aws_lc_rs::signature::{self, EcdsaKeyPair, KeyPair, RsaKeyPair};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jiff::Timestamp;
use podcred_model::Token;
use serde_json::{Value, json};

use crate::{Expected, KeySet, TokenError, Unverified, Verified};

pub(crate) const ISSUER: &str = "https://cluster.example";
pub(crate) const NOW: i64 = 1_800_000_000;

pub(crate) fn now() -> Timestamp {
    Timestamp::from_second(NOW).unwrap()
}

pub(crate) fn claims() -> Value {
    json!({
        "iss": ISSUER, "sub": "system:serviceaccount:payments:api", "aud": ["podcred"],
        "iat": NOW, "nbf": NOW, "exp": NOW + 600, "jti": "id",
        "kubernetes.io": {
            "namespace": "payments",
            "serviceaccount": {"name": "api", "uid": "sa-uid"},
            "pod": {"name": "api-0", "uid": "pod-uid"},
            "node": {"name": "node-a"},
        },
    })
}

pub(crate) fn check(keys: &KeySet, token: &Token) -> Result<Verified, TokenError> {
    let expected = Expected {
        issuers: &[ISSUER.into()],
        audiences: &["podcred".into()],
    };
    keys.verify(&Unverified::parse(token)?, &expected, now())
}

pub(crate) fn key_set(keys: &[Value]) -> KeySet {
    KeySet::parse(json!({"keys": keys}).to_string().as_bytes()).unwrap()
}

pub(crate) struct Signer {
    algorithm: &'static str,
    id: &'static str,
    pair: Pair,
}

enum Pair {
    Rsa(RsaKeyPair),
    Elliptic(&'static str, EcdsaKeyPair),
}

impl Signer {
    pub(crate) fn new(algorithm: &'static str, id: &'static str) -> Self {
        let elliptic =
            |curve, signing| Pair::Elliptic(curve, EcdsaKeyPair::generate(signing).unwrap());
        let pair = match algorithm {
            "ES256" => elliptic("P-256", &signature::ECDSA_P256_SHA256_FIXED_SIGNING),
            "ES384" => elliptic("P-384", &signature::ECDSA_P384_SHA384_FIXED_SIGNING),
            "ES512" => elliptic("P-521", &signature::ECDSA_P521_SHA512_FIXED_SIGNING),
            _ => Pair::Rsa(RsaKeyPair::generate(KeySize::Rsa2048).unwrap()),
        };
        Self {
            algorithm,
            id,
            pair,
        }
    }

    pub(crate) fn jwk(&self) -> Value {
        match &self.pair {
            Pair::Rsa(pair) => {
                let n = encode(
                    pair.public_key()
                        .modulus()
                        .big_endian_without_leading_zero(),
                );
                json!({"kty": "RSA", "kid": self.id, "use": "sig", "alg": "RS256", "n": n, "e": "AQAB"})
            }
            Pair::Elliptic(curve, pair) => {
                let point = &pair.public_key().as_ref()[1..];
                let (x, y) = point.split_at(point.len() / 2);
                json!({"kty": "EC", "kid": self.id, "crv": curve, "x": encode(x), "y": encode(y)})
            }
        }
    }

    pub(crate) fn key_set(&self) -> KeySet {
        key_set(&[self.jwk()])
    }

    pub(crate) fn sign(&self, claims: &Value) -> Token {
        self.sign_with(&json!({"alg": self.algorithm, "kid": self.id}), claims)
    }

    pub(crate) fn sign_with(&self, header: &Value, claims: &Value) -> Token {
        let signed = format!(
            "{}.{}",
            encode(header.to_string()),
            encode(claims.to_string())
        );
        let random = SystemRandom::new();
        let signature = match &self.pair {
            Pair::Rsa(pair) => {
                let mut bytes = vec![0; pair.public_modulus_len()];
                pair.sign(
                    &signature::RSA_PKCS1_SHA256,
                    &random,
                    signed.as_bytes(),
                    &mut bytes,
                )
                .unwrap();
                encode(bytes)
            }
            Pair::Elliptic(_, pair) => encode(pair.sign(&random, signed.as_bytes()).unwrap()),
        };
        Token::new(format!("{signed}.{signature}"))
    }
}

fn encode(bytes: impl AsRef<[u8]>) -> String {
    URL_SAFE_NO_PAD.encode(bytes)
}
