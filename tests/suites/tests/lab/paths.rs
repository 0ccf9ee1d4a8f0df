//! Bonds, failover and recovery on Soft-RoCE. Each case waits for an effect, and none for a speed.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};
use std::{hint, thread};

use anyhow::{Result, ensure};
use braid_rig::build;
use braid_rig::lab::Guest;
use braid_rig::lab::network::{self, Bond, Cut, Rail, Wire, ip};
use braid_suites::Process;
use braid_suites::transfer::{Setup, Table, Transfer};

const SIZE: usize = 64 << 10;
const FIRST_DEVICE: Setup = Setup { table: Table::Braid, size: SIZE, fused: false };
const FUSED: Setup = Setup { fused: true, ..FIRST_DEVICE };
/// More messages than are ever in flight.
const MANY: usize = 16;

struct Lab {
    rails: Vec<Rail>,
    bond: Bond,
}

type Case = fn(&mut Lab) -> Result<()>;

macro_rules! named {
    ($($case:ident),* $(,)?) => { [$((stringify!($case), $case as Case)),*] };
}

#[test]
fn a_connection_uses_a_whole_bond_and_outlives_its_paths() {
    build::staged_net_plugin().unwrap();
    Process::new().run_in(&Guest::new(), (), |(), _| {
        let mut lab = Lab { rails: network::rails(2).unwrap(), bond: network::bond().unwrap() };
        for wire in lab.rails.iter_mut().map(|rail| &mut rail.wire).chain(&mut lab.bond.members) {
            wire.set_rate(Some(32)).unwrap();
        }
        // A case that fails may leave a wire cut, so the first failure ends the test.
        for (name, case) in named![
            f13_a_bond_is_found_and_both_members_carry_data,
            overloaded_cores_put_no_byte_on_tcp,
            a_receiver_that_is_stopped_for_5_s_puts_no_byte_on_tcp,
            traffic_moves_to_tcp_and_back_when_the_only_rail_is_lost,
            a_standby_takes_over,
            f04_a_rail_is_used_again_after_its_gid_has_moved,
            a_standby_takes_over_when_the_socket_is_lost_with_the_rail,
        ] {
            let start = Instant::now();
            case(&mut lab).unwrap_or_else(|error| panic!("{name}: {error:#}"));
            println!("{name}: {:.1?}", start.elapsed());
        }
    });
}

fn rdma_only() -> Process {
    Process::new().env("BRAID_TRANSPORT", "rdma")
}

/// Waits until many more messages have arrived, and each of `wires` has carried as much.
fn await_traffic(transfer: &mut Transfer, wires: &[&Wire]) -> Result<()> {
    let counts = || wires.iter().map(|wire| wire.carried()).collect::<Result<Vec<_>>>();
    transfer.refresh();
    let (arrived, before) = (transfer.arrivals.len(), counts()?);
    transfer.wait_until(&format!("traffic on {wires:?}"), |transfer| {
        let all_carry = counts()?.iter().zip(&before).all(|(now, then)| now - then >= (MANY * SIZE) as u64);
        Ok(all_carry && transfer.arrivals.len() >= arrived + MANY)
    })
}

/// Waits for a line with all of `parts`.
fn await_line(transfer: &mut Transfer, parts: &[&str]) -> Result<()> {
    transfer.wait_until(&format!("a line with {parts:?}"), |transfer| {
        Ok(transfer.lines_with("").any(|line| parts.iter().all(|part| line.contains(part))))
    })
}

/// Ends the transfer, whose closing lines must count every byte on RDMA.
fn finish_without_tcp(mut transfer: Transfer) -> Result<()> {
    transfer.finish()?;
    let (on_rdma, on_tcp) = (transfer.strand_bytes("rxe"), transfer.strand_bytes("TCP"));
    let counts = format!("of {} bytes, RDMA carried {on_rdma} and TCP {on_tcp}", transfer.bytes());
    ensure!(on_rdma >= transfer.bytes() && on_tcp == 0, "{counts}\n{}", transfer.text());
    Ok(())
}

fn f13_a_bond_is_found_and_both_members_carry_data(Lab { bond, .. }: &mut Lab) -> Result<()> {
    let mut transfer = Transfer::start(&rdma_only(), FIRST_DEVICE, &[&bond.devices]);
    await_line(&mut transfer, &["version", "bond bond0 (balance-xor: a0 up, a1 up)"])?;
    await_traffic(&mut transfer, &[&bond.members[0], &bond.members[1]])?;
    bond.members[0].cut(Cut::Unplug)?;
    await_line(&mut transfer, &["a0 down", "is degraded"])?;
    await_traffic(&mut transfer, &[&bond.members[1]])?;
    bond.members[0].restore(Cut::Unplug)?;
    await_line(&mut transfer, &["bond0", "is whole again"])?;
    finish_without_tcp(transfer)
}

fn overloaded_cores_put_no_byte_on_tcp(Lab { rails, .. }: &mut Lab) -> Result<()> {
    const SPINNERS: usize = 8;
    let mut transfer = Transfer::start(&Process::new(), FIRST_DEVICE, &[&rails[0].devices]);
    let until = Instant::now() + Duration::from_secs(5);
    let spin = move || {
        while Instant::now() < until {
            (0..100_000).for_each(|turn| _ = hint::black_box(turn));
        }
    };
    let spinners = [(); SPINNERS].map(|()| thread::spawn(spin));
    await_traffic(&mut transfer, &[&rails[0].wire])?;
    spinners.into_iter().for_each(|spinner| spinner.join().unwrap());
    finish_without_tcp(transfer)
}

fn a_receiver_that_is_stopped_for_5_s_puts_no_byte_on_tcp(Lab { rails, .. }: &mut Lab) -> Result<()> {
    let mut transfer = Transfer::start(&Process::new(), FUSED, &[&rails[0].devices, &rails[1].devices]);
    let wires = [&rails[0].wire, &rails[1].wire];
    await_traffic(&mut transfer, &wires)?;
    transfer.receiver.stop();
    thread::sleep(Duration::from_secs(5));
    transfer.receiver.resume();
    await_traffic(&mut transfer, &wires)?;
    finish_without_tcp(transfer)
}

fn traffic_moves_to_tcp_and_back_when_the_only_rail_is_lost(Lab { rails, .. }: &mut Lab) -> Result<()> {
    let Rail { devices, wire } = &mut rails[0];
    for cut in [Cut::Silent, Cut::Unplug] {
        let mut transfer = Transfer::start(&Process::new(), FIRST_DEVICE, &[devices]);
        await_traffic(&mut transfer, &[wire])?;
        wire.cut(cut)?;
        await_line(&mut transfer, &["on over TCP"])?;
        await_traffic(&mut transfer, &[])?;
        wire.restore(cut)?;
        await_line(&mut transfer, &["has path rxe0", "back"])?;
        await_traffic(&mut transfer, &[wire])?;

        // Nothing is left on TCP, whose packets the loopback interface counts.
        let on_loopback = network::loopback_bytes()?;
        await_traffic(&mut transfer, &[wire])?;
        let since = network::loopback_bytes()? - on_loopback;
        ensure!(since < SIZE as u64, "TCP carried {since} bytes after the rail was back");
        transfer.finish()?;
        ensure!(transfer.strand_bytes("TCP") >= SIZE as u64, "no data on TCP:\n{}", transfer.text());
    }
    Ok(())
}

/// Connects over the first rail alone, loses it, and brings it back.
fn lose_the_rail_to_a_standby(rails: &mut [Rail], processes: [&Process; 2]) -> Result<()> {
    let at_start = rails[1].wire.carried()?;
    let mut transfer = Transfer::start_each(processes, FIRST_DEVICE, &[&rails[0].devices, &rails[1].devices]);
    await_traffic(&mut transfer, &[&rails[0].wire])?;
    // Set-up may have sent probes, and a stall of the whole guest a few messages.
    let early = rails[1].wire.carried()? - at_start;
    ensure!(early < transfer.bytes(), "the standby was in use from the start\n{}", transfer.text());
    rails[0].wire.cut(Cut::Silent)?;
    await_line(&mut transfer, &["on over rxe2"])?;
    await_traffic(&mut transfer, &[&rails[1].wire])?;
    rails[0].wire.restore(Cut::Silent)?;
    await_line(&mut transfer, &["has path rxe0", "back"])?;
    await_traffic(&mut transfer, &[&rails[0].wire])?;
    finish_without_tcp(transfer)
}

fn a_standby_takes_over(Lab { rails, .. }: &mut Lab) -> Result<()> {
    lose_the_rail_to_a_standby(rails, [&Process::new(); 2])
}

fn a_standby_takes_over_when_the_socket_is_lost_with_the_rail(Lab { rails, .. }: &mut Lab) -> Result<()> {
    let on_rail = |end: usize| {
        Process::new().env("NCCL_SOCKET_IFNAME", format!("={}", rails[0].devices[end].interface))
    };
    let (sender, receiver) = (on_rail(0), on_rail(1));
    rails[0].route_tcp_over_the_wire()?;
    let on_loopback = network::loopback_bytes()?;
    lose_the_rail_to_a_standby(rails, [&sender, &receiver])?;
    ensure!(network::loopback_bytes()? == on_loopback, "the socket skipped the wire, so it was never lost");
    Ok(())
}

fn f04_a_rail_is_used_again_after_its_gid_has_moved(Lab { rails, .. }: &mut Lab) -> Result<()> {
    let Rail { devices, wire } = &mut rails[1];
    let (device, address) = (&devices[0], devices[0].address);
    let mut transfer = Transfer::start(&rdma_only(), FIRST_DEVICE, &[devices]);
    await_traffic(&mut transfer, &[wire])?;
    let old_slot = device.gid_slot();
    ip(&format!("addr del {address}/24 dev {}", device.interface))?;
    // The kernel frees the slot only when no queue pair uses it; then an address that leads nowhere takes it.
    await_line(&mut transfer, &["lost path"])?;
    for address in [Ipv4Addr::new(10, 9, 9, 1), address] {
        ip(&format!("addr add {address}/24 dev {}", device.interface))?;
    }
    await_line(&mut transfer, &["has path rxe2", "back"])?;
    await_traffic(&mut transfer, &[wire])?;
    let new_slot = device.gid_slot();
    ensure!(
        old_slot.is_some() && new_slot.is_some() && new_slot != old_slot,
        "the GID stayed in {old_slot:?}"
    );
    finish_without_tcp(transfer)
}
