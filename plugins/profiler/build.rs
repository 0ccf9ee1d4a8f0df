fn main() {
    // NCCL unloads a plugin with its last communicator, while its threads may still hold our thread-locals.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
