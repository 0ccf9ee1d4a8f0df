//! Exact counts that must not grow, on the fake verbs library.

use braid_fake_verbs::Control;
use braid_suites::costs::callgrind::{self, Counts};
use braid_suites::costs::nic::{self, COUNTS};
use braid_suites::costs::work::{Bench, IN_FLIGHT, REPEATS};

#[test]
fn a_message_asks_less_of_the_nics_than_with_nccls_own_transport() {
    for strands in [1, 4] {
        let [braid, stock] = [0, 1].map(|table| nic::per_message(table, strands, IN_FLIGHT).unwrap());
        println!("{COUNTS:?} on {strands}: {braid:.2?}, and {stock:.2?} for IB");
        assert!(braid.iter().zip(stock).all(|(&ours, theirs)| 0.0 < ours && ours < theirs));
    }
}

/// The provider is a fake, so only the libraries' own instructions are compared.
#[test]
fn the_librarys_own_instructions_stay_a_share_of_nccls() {
    const SHARES: [(&str, f64); 4] =
        [("message", 0.65), ("large-message", 1.15), ("idle-test", 0.9), ("idle-isend", 0.5)];
    let (counts, (_fabric, process)) = (Counts::prepare("test").unwrap(), nic::one_host(1).unwrap());
    process.under(counts.callgrind()).run((), |(), _| {
        let (contexts, fabric) = ([0, 1].map(|table| nic::open(table).unwrap()), Control::attach());
        for (row, context) in SHARES.iter().flat_map(|(row, _)| contexts.iter().map(move |it| (row, it))) {
            Bench { context, devices: [0, 1], settle: &|| nic::settle(&fabric) }.run(row).unwrap();
            callgrind::end_part();
        }
    });
    let libraries = nic::libraries().unwrap();
    let shares = SHARES.into_iter().enumerate().map(|(index, (row, most))| {
        let own = |table: usize| {
            counts.of(2 * index + table, &libraries[table]).unwrap()[0] as f64 / REPEATS as f64
        };
        println!("{row}: {:.0} instructions, and {:.0} for IB", own(0), own(1));
        own(0) <= most * own(1)
    });
    assert_eq!(Vec::from_iter(shares), [true; 4]);
}
