//! AWS partitions and their regions.

use std::str::FromStr;

use crate::Invalid;
use crate::text::{text_type, word_enum};

word_enum! {
    /// A group of regions with its own accounts, and the second field of an ARN.
    Partition {
        /// The commercial regions.
        Aws = "aws",
        /// China.
        China = "aws-cn",
        /// GovCloud (US).
        GovCloud = "aws-us-gov",
        /// The European Sovereign Cloud.
        Eusc = "aws-eusc",
        /// US ISO.
        Iso = "aws-iso",
        /// US ISOB.
        IsoB = "aws-iso-b",
        /// EU ISOE.
        IsoE = "aws-iso-e",
        /// US ISOF.
        IsoF = "aws-iso-f",
    }
}

impl Partition {
    /// The domain under which the partition's endpoints stand.
    pub const fn dns_suffix(self) -> &'static str {
        self.facts().1
    }

    /// The region that the partition's global services, such as IAM, sign for.
    pub fn default_region(self) -> Region {
        Region(self.facts().2.into())
    }

    /// How its regions' names begin, its domain, and its default region.
    const fn facts(self) -> (&'static str, &'static str, &'static str) {
        match self {
            Self::Aws => ("", "amazonaws.com", "us-east-1"),
            Self::China => ("cn-", "amazonaws.com.cn", "cn-northwest-1"),
            Self::GovCloud => ("us-gov-", "amazonaws.com", "us-gov-west-1"),
            Self::Eusc => ("eusc-", "amazonaws.eu", "eusc-de-east-1"),
            Self::Iso => ("us-iso-", "c2s.ic.gov", "us-iso-east-1"),
            Self::IsoB => ("us-isob-", "sc2s.sgov.gov", "us-isob-east-1"),
            Self::IsoE => ("eu-isoe-", "cloud.adc-e.uk", "eu-isoe-west-1"),
            Self::IsoF => ("us-isof-", "csp.hci.ic.gov", "us-isof-south-1"),
        }
    }
}

/// A region's name. Any DNS label passes, since new regions appear and MinIO has its own.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Region(Box<str>);

impl Region {
    /// The name.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The partition that the name belongs to.
    pub fn partition(&self) -> Partition {
        // The commercial partition is first, and its empty prefix takes what is left.
        let mut last_first = Partition::ALL.iter().rev().copied();
        last_first
            .find(|partition| self.0.starts_with(partition.facts().0))
            .unwrap_or(Partition::Aws)
    }
}

impl FromStr for Region {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let is_word = |word: &str| {
            !word.is_empty() && word.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9'))
        };
        if text.len() > 63 || !text.split('-').all(is_word) {
            return Err(Invalid::new(
                text,
                "is not a region; write one like eu-west-1",
            ));
        }
        Ok(Self(text.into()))
    }
}

text_type!(Region);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_default_region_is_in_its_own_partition() {
        for partition in Partition::ALL {
            assert_eq!(partition.default_region().partition(), *partition);
        }
    }

    #[test]
    fn a_region_cannot_redirect_an_endpoint() {
        for text in ["", "evil.example/", "eu west", "EU-WEST-1", "-a", "$(X)"] {
            assert!(text.parse::<Region>().is_err(), "{text}");
        }
    }
}
