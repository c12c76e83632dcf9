//! One suite for every path, against an independent f64 reference.

#[path = "../support/reference.rs"]
mod reference;
#[path = "../support/tensor_file.rs"]
mod tensor_file;

fn main() {
    libtest_mimic::run(&libtest_mimic::Arguments::from_args(), Vec::new()).exit()
}
