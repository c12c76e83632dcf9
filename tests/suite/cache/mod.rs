//! `KvCache`: what it stores, attention over that, and its files.

mod bad_input;
mod files;
mod graphs;
mod lives;
mod model;
mod rules;

use crate::harness::Suite;

pub fn register(suite: &mut Suite) {
    for register in [lives::register, rules::register, graphs::register, files::register, bad_input::register]
    {
        register(suite);
    }
}
