fn main() {
    // NVTX closes the library if it declines, and NCCL after its last communicator, while our
    // threads and exit handler still point into it.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // A preloaded library is resolved first, so one that needed libgcc_s would force the system's
    // copy on programs that bring a newer one, and would stop programs in images that have none.
    println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
}
