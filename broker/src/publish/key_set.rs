//! A published key set, and the changes that can be made to it. No I/O.
//!
//! The stored form is a JWK set in which each key has two more members, which RFC 7517 tells
//! other readers to ignore: `podcred_owner` and `podcred_published`. Whatever else is found
//! there is kept.

use std::collections::HashSet;
use std::fmt;

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jiff::Timestamp;
use podcred_model::{ClusterName, Invalid};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::keys::PublicKey;

/// With one key more, STS refuses every key of that kind.
const MAX_KEYS_OF_A_KIND: usize = 100;

/// The members that hold a public key itself (RFC 7518, section 6).
const MATERIAL: [&str; 6] = ["kty", "n", "e", "crv", "x", "y"];

/// A JWK set.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct PublishedSet {
    keys: Vec<PublishedKey>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

/// One key of a [`PublishedSet`].
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct PublishedKey {
    kid: String,
    #[serde(flatten)]
    jwk: Map<String, Value>,
    #[serde(rename = "podcred_owner", skip_serializing_if = "Option::is_none")]
    owner: Option<Owner>,
    #[serde(rename = "podcred_published", skip_serializing_if = "Option::is_none")]
    published: Option<Timestamp>,
}

/// Who signs with a key. It is stored as `broker` or `cluster:NAME`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub enum Owner {
    /// Any broker of this issuer.
    Broker,
    /// One cluster's API servers.
    Cluster(ClusterName),
}

/// A change to a key set. Making one twice does no more than making it once, so a write whose
/// answer was lost can be repeated.
#[derive(Debug)]
pub enum Change {
    /// Adds a broker's keys. Other brokers may have their own, so none goes unless `prune` is set.
    Publish {
        /// The keys of the broker's file.
        keys: Vec<PublicKey>,
        /// Whether to remove all others.
        prune: bool,
    },
    /// Makes `keys` the cluster's keys.
    Add {
        /// The cluster.
        cluster: ClusterName,
        /// What its API server lists.
        keys: PublishedSet,
        /// Whether they may have nothing in common with its present keys.
        replace: bool,
    },
    /// Removes a cluster's keys.
    Remove(ClusterName),
    /// Removes the key with this id.
    RemoveKey(String),
}

/// What a [`Change`] did.
#[derive(Debug)]
pub struct Difference {
    /// Keys that are new, or newly owned.
    pub added: Vec<PublishedKey>,
    /// Keys that are gone.
    pub removed: Vec<PublishedKey>,
    /// The whole set afterwards.
    pub result: PublishedSet,
}

/// Why a key set, or a change to one, is refused.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message is its variant's description")]
pub enum SetError {
    #[error("it is not a JWK set in which each key has a kid: {0}")]
    Malformed(String),
    #[error("there are no keys to publish")]
    NoKeys,
    #[error("the key {id} {problem}")]
    Key { id: String, problem: &'static str },
    #[error(
        "the set would hold {count} {kind} keys, and STS refuses them all past 100; remove unused keys, or start another issuer"
    )]
    TooMany { kind: &'static str, count: usize },
    #[error(
        "the key {id} is already published for {owner}, and IAM could not refuse one cluster without the other; check --context, or give each cluster its own signing key"
    )]
    Shared { id: String, owner: Owner },
    #[error(
        "a broker and clusters cannot share an issuer, since any of the clusters could sign tokens that go round the broker's rules; choose another issuer"
    )]
    Mixed,
    #[error(
        "{0} is published with wholly different keys, which would stop working; check --context, or pass --replace if the cluster was rebuilt"
    )]
    Replaces(ClusterName),
}

impl PublishedSet {
    /// Reads a JWK set.
    pub fn parse(json: &[u8]) -> Result<Self, SetError> {
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        serde_json::from_slice(json).map_err(|error| SetError::Malformed(error.to_string()))
    }

    /// Its keys, in the order they were added.
    pub fn keys(&self) -> &[PublishedKey] {
        &self.keys
    }

    /// The entry that verifies `key`'s tokens: as in STS, the last one with its id.
    pub fn find(&self, key: &PublicKey) -> Option<&PublishedKey> {
        let found = self.keys.iter().rfind(|found| found.kid == key.id())?;
        found.has_material(key.jwk().as_object()?).then_some(found)
    }

    pub(super) fn to_json(&self) -> String {
        format!("{:#}\n", serde_json::json!(self))
    }

    pub(super) fn apply(
        &mut self,
        change: &Change,
        now: Timestamp,
    ) -> Result<Difference, SetError> {
        let before = self.keys.clone();
        match change {
            Change::Publish { keys, prune } => {
                let keys: Vec<_> = keys.iter().map(PublishedKey::from).collect();
                self.insert(&keys, &Owner::Broker, now)?;
                self.keys
                    .retain(|old| !prune || keys.iter().any(|new| new.kid == old.kid));
                self.check()?;
            }
            Change::Add {
                cluster,
                keys,
                replace,
            } => {
                let owner = Owner::Cluster(cluster.clone());
                self.insert(&keys.keys, &owner, now)?;
                let stays = |old: &PublishedKey| keys.keys.iter().any(|new| new.kid == old.kid);
                let mut had = before
                    .iter()
                    .filter(|old| old.is_owned_by(&owner))
                    .peekable();
                if had.peek().is_some() && !had.any(stays) && !replace {
                    return Err(SetError::Replaces(cluster.clone()));
                }
                self.keys
                    .retain(|old| !old.is_owned_by(&owner) || stays(old));
                self.check()?;
            }
            // A removal is not checked: it must work on a broken set, which it may be mending.
            Change::Remove(cluster) => {
                let owner = Owner::Cluster(cluster.clone());
                self.keys.retain(|old| !old.is_owned_by(&owner));
            }
            Change::RemoveKey(id) => self.keys.retain(|old| old.kid != *id),
        }
        let added = self
            .keys
            .iter()
            .filter(|key| !before.contains(key))
            .cloned()
            .collect();
        let mut removed = before;
        removed.retain(|old| self.keys.iter().all(|key| key.kid != old.kid));
        Ok(Difference {
            added,
            removed,
            result: self.clone(),
        })
    }

    fn insert(
        &mut self,
        keys: &[PublishedKey],
        owner: &Owner,
        now: Timestamp,
    ) -> Result<(), SetError> {
        if keys.is_empty() {
            return Err(SetError::NoKeys);
        }
        let mut owners = self.keys.iter().filter_map(PublishedKey::owner);
        if owners.any(|other| (*other == Owner::Broker) != (*owner == Owner::Broker)) {
            return Err(SetError::Mixed);
        }
        let now = Timestamp::from_second(now.as_second()).unwrap_or(now);
        for new in keys {
            new.check()?;
            let same = self.keys.iter().filter(|old| old.has_material(&new.jwk));
            if let Some(other) = same
                .filter_map(PublishedKey::owner)
                .find(|other| *other != owner)
            {
                return Err(SetError::Shared {
                    id: new.kid.clone(),
                    owner: other.clone(),
                });
            }
            match self.keys.iter_mut().find(|old| old.kid == new.kid) {
                Some(old) if !old.has_material(&new.jwk) => {
                    return Err(
                        new.problem("has the id of a different key that is already published")
                    );
                }
                // One that was published by hand is adopted.
                Some(old) => {
                    old.owner = Some(owner.clone());
                    old.published.get_or_insert(now);
                }
                None => {
                    let (owner, published) = (Some(owner.clone()), Some(now));
                    self.keys.push(PublishedKey {
                        owner,
                        published,
                        ..new.clone()
                    });
                }
            }
        }
        Ok(())
    }

    /// Whether STS would take the set.
    pub fn check(&self) -> Result<(), SetError> {
        let mut ids = HashSet::new();
        for key in &self.keys {
            key.check()?;
            if !ids.insert(&key.kid) {
                return Err(key.problem("is listed twice, and STS would use only the last"));
            }
        }
        for kind in ["RSA", "EC"] {
            let count = self
                .keys
                .iter()
                .filter(|key| key.text("kty") == Some(kind))
                .count();
            if count > MAX_KEYS_OF_A_KIND {
                return Err(SetError::TooMany { kind, count });
            }
        }
        Ok(())
    }
}

impl PublishedKey {
    /// Its `kid`.
    pub fn id(&self) -> &str {
        &self.kid
    }

    /// Its `alg`, or else its `kty`.
    pub fn algorithm(&self) -> &str {
        self.text("alg").or(self.text("kty")).unwrap_or_default()
    }

    /// Unknown if podcred did not publish it.
    pub fn owner(&self) -> Option<&Owner> {
        self.owner.as_ref()
    }

    /// Unknown if podcred did not publish it.
    pub fn published(&self) -> Option<Timestamp> {
        self.published
    }

    fn is_owned_by(&self, owner: &Owner) -> bool {
        self.owner() == Some(owner)
    }

    fn has_material(&self, jwk: &Map<String, Value>) -> bool {
        MATERIAL
            .iter()
            .all(|&member| self.jwk.get(member) == jwk.get(member))
    }

    fn check(&self) -> Result<(), SetError> {
        let size = |member| Some(URL_SAFE_NO_PAD.decode(self.text(member)?).ok()?.len());
        let algorithms: &[&str] = match (self.text("kty"), self.text("crv"), size("x"), size("y")) {
            (Some("RSA"), ..) if size("n") >= Some(256) && size("e") > Some(0) => {
                &["RS256", "RS384", "RS512"]
            }
            (Some("EC"), Some("P-256"), Some(32), Some(32)) => &["ES256"],
            (Some("EC"), Some("P-384"), Some(48), Some(48)) => &["ES384"],
            (Some("EC"), Some("P-521"), Some(66), Some(66)) => &["ES512"],
            _ => &[],
        };
        let problem = if ["d", "p", "q", "k"]
            .iter()
            .any(|&member| self.jwk.contains_key(member))
        {
            "holds private material, which must never be published"
        } else if self.kid.is_empty() {
            "has an empty kid"
        } else if self.jwk.contains_key("key_ops") {
            "has key_ops, which STS refuses"
        } else if algorithms.is_empty() {
            "is damaged, or is not RSA of 2048 bits or more, P-256, P-384 or P-521"
        } else if self
            .text("alg")
            .is_some_and(|alg| !algorithms.contains(&alg))
        {
            "has an alg that STS does not take for it"
        } else if self.text("use").is_some_and(|purpose| purpose != "sig") {
            "is not for signing"
        } else {
            return Ok(());
        };
        Err(self.problem(problem))
    }

    fn problem(&self, problem: &'static str) -> SetError {
        SetError::Key {
            id: format!("{:?}", self.kid),
            problem,
        }
    }

    fn text(&self, member: &str) -> Option<&str> {
        self.jwk.get(member)?.as_str()
    }
}

impl From<&PublicKey> for PublishedKey {
    fn from(key: &PublicKey) -> Self {
        let mut jwk = key.jwk().as_object().cloned().unwrap_or_default();
        jwk.shift_remove("kid");
        Self {
            kid: key.id().to_owned(),
            jwk,
            owner: None,
            published: None,
        }
    }
}

impl Difference {
    /// Whether the set is as it was.
    pub fn is_empty(&self) -> bool {
        self.added.is_empty() && self.removed.is_empty()
    }
}

impl TryFrom<String> for Owner {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        match text.strip_prefix("cluster:") {
            Some(name) => name.parse().map(Self::Cluster),
            None if text == "broker" => Ok(Self::Broker),
            None => Err(Invalid::new(
                &text,
                "is not an owner that this version knows",
            )),
        }
    }
}

impl From<Owner> for String {
    fn from(owner: Owner) -> Self {
        owner.to_string()
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Broker => f.write_str("broker"),
            Self::Cluster(name) => write!(f, "cluster:{name}"),
        }
    }
}

#[cfg(test)]
mod tests;
