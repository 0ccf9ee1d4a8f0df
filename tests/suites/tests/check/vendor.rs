//! What a vendor is given: the API crate, the examples, and the guide.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use braid_rig::{build, process};
use braid_suites::cases::assert_names;

/// The guide as a script. A `sh` block runs, and a `rust` block goes into the file that its first line names.
fn script(guide: &str) -> String {
    let blocks = guide.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'));
    let step = |(language, body): (&str, &str)| match (language, body.split_once('\n')) {
        ("sh", _) => body.to_owned(),
        ("rust", Some((file, code))) => {
            format!("cat > {} <<'END'\n{code}END\n", file.trim_start_matches("// "))
        }
        _ => String::new(),
    };
    blocks.map(step).collect()
}

#[test]
fn the_guide_leads_from_empty_crates_to_plugins_that_pass_and_run_under_nccl() {
    let (folder, command) = (tempfile::tempdir().unwrap(), build::staged_command().unwrap());
    let guide = fs::read_to_string(build::workspace().join("docs/plugins.md")).unwrap();
    let search = env::var_os("PATH").unwrap();
    let search =
        env::join_paths(command.parent().map(Path::to_owned).into_iter().chain(env::split_paths(&search)));
    let mut shell = process::command("bash");
    shell.current_dir(&folder).env("PATH", search.unwrap()).env("CHECKOUT", build::workspace());
    let output = process::output(shell.args(["-ec", &script(&guide)]));
    let passed = ["net-v12/data", "profiler-v6/events", "rma-v14/properties", "gin-v14/properties"];
    let output = output.unwrap();
    passed.iter().for_each(|case| assert_names(&output, &[&format!("ok       {case}")]));

    let plugin = |kind: &str| {
        let library = folder.path().join(format!("target/debug/libmy_{kind}.so"));
        format!("NCCL_{}_PLUGIN={}", kind.to_uppercase(), library.display())
    };
    let mut job = Command::new(env!("CARGO_BIN_EXE_under-nccl"));
    let log = process::output(job.args(["Example", &plugin("net"), &plugin("profiler")])).unwrap();
    assert_names(&log, &["via NET/Example/", "Both ranks passed"]);
    let tally = log.lines().find(|line| line.contains("Tally: at the end of")).expect("the profiler logged");
    assert!(!tally.contains("=0"), "{tally}");
}

#[test]
fn the_api_crate_packages_cleanly_and_documents_without_a_warning() {
    let target = build::target_folder().join("rig/package");
    let cargo = |words: &str| {
        let mut cargo = build::cargo();
        cargo
            .args(words.split(' '))
            .args(["--offline", "--package=nccl-plugin-api", "--target-dir"])
            .arg(&target);
        let output = cargo.env("RUSTDOCFLAGS", "-Dwarnings").output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && !errors.contains("warning"), "{errors}");
        String::from_utf8(output.stdout).unwrap()
    };
    // This also builds the package by itself. The metadata that is missing is a web address, and there is none yet.
    cargo("package --allow-dirty --no-metadata");
    assert_names(&cargo("package --allow-dirty --no-metadata --list"), &["README.md", "LICENSE"]);
    cargo("doc --no-deps");
    let manifest = target.join(concat!("package/nccl-plugin-api-", env!("CARGO_PKG_VERSION"), "/Cargo.toml"));
    assert!(!fs::read_to_string(manifest).unwrap().contains("braid"));
}
