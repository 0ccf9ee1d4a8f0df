//! What records say.

mod links;
mod operations;
mod process;

pub use links::*;
pub use operations::*;
pub use process::*;

use crate::codec::{Codec, Input, Output, Plain};

macro_rules! records {
    ($($name:ident = $tag:literal,)*) => {
        /// One entry in a file.
        ///
        /// Each file of a series says again what still stands: its source, depth, communicators, totals, strands,
        /// their last samples, and absences. A repeat replaces the earlier one.
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub enum Record {
            $($name($name),)*
        }

        $(impl From<$name> for Record {
            fn from(record: $name) -> Self {
                Self::$name(record)
            }
        })*

        impl Record {
            pub(crate) fn put(&self, output: &mut Output<'_>) {
                match self {
                    $(Self::$name(record) => {
                        output.number($tag);
                        Plain::put(record, output);
                    })*
                }
            }

            /// Gives `Some(None)` for a kind that this release does not know.
            #[inline]
            pub(crate) fn get(input: &mut Input<'_>) -> Option<Option<Self>> {
                Some(match input.number()? {
                    $($tag => Some(Self::$name(Plain::get(input)?)),)*
                    _ => input.framed().map(|_| None)?,
                })
            }
        }
    };
}

records! {
    Source = 1,
    Depth = 2,
    Beat = 3,
    Losses = 4,
    End = 5,
    Absence = 6,
    Communicator = 7,
    Operation = 8,
    Total = 9,
    Span = 10,
    Strand = 11,
    StrandSample = 12,
    Failover = 13,
    Throughput = 14,
}
