fn main() {
    // Once a test has opened the double by its path, a plugin that asks for the driver gets it too.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1");
}
