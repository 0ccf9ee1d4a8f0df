//! `cargo xtask bench`: Braid beside NCCL's own transports, in the same run.

mod all_reduce;
mod analysis;
mod gin;
mod instructions;
mod nic;
mod paths;
mod profiler;
mod rma;
mod setup;
mod spread;
mod tcp;

use anyhow::{Result, ensure};

type Measure = fn(rows: &[&str]) -> Result<()>;

/// Rows that are measured together, on one rig.
struct Group {
    name: &'static str,
    rows: &'static [&'static str],
    about: &'static str,
    /// Measures and prints the given rows.
    run: Measure,
    /// The part that `run` starts in the lab guest, with [`inside_arguments`].
    inside: Option<Measure>,
}

const GROUPS: &[Group] = &[
    Group {
        name: "tcp",
        rows: &tcp::ROWS,
        about: "Loopback TCP, beside NCCL's Socket",
        run: tcp::run,
        inside: None,
    },
    Group {
        name: "setup",
        rows: &setup::ROWS,
        about: "Set-up and registration on the fake verbs library, beside NCCL's IB",
        run: setup::run,
        inside: None,
    },
    Group {
        name: "allreduce",
        rows: &all_reduce::ROWS,
        about: "Stock NCCL's all-reduce on two ranks, beside its own transports. The CPU plays the kernels",
        run: all_reduce::run,
        inside: None,
    },
    Group {
        name: instructions::GROUP,
        rows: &instructions::ROWS,
        about: "User-space instructions inside the table's calls, on Soft-RoCE in the lab guest, beside NCCL's IB",
        run: instructions::run,
        inside: Some(instructions::inside),
    },
    Group {
        name: "nic",
        rows: &nic::ROWS,
        about: "What a 4 KiB message asks of the NICs at both ends, counted by the fake verbs library, beside NCCL's IB",
        run: nic::run,
        inside: None,
    },
    Group {
        name: paths::GROUP,
        rows: &paths::ROWS,
        about: "Bonds, fused rails and lost rails, on Soft-RoCE in the lab guest, beside NCCL's IB",
        run: paths::run,
        inside: Some(paths::inside),
    },
    Group {
        name: "gin",
        rows: &gin::ROWS,
        about: "Braid's GIN queues, beside NCCL's proxy over Braid's RMA plugin. The CPU plays the kernels",
        run: gin::run,
        inside: None,
    },
    Group {
        name: rma::GROUP,
        rows: &rma::ROWS,
        about: "Signalled puts, on Soft-RoCE in the lab guest, beside NCCL's built-in RMA transport",
        run: rma::run,
        inside: Some(rma::inside),
    },
    Group {
        name: "profiler",
        rows: &profiler::ROWS,
        about: "The profiler's cost for a 2-channel collective at each level, beside an empty plugin",
        run: profiler::run,
        inside: None,
    },
    Group {
        name: "analysis",
        rows: &analysis::ROWS,
        about: "The braid command on synthetic records of 1,024 ranks of 10,000 collectives",
        run: analysis::run,
        inside: None,
    },
];

/// Groups that spend minutes in the lab guest, and so run only when asked for.
const SLOW_GROUPS: [&str; 2] = [paths::GROUP, rma::GROUP];

/// Measure Braid beside NCCL's own transports
#[derive(clap::Args)]
pub struct Options {
    /// A row such as `tcp/latency`, or a whole group such as `tcp` [default: all but `paths` and `rma`]
    #[arg(value_name = "ROW")]
    rows: Vec<String>,

    /// Measure the slow groups too
    #[arg(long, conflicts_with = "rows")]
    all: bool,

    /// Name the rows, and measure nothing
    #[arg(long)]
    list: bool,

    #[arg(long, hide = true)]
    inside: bool,
}

/// Measures the chosen rows, group by group.
pub fn run(options: &Options) -> Result<()> {
    let chosen = choose(&options.rows, options.all || options.list)?;
    for (group, rows) in &chosen {
        match group.inside {
            Some(inside) if options.inside => inside(rows)?,
            _ if options.list => rows.iter().for_each(|row| println!("{}/{row}", group.name)),
            _ => {
                println!("\n{}: {}\n", group.name, group.about);
                (group.run)(rows)?;
            }
        }
    }
    if options.rows.is_empty() && !options.all && !options.list {
        println!("\nNot measured: {}. `--all` includes them.", SLOW_GROUPS.join(" and "));
    }
    Ok(())
}

fn choose(names: &[String], slow_too: bool) -> Result<Vec<(&'static Group, Vec<&'static str>)>> {
    let means =
        |name: &str, group: &Group, row: &str| name == group.name || name == format!("{}/{row}", group.name);
    for name in names {
        let known = GROUPS.iter().any(|group| group.rows.iter().any(|row| means(name, group, row)));
        ensure!(known, "there is no row `{name}`; `cargo xtask bench --list` names them");
    }
    let chosen = GROUPS.iter().map(|group| {
        let by_default = names.is_empty() && (slow_too || !SLOW_GROUPS.contains(&group.name));
        let wanted = |row: &&str| by_default || names.iter().any(|name| means(name, group, row));
        (group, group.rows.iter().copied().filter(wanted).collect::<Vec<_>>())
    });
    Ok(chosen.filter(|(_, rows)| !rows.is_empty()).collect())
}

/// The arguments that make this executable run the `inside` of `group`.
fn inside_arguments(group: &str, rows: &[&str]) -> Vec<String> {
    let rows = rows.iter().map(|row| format!("{group}/{row}"));
    ["bench", "--inside"].into_iter().map(String::from).chain(rows).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_are_chosen_by_their_name_or_their_groups() {
        let chosen = choose(&["instructions".into(), "tcp/rate".into()], false).unwrap();
        let rows: Vec<_> = chosen.iter().map(|(_, rows)| rows.as_slice()).collect();
        assert_eq!(rows, [&["rate"][..], &instructions::ROWS]);
        assert!(choose(&["tcp/message".into()], false).is_err());
    }

    #[test]
    fn slow_groups_run_only_when_asked_for() {
        let has_paths = |names: &[String], slow_too| {
            choose(names, slow_too).unwrap().iter().any(|(group, _)| group.name == paths::GROUP)
        };
        assert!(!has_paths(&[], false));
        assert!(has_paths(&[], true));
        assert!(has_paths(&["paths".into()], false));
    }
}
