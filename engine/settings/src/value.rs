//! From a variable's text to its value.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Transport {
    #[default]
    Auto,
    Rdma,
    Tcp,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Family {
    #[default]
    V4,
    V6,
}

impl Family {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

/// How deep the profiler looks. Each level includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    #[default]
    Operations,
    Proxy,
    Steps,
    All,
}

impl Level {
    pub const NAMES: [(&str, Self); 4] = [
        ("operations", Self::Operations),
        ("proxy", Self::Proxy),
        ("steps", Self::Steps),
        ("all", Self::All),
    ];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].0
    }
}

impl std::str::FromStr for Level {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text, None).map_err(|Fault(problem, _)| format!("{:?} {problem}", text.trim()))
    }
}

/// An address, and how many of its leading bits count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subnet(pub IpAddr, pub u32);

impl Subnet {
    pub fn contains(self, address: IpAddr) -> bool {
        match (self.0, address) {
            (IpAddr::V4(ours), IpAddr::V4(theirs)) => {
                (ours.to_bits() ^ theirs.to_bits()).leading_zeros() >= self.1
            }
            (IpAddr::V6(ours), IpAddr::V6(theirs)) => {
                (ours.to_bits() ^ theirs.to_bits()).leading_zeros() >= self.1
            }
            _ => false,
        }
    }
}

type Range = Option<RangeInclusive<i64>>;

/// What is wrong with a text, and the value to use all the same, if there is one.
pub(super) struct Fault<T>(String, Option<T>);

pub(super) trait Value: Sized {
    fn parse(text: &str, range: Range) -> Result<Self, Fault<Self>>;
}

pub(super) struct Reader<'a> {
    pub variables: &'a [(String, String)],
    pub warnings: Vec<String>,
    pub errors: Vec<String>,
}

impl Reader<'_> {
    pub fn read<T: Value + Default>(&mut self, name: &str, default: &str, range: Range) -> T {
        let ours = name.starts_with("BRAID_");
        let raw =
            self.variables.iter().find(|variable| variable.0 == name).map_or("", |variable| &variable.1);
        let text = if ours { raw.trim().trim_matches(['"', '\'']).trim() } else { raw };
        let default = T::parse(default, range.clone()).unwrap_or_default();
        if text.is_empty() {
            return default;
        }
        T::parse(text, range).unwrap_or_else(|Fault(problem, value)| {
            let value = value.filter(|_| !ours);
            match (ours, &value) {
                (true, _) => self.errors.push(format!("{name}={raw:?} {problem}")),
                (false, Some(_)) => {
                    self.warnings.push(format!("{name}={raw:?} {problem}; using the nearest reading"))
                }
                (false, None) => self.warnings.push(format!("{name}={raw:?} {problem}; ignoring it")),
            }
            value.unwrap_or(default)
        })
    }
}

/// Reads like `strtoll` with base detection. Gives the number and whether it was all of the text.
fn leading_number(text: &str) -> (i64, bool) {
    let text = text.trim();
    let (negative, digits) = match text.strip_prefix('-') {
        Some(rest) => (true, rest),
        None => (false, text.strip_prefix('+').unwrap_or(text)),
    };
    let (radix, digits) = match digits.strip_prefix("0x").or(digits.strip_prefix("0X")) {
        Some(hex) => (16, hex),
        None => (if digits.starts_with('0') { 8 } else { 10 }, digits),
    };
    let end = digits.find(|digit: char| !digit.is_digit(radix)).unwrap_or(digits.len());
    let size = if end == 0 { 0 } else { i64::from_str_radix(&digits[..end], radix).unwrap_or(i64::MAX) };
    (if negative { -size } else { size }, end > 0 && end == digits.len())
}

fn number<T>(text: &str, range: RangeInclusive<i64>, convert: impl Fn(i64) -> T) -> Result<T, Fault<T>> {
    let (number, whole) = leading_number(text);
    let (low, high) = range.into_inner();
    let value = convert(number.clamp(low, high));
    if !whole {
        Err(Fault(format!("is not a whole number, and reads as {number}"), Some(value)))
    } else if !(low..=high).contains(&number) {
        Err(Fault(format!("is out of the range {low} to {high}"), (number > 0).then_some(value)))
    } else {
        Ok(value)
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Value for $type {
            fn parse(text: &str, range: Range) -> Result<Self, Fault<Self>> {
                number(text, range.unwrap_or(0..=Self::MAX.into()), |value| value.try_into().unwrap_or(Self::MAX))
            }
        }
    )*};
}

integers!(u8, u16, u32);

impl Value for bool {
    fn parse(text: &str, _: Range) -> Result<Self, Fault<Self>> {
        number(text, i64::MIN..=i64::MAX, |value| value != 0)
    }
}

impl Value for Duration {
    fn parse(text: &str, range: Range) -> Result<Self, Fault<Self>> {
        number(text, range.unwrap_or(0..=i64::MAX), |millis| Self::from_millis(millis.unsigned_abs()))
    }
}

impl Value for String {
    fn parse(text: &str, _: Range) -> Result<Self, Fault<Self>> {
        Ok(text.into())
    }
}

impl<T: Value> Value for Option<T> {
    fn parse(text: &str, range: Range) -> Result<Self, Fault<Self>> {
        if text.is_empty() || matches!(leading_number(text), (..0, true)) {
            return Ok(None);
        }
        T::parse(text, range).map(Some).map_err(|Fault(problem, value)| Fault(problem, value.map(Some)))
    }
}

fn one_of<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, Fault<T>> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
    let names = || choices.iter().map(|choice| choice.0).collect::<Vec<_>>().join(", ");
    found.map(|choice| choice.1).ok_or_else(|| Fault(format!("is not one of {}", names()), None))
}

impl Value for Transport {
    fn parse(text: &str, _: Range) -> Result<Self, Fault<Self>> {
        one_of(text, &[("auto", Self::Auto), ("rdma", Self::Rdma), ("tcp", Self::Tcp)])
    }
}

impl Value for Level {
    fn parse(text: &str, _: Range) -> Result<Self, Fault<Self>> {
        one_of(text, &Self::NAMES)
    }
}

impl Value for Family {
    fn parse(text: &str, _: Range) -> Result<Self, Fault<Self>> {
        one_of(text, &[("AF_INET", Self::V4), ("AF_INET6", Self::V6)])
    }
}

impl Value for Subnet {
    fn parse(text: &str, _: Range) -> Result<Self, Fault<Self>> {
        let parts = text.trim().split_once('/');
        let subnet = parts.and_then(|(address, bits)| Some(Self(address.parse().ok()?, bits.parse().ok()?)));
        let fits = |subnet: &Self| subnet.1 <= if subnet.0.is_ipv4() { 32 } else { 128 };
        subnet.filter(fits).ok_or_else(|| Fault("is not a range such as 192.0.2.0/24".into(), None))
    }
}
