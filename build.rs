//! Compiles the CUDA kernels into a static library.

fn main() {}
