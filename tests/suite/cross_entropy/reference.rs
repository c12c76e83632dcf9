//! The loss and its gradients in f64, straight from their definition. It shares no code with the product.

use turbo_fattn::Reduction;

use super::problem::Problem;

#[derive(Clone, Default, PartialEq)]
pub struct Values {
    pub loss: Vec<f64>,
    pub dx: Vec<f64>,
    pub dw: Vec<f64>,
    pub db: Vec<f64>,
    pub predictions: Vec<i64>,
    pub accuracy: Vec<f64>,
}

pub fn evaluate(problem: &Problem) -> Values {
    let case = &problem.case;
    let (tokens, classes, hidden) = (case.tokens(), case.classes, case.hidden);
    let (x, w) = (problem.x.values(), problem.w.values());
    let bias = problem.bias.as_ref().map_or(vec![0.0; classes], |bias| bias.values());
    let weight =
        |class: usize| problem.class_weights.as_ref().map_or(1.0, |weights| f64::from(weights[class]));
    let [smoothing, cap, z] = [case.smoothing, case.softcap, case.z_loss].map(f64::from);
    let scored: Vec<_> = (problem.targets.iter().enumerate())
        .filter(|&(_, &target)| target != case.ignore_index)
        .map(|(token, &target)| (token, target as usize))
        .collect();
    let (weight_divisor, token_divisor) = match case.reduction {
        Reduction::Mean => (scored.iter().map(|&(_, target)| weight(target)).sum(), scored.len() as f64),
        _ => (1.0, 1.0),
    };

    let mut values = Values {
        loss: vec![0.0; tokens],
        dx: vec![0.0; tokens * hidden],
        dw: vec![0.0; classes * hidden],
        db: vec![0.0; classes],
        predictions: vec![-1; tokens],
        accuracy: vec![0.0; tokens],
    };
    for &(token, target) in &scored {
        let row = &x[token * hidden..][..hidden];
        let logit = |(class, bias): (&[f64], &f64)| {
            let logit = row.iter().zip(class).map(|(a, b)| a * b).sum::<f64>() + bias;
            if cap == 0.0 { logit } else { cap * (logit / cap).tanh() }
        };
        let logits: Vec<_> = w.chunks(hidden).zip(&bias).map(logit).collect();
        let best =
            (0..classes).fold(0, |best, class| if logits[class] > logits[best] { class } else { best });
        let log_sum_exp =
            logits[best] + logits.iter().map(|logit| (logit - logits[best]).exp()).sum::<f64>().ln();
        let share = |class| (1.0 - smoothing) * f64::from(class == target) + smoothing / classes as f64;
        let wanted: Vec<_> = (0..classes).map(|class| share(class) * weight(class)).collect();
        let all_wanted: f64 = wanted.iter().sum();
        let detached = if case.scales_by_probability { (logits[target] - log_sum_exp).exp() } else { 1.0 };

        let terms = (0..classes).filter(|&class| wanted[class] != 0.0);
        let entropy: f64 = terms.map(|class| wanted[class] * (log_sum_exp - logits[class])).sum();
        values.loss[token] = detached * (entropy / weight_divisor + z * log_sum_exp.powi(2) / token_divisor);
        (values.predictions[token], values.accuracy[token]) = (best as i64, f64::from(best == target));

        let upstream = problem.upstream.as_ref().map_or(1.0, |upstream| upstream[token % upstream.len()]);
        let factor = f64::from(case.gradient_scale) * f64::from(upstream) * detached;
        for class in 0..classes {
            let p = (logits[class] - log_sum_exp).exp();
            let slope = if cap == 0.0 { 1.0 } else { 1.0 - (logits[class] / cap).powi(2) };
            let of_entropy = (all_wanted * p - wanted[class]) / weight_divisor;
            let gradient = factor * (of_entropy + 2.0 * z * log_sum_exp * p / token_divisor) * slope;
            values.db[class] += gradient;
            for i in 0..hidden {
                values.dx[token * hidden + i] += gradient * w[class * hidden + i];
                values.dw[class * hidden + i] += gradient * row[i];
            }
        }
    }
    if case.reduction != Reduction::None {
        values.loss = vec![values.loss.iter().sum()];
        values.accuracy = vec![values.accuracy.iter().sum::<f64>() / scored.len().max(1) as f64];
    }
    values
}
