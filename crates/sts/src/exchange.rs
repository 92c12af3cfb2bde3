//! The bodies of the broker's `POST /v1/exchange`. Each end ignores fields that it does not
//! know, so brokers and credservers can be upgraded in any order.

use jiff::Timestamp;
use podcred_model::{RoleArn, SessionName, Token};
use serde::{Deserialize, Serialize, Serializer};

use crate::credentials::{Wire, to_json};
use crate::{BadAnswer, Credentials};

/// The broker's route.
pub const EXCHANGE_PATH: &str = "/v1/exchange";

/// What a credserver or a sidecar asks of the broker.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ExchangeRequest {
    /// The pod's token, for the audience `podcred`.
    #[serde(serialize_with = "expose")]
    pub pod_token: Token,
    /// The credserver's own token, for the audience `podcred-broker`. A sidecar has none.
    #[serde(
        serialize_with = "expose_some",
        skip_serializing_if = "Option::is_none"
    )]
    pub node_token: Option<Token>,
    /// The role to assume.
    pub role_arn: RoleArn,
    /// The session's length; one hour if absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_seconds: Option<u32>,
}

/// The broker's answer: credentials, and what the caller's audit line needs to say of them.
#[derive(Debug, Clone)]
pub struct Issued {
    /// The credentials, with STS's request id.
    pub credentials: Credentials,
    /// The session's name.
    pub session_name: Option<SessionName>,
    /// The hash of the rule's session policy, if it has one.
    pub session_policy_hash: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct IssuedWire<'a> {
    #[serde(flatten)]
    credentials: Wire<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    session_name: Option<SessionName>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sts_request_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    session_policy_hash: Option<String>,
}

impl ExchangeRequest {
    /// The request's body. It holds the tokens.
    pub fn to_json(&self) -> Vec<u8> {
        to_json(self)
    }
}

impl Issued {
    /// The answer's body. It holds the secrets.
    pub fn to_json(&self) -> Vec<u8> {
        to_json(&IssuedWire {
            credentials: self.credentials.wire(),
            session_name: self.session_name.clone(),
            sts_request_id: self.credentials.request_id.clone(),
            session_policy_hash: self.session_policy_hash.clone(),
        })
    }

    /// Reads what [`Self::to_json`] writes.
    pub fn from_json(json: &[u8], now: Timestamp) -> Result<Self, BadAnswer> {
        let wire: IssuedWire<'_> =
            serde_json::from_slice(json).map_err(|_| BadAnswer::Unreadable)?;
        Ok(Self {
            credentials: Credentials::from_wire(wire.credentials, wire.sts_request_id, now)?,
            session_name: wire.session_name,
            session_policy_hash: wire.session_policy_hash,
        })
    }
}

fn expose<S: Serializer>(token: &Token, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(token.expose())
}

fn expose_some<S: Serializer>(token: &Option<Token>, serializer: S) -> Result<S::Ok, S::Error> {
    token.as_ref().map(Token::expose).serialize(serializer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_keeps_its_public_form() {
        for json in [
            r#"{"podToken":"hush","roleArn":"arn:aws:iam::222222222222:role/api"}"#,
            r#"{"podToken":"hush","nodeToken":"hush","roleArn":"arn:aws:iam::222222222222:role/api","durationSeconds":900}"#,
        ] {
            let request: ExchangeRequest = serde_json::from_str(json).unwrap();
            assert_eq!(request.to_json(), json.as_bytes());
            assert!(!format!("{request:?}").contains("hush"));
        }
    }

    #[test]
    fn an_answer_keeps_its_public_form_and_a_pod_sees_none_of_the_extras() {
        let plain = r#"{"AccessKeyId":"A","SecretAccessKey":"S","Token":"T","Expiration":"2027-01-02T03:04:05Z"}"#;
        let json = plain.replace(
            '}',
            r#","SessionName":"a.b.c","StsRequestId":"r","SessionPolicyHash":"h"}"#,
        );
        let issued = Issued::from_json(json.as_bytes(), Timestamp::UNIX_EPOCH).unwrap();
        assert_eq!(issued.to_json(), json.as_bytes());
        assert_eq!(issued.credentials.to_json(), plain.as_bytes());
    }
}
