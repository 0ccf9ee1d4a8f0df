fn main() {
    // NCCL unloads a plugin with its last communicator, and may load it again.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
