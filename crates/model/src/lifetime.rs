//! How long a credential lasts.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{DurationText, Invalid};

/// A session's length, within STS's limits. Read from `1h`, `90m`, `1h30m` or plain seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Lifetime(u32);

impl Lifetime {
    /// The shortest session that STS gives.
    pub const MIN: Self = Self(900);
    /// STS's default, and the longest that a role allows until it is told otherwise.
    pub const DEFAULT: Self = Self(3600);
    /// The longest session that STS gives.
    pub const MAX: Self = Self(43_200);

    /// Fails outside [`Self::MIN`] and [`Self::MAX`].
    pub fn from_seconds(seconds: i64) -> Result<Self, Invalid> {
        seconds.to_string().parse()
    }

    /// The length in seconds.
    pub const fn seconds(self) -> u32 {
        self.0
    }

    /// The length.
    pub const fn duration(self) -> Duration {
        Duration::from_secs(self.0 as u64)
    }
}

impl Default for Lifetime {
    fn default() -> Self {
        Self::DEFAULT
    }
}

const UNITS: [(char, u32); 3] = [('h', 3600), ('m', 60), ('s', 1)];

impl FromStr for Lifetime {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let seconds = total_seconds(text).ok_or_else(|| {
            Invalid::new(
                text,
                "is not a duration; write one like 1h, 90m, 1h30m or 3600",
            )
        })?;
        u32::try_from(seconds)
            .ok()
            .map(Self)
            .filter(|lifetime| (Self::MIN..=Self::MAX).contains(lifetime))
            .ok_or_else(|| Invalid::new(text, "is outside STS's limits; use 15m to 12h"))
    }
}

/// The grammar is narrower than a date library's, so that the CRD's rule can be the same.
fn total_seconds(text: &str) -> Option<u64> {
    let number = |digits: &str| {
        let is_plain = digits.bytes().all(|byte| byte.is_ascii_digit());
        digits
            .parse::<u32>()
            .ok()
            .filter(|_| is_plain)
            .map(u64::from)
    };
    if !text.ends_with(['h', 'm', 's']) {
        return number(text);
    }
    let (mut rest, mut total) = (text, 0);
    for (unit, size) in UNITS {
        if let Some((digits, after)) = rest.split_once(unit) {
            total += number(digits)? * u64::from(size);
            rest = after;
        }
    }
    rest.is_empty().then_some(total)
}

impl fmt::Display for Lifetime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rest = self.0;
        for (unit, size) in UNITS {
            if rest >= size {
                write!(f, "{}{unit}", rest / size)?;
                rest %= size;
            }
        }
        Ok(())
    }
}

impl Serialize for Lifetime {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Lifetime {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        DurationText::deserialize(from)?
            .parse()
            .map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_spelling() {
        for (text, seconds) in [
            ("1h", 3600),
            ("90m", 5400),
            ("1h30m", 5400),
            ("900", 900),
            ("901s", 901),
            ("12h0m0s", 43_200),
        ] {
            let lifetime: Lifetime = text.parse().unwrap();
            assert_eq!(lifetime.seconds(), seconds);
            assert_eq!(lifetime.to_string().parse(), Ok(lifetime));
        }
    }

    #[test]
    fn refuses_the_rest() {
        for text in [
            "",
            "h",
            "1d",
            "30m1h",
            "+900",
            "1.5h",
            "1h30",
            "899",
            "12h1s",
            "4294967295h",
        ] {
            assert!(text.parse::<Lifetime>().is_err(), "{text}");
        }
    }
}
