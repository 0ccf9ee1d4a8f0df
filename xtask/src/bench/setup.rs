//! Set-up and registration as their numbers grow. Each verbs call is a round trip to the fake's process.

use std::time::Instant;

use anyhow::Result;
use braid_host::{Buffer, Memory};
use braid_suites::footprint::{self, Footprint, Table};

use super::spread::{in_turns, print_beside};

pub const ROWS: [&str; 2] = ["connections", "registration"];
const ROUNDS: usize = 3;

pub fn run(rows: &[&str]) -> Result<()> {
    rows.iter().for_each(|&row| if row == ROWS[0] { connections() } else { registration() });
    Ok(())
}

fn table(is_braid: bool) -> Table {
    if is_braid { Table::Braid } else { Table::Ib }
}

fn connections() {
    for count in [16, 1024] {
        println!("Both ends of one connection, as the mean over {count}");
        let results = in_turns(ROUNDS, |is_braid| footprint::of_connections(table(is_braid), count));
        let print = |what, figure: fn(&Footprint) -> f64| {
            print_beside(what, "IB", &results.each_ref().map(|all| all.iter().map(figure).collect()));
        };
        print("time, us", |it| it.time.as_secs_f64() * 1e6);
        print("resident, KiB", |it| it.resident_bytes as f64 / 1024.0);
        print("registered, KiB", |it| it.registered_bytes as f64 / 1024.0);
        print("queue entries", |it| it.queue_entries as f64);
        print("verbs objects", |it| it.objects as f64);
        print("descriptors", |it| it.descriptors as f64);
    }
}

fn registration() {
    for live in [100, 10_000] {
        println!("regMr and deregMr of one page, among {live} live regions");
        let results = in_turns(ROUNDS, |is_braid| time_registration(table(is_braid), live));
        for (index, what) in ["a registered page, ns", "a new page, ns"].into_iter().enumerate() {
            print_beside(what, "IB", &results.each_ref().map(|all| all.iter().map(|it| it[index]).collect()));
        }
    }
}

/// The live regions are every other page. A new page reaches the fake, and a registered one only the cache.
fn time_registration(table: Table, live: usize) -> [f64; 2] {
    table.ask(live, |(table, live), parent| {
        const PAGE: usize = 4096;

        let (send, _recv) = table.init().pair(0, 1).unwrap();
        let buffer = Buffer::host(2 * live * PAGE).unwrap();
        let register = |page: usize| {
            send.registrar().register_as(&buffer, page * PAGE..(page + 1) * PAGE, Memory::Host).unwrap()
        };
        let _regions: Vec<_> = (0..live).map(|index| register(2 * index)).collect();
        let mut state = 1_usize;
        // A new page comes second, since freeing one leaves IB's cache out of order, and it then misses.
        parent.send(&[(0, 20_000), (1, 2000)].map(|(is_new, calls)| {
            let start = Instant::now();
            for _ in 0..calls {
                // A random order, which a branch predictor cannot learn even for a few regions.
                state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                register((state >> 33) % live * 2 + is_new).deregister().unwrap();
            }
            start.elapsed().as_secs_f64() * 1e9 / f64::from(calls)
        }));
    })
}
