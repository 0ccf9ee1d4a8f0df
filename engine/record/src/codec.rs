//! Fields as bytes. A record's missing last fields read as zeros, and its extra ones are skipped.

use crate::Nanos;

/// A nested list or a text is never longer than this.
const MOST_ITEMS: usize = 4096;

/// The times that the next ones in a record are stored against.
#[derive(Clone, Copy)]
pub(crate) struct Bases {
    host: Nanos,
    gpu: Nanos,
}

pub(crate) struct Output<'a> {
    pub bytes: &'a mut Vec<u8>,
    bases: Bases,
}

pub(crate) struct Input<'a> {
    pub bytes: &'a [u8],
    bases: Bases,
}

impl<'a> Output<'a> {
    pub fn new(bytes: &'a mut Vec<u8>, block_time: Nanos) -> Self {
        Self { bytes, bases: Bases { host: block_time, gpu: 0 } }
    }

    #[inline]
    pub fn number(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.bytes.push(value.to_le_bytes()[0] | 0x80);
            value >>= 7;
        }
        self.bytes.push(value.to_le_bytes()[0]);
    }

    /// Writes fields behind their length. Their times do not move the bases of what follows.
    #[inline]
    pub fn framed(&mut self, fields: impl FnOnce(&mut Output<'_>)) {
        let start = self.bytes.len();
        self.bytes.push(0);
        fields(&mut Output { bytes: self.bytes, bases: self.bases });
        match self.bytes.len() - start - 1 {
            short @ ..0x80 => self.bytes[start] = short.to_le_bytes()[0],
            long => {
                let mut length = Vec::new();
                Output::new(&mut length, 0).number(long as u64);
                self.bytes.splice(start..=start, length);
            }
        }
    }
}

impl<'a> Input<'a> {
    pub fn new(bytes: &'a [u8], block_time: Nanos) -> Self {
        Self { bytes, bases: Bases { host: block_time, gpu: 0 } }
    }

    #[inline(always)]
    pub fn number(&mut self) -> Option<u64> {
        let Some((&first, rest)) = self.bytes.split_first() else { return Some(0) };
        if first < 0x80 {
            self.bytes = rest;
            return Some(first.into());
        }
        let mut value = u64::from(first & 0x7f);
        for (index, &byte) in rest.iter().enumerate().take(9) {
            value |= u64::from(byte & 0x7f) << (7 * index + 7);
            if byte < 0x80 {
                self.bytes = &rest[index + 1..];
                return Some(value);
            }
        }
        None
    }

    #[inline]
    pub fn framed(&mut self) -> Option<Self> {
        let length = self.number()?.try_into().ok()?;
        let (bytes, rest) = self.bytes.split_at_checked(length)?;
        self.bytes = rest;
        Some(Self { bytes, bases: self.bases })
    }
}

/// A way to store a `T`.
pub(crate) trait Codec<T> {
    fn put(value: &T, output: &mut Output<'_>);
    fn get(input: &mut Input<'_>) -> Option<T>;
}

/// The way that a type has by itself.
pub(crate) struct Plain;

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl Codec<$type> for Plain {
            #[inline]
            fn put(value: &$type, output: &mut Output<'_>) {
                output.number((*value).into());
            }

            #[inline(always)]
            fn get(input: &mut Input<'_>) -> Option<$type> {
                input.number()?.try_into().ok()
            }
        }

        impl Codec<Option<$type>> for Plain {
            #[inline]
            fn put(value: &Option<$type>, output: &mut Output<'_>) {
                output.number(value.map_or(0, |value| u64::from(value).saturating_add(1)));
            }

            #[inline(always)]
            fn get(input: &mut Input<'_>) -> Option<Option<$type>> {
                input.number()?.checked_sub(1).map(TryInto::try_into).transpose().ok()
            }
        }
    )*};
}

numbers!(u32, u64);

impl Codec<bool> for Plain {
    #[inline]
    fn put(value: &bool, output: &mut Output<'_>) {
        output.number((*value).into());
    }

    #[inline(always)]
    fn get(input: &mut Input<'_>) -> Option<bool> {
        Some(input.number()? != 0)
    }
}

impl Codec<String> for Plain {
    fn put(value: &String, output: &mut Output<'_>) {
        let text = &value[..value.floor_char_boundary(MOST_ITEMS)];
        output.framed(|output| output.bytes.extend(text.as_bytes()));
    }

    fn get(input: &mut Input<'_>) -> Option<String> {
        let bytes = input.framed()?.bytes;
        (bytes.len() <= MOST_ITEMS).then(|| String::from_utf8_lossy(bytes).into_owned())
    }
}

impl<T> Codec<Vec<T>> for Plain
where
    Self: Codec<T>,
{
    fn put(items: &Vec<T>, output: &mut Output<'_>) {
        output.framed(|output| items.iter().take(MOST_ITEMS).for_each(|item| Self::put(item, output)));
    }

    fn get(input: &mut Input<'_>) -> Option<Vec<T>> {
        let (mut input, mut items) = (input.framed()?, Vec::new());
        while !input.bytes.is_empty() && items.len() < MOST_ITEMS {
            items.push(<Self as Codec<T>>::get(&mut input)?);
        }
        input.bytes.is_empty().then_some(items)
    }
}

/// A time on the host's clock, stored as its distance from the one before.
pub(crate) struct Host;
/// The same, on the GPU's clock.
pub(crate) struct Gpu;

macro_rules! clocks {
    ($($clock:ident: $base:ident),*) => {$(
        impl Codec<Option<Nanos>> for $clock {
            #[inline]
            fn put(time: &Option<Nanos>, output: &mut Output<'_>) {
                let Some(time) = *time else { return output.number(0) };
                let step = time.wrapping_sub(output.bases.$base).cast_signed();
                // Zero stands for no time, so the one step that would wrap to it is stored a nanosecond off.
                let step = step.max(i64::MIN + 1);
                output.bases.$base = output.bases.$base.wrapping_add_signed(step);
                output.number((step << 1 ^ step >> 63).cast_unsigned() + 1);
            }

            #[inline(always)]
            fn get(input: &mut Input<'_>) -> Option<Option<Nanos>> {
                Some(input.number()?.checked_sub(1).map(|folded| {
                    let step = (folded >> 1) ^ (folded & 1).wrapping_neg();
                    input.bases.$base = input.bases.$base.wrapping_add(step);
                    input.bases.$base
                }))
            }
        }
    )*};
}

clocks!(Host: host, Gpu: gpu);

impl Codec<Nanos> for Host {
    #[inline]
    fn put(time: &Nanos, output: &mut Output<'_>) {
        Self::put(&Some(*time), output);
    }

    #[inline(always)]
    fn get(input: &mut Input<'_>) -> Option<Nanos> {
        Some(<Self as Codec<Option<Nanos>>>::get(input)?.unwrap_or(0))
    }
}

/// Declares structures that are stored field by field, in this order. Only ever add fields, at the end.
macro_rules! structures {
    (@codec) => { $crate::codec::Plain };
    (@codec $clock:ident) => { $crate::codec::$clock };
    ($($(#[$meta:meta])* pub struct $name:ident {
        $($(#[$field_meta:meta])* pub $field:ident: $type:ty $(as $clock:ident)?,)*
    })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        pub struct $name {
            $($(#[$field_meta])* pub $field: $type,)*
        }

        impl $crate::codec::Codec<$name> for $crate::codec::Plain {
            #[inline]
            fn put(value: &$name, output: &mut $crate::codec::Output<'_>) {
                output.framed(|output| {
                    $(<structures!(@codec $($clock)?) as $crate::codec::Codec<$type>>::put(&value.$field, output);)*
                });
            }

            #[inline]
            fn get(input: &mut $crate::codec::Input<'_>) -> Option<$name> {
                let input = &mut input.framed()?;
                Some($name {
                    $($field: <structures!(@codec $($clock)?) as $crate::codec::Codec<$type>>::get(input)?,)*
                })
            }
        }
    )*};
}

/// Declares enumerations that are stored by number. A number from a later release reads as `Other`.
macro_rules! codes {
    ($($(#[$meta:meta])* pub enum $name:ident {
        $($(#[$variant_meta:meta])* $variant:ident = $code:literal $text:literal,)*
    })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(u8)]
        pub enum $name {
            /// None, or one that this release does not know.
            #[default]
            Other = 0,
            $($(#[$variant_meta])* $variant = $code,)*
        }

        impl $name {
            /// Every one but `Other`.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self {
                    Self::Other => "other",
                    $(Self::$variant => $text,)*
                }
            }

            pub fn from_name(name: &str) -> Self {
                Self::ALL.iter().copied().find(|it| it.name().eq_ignore_ascii_case(name)).unwrap_or_default()
            }

            #[inline]
            pub fn from_code(code: u64) -> Self {
                match code {
                    $($code => Self::$variant,)*
                    _ => Self::Other,
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }

        impl $crate::codec::Codec<$name> for $crate::codec::Plain {
            #[inline]
            fn put(value: &$name, output: &mut $crate::codec::Output<'_>) {
                output.number(*value as u64);
            }

            #[inline(always)]
            fn get(input: &mut $crate::codec::Input<'_>) -> Option<$name> {
                input.number().map($name::from_code)
            }
        }
    )*};
}

pub(crate) use {codes, structures};
