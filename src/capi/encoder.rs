//! The choice of how turbo codes are found.

use super::failure::{Outcome, invalid};
use crate::Encoder;

/// Encoder: the one that the variable TURBO_FATTN_ENCODER names, or else TFA_ENCODER_SEARCH.
pub const TFA_ENCODER_DEFAULT: i32 = 0;
/// Encoder: tries several scales, and keeps the turbo codes that fit best. With a head of at most 64 values it
/// leaves noise in the padding, so a reader must pad Q with zeros and drop the output's padding.
pub const TFA_ENCODER_SEARCH: i32 = 1;
/// Encoder: takes the nearest turbo code for each value, which gives the bytes of the llama.cpp forks.
pub const TFA_ENCODER_NEAREST: i32 = 2;

pub(super) fn encoder(number: i32) -> Outcome<Encoder> {
    match number {
        TFA_ENCODER_DEFAULT => Ok(Encoder::from_env()?),
        TFA_ENCODER_SEARCH => Ok(Encoder::Search),
        TFA_ENCODER_NEAREST => Ok(Encoder::Nearest),
        _ => Err(invalid!("encoder: it must be a TFA_ENCODER_ value, not {number}")),
    }
}
