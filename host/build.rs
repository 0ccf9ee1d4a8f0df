fn main() {
    println!("cargo::rerun-if-changed=src/log.c");
    cc::Build::new().file("src/log.c").warnings_into_errors(true).compile("braid_host_log");
}
