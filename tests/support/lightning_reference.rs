//! Lightning attention in f64, a token at a time. It shares no code with the product.

/// The most relative error that an output or a state may have.
pub const ERROR_LIMIT: f64 = 4e-3;

/// Advances a V x K state by one token, and returns that token's output.
pub fn step(state: &mut [f64], rate: f32, scale: f64, [q, k, v]: [&[f64]; 3]) -> Vec<f64> {
    let factor = (-f64::from(rate)).exp();
    let output = |(row, v): (&mut [f64], &f64)| {
        for (sum, k) in row.iter_mut().zip(k) {
            *sum = factor * *sum + v * k;
        }
        scale * row.iter().zip(q).map(|(sum, q)| sum * q).sum::<f64>()
    };
    state.chunks_mut(k.len()).zip(v).map(output).collect()
}
