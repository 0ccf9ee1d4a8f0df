//! What a verbs connection and a registration take, beside NCCL's `IB` on the fake library.

use braid_fake_verbs::Control;
use braid_host::{Buffer, Memory};
use braid_suites::footprint::{self, Footprint, Table};

#[test]
fn a_connection_takes_no_more_among_many_and_less_than_one_of_ib() {
    let counts = |it: Footprint| [it.registered_bytes, it.queue_entries, it.objects, it.descriptors];
    let [few, many] = [16, 128].map(|count| footprint::of_connections(Table::Braid, count));
    let ib = footprint::of_connections(Table::Ib, 16);
    assert_eq!(counts(few), counts(many));
    assert_eq!((few.objects, few.descriptors), (6, 2));
    assert!(counts(few).into_iter().zip(counts(ib)).all(|(ours, theirs)| ours <= theirs), "{few:?} {ib:?}");
    assert!(many.resident_bytes < ib.resident_bytes / 2, "{many:?} {ib:?}");
}

#[test]
fn memory_that_is_registered_already_never_reaches_the_nic_among_many_regions() {
    let [first, again]: [usize; 2] = Table::Braid.ask(2000, |(table, live), parent| {
        const SPAN: usize = 64 << 10;
        let (send, _recv) = table.init().pair(0, 1).unwrap();
        let buffer = Buffer::host(live * SPAN).unwrap();
        let mut regions = Vec::new();
        parent.send(&[0, 100].map(|inset| {
            let before = Control::attach().report("*").regions.len();
            for range in (0..live).map(|index| index * SPAN + inset..(index + 1) * SPAN - inset) {
                regions.push(send.registrar().register_as(&buffer, range, Memory::Host).unwrap());
            }
            Control::attach().report("*").regions.len() - before
        }));
    });
    assert_eq!((first, again), (2000, 0));
}
