//! What the types that are parsed from people's text have in common.

/// Text that is not what its place needs.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{shown:?} {problem}")]
pub struct Invalid {
    shown: String,
    problem: String,
}

impl Invalid {
    /// Enough to recognise a role ARN, and few enough for an admission warning or an Event.
    const SHOWN_CHARACTERS: usize = 120;

    /// `problem` continues a sentence that begins with the text, and gives the remedy.
    pub fn new(text: &str, problem: impl Into<String>) -> Self {
        let mut shown: String = text.chars().take(Self::SHOWN_CHARACTERS).collect();
        if shown.len() < text.len() {
            shown.push_str("...");
        }
        let problem = problem.into();
        Self { shown, problem }
    }
}

/// Gives a type with `FromStr` and `as_str` its `Display`, and makes it a string to serde.
macro_rules! text_type {
    ($name:ty) => {
        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_str(self.as_str())
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                let text = String::deserialize(from)?;
                text.trim().parse().map_err(serde::de::Error::custom)
            }
        }
    };
}

/// Declares an enum whose variants are each one fixed word.
macro_rules! word_enum {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $word:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum $name {
            $($(#[$variant_doc])* $variant,)+
        }

        impl $name {
            /// Every variant, in the order of declaration.
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            /// The word that people and programs see.
            pub const fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)+
                }
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Invalid;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                match text {
                    $($word => Ok(Self::$variant),)+
                    _ => Err($crate::Invalid::new(
                        text,
                        format!("is not one of {}", [$($word),+].join(", ")),
                    )),
                }
            }
        }

        $crate::text::text_type!($name);
    };
}

pub(crate) use {text_type, word_enum};

/// The characters of IAM's role names and session names.
pub(crate) fn is_iam_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_+=,.@-".contains(character)
}
