//! A step that is captured once, and replayed as the cache grows.

use turbo_fattn::{ErrorKind, Graph, status};

use super::model::{Model, case, tokens_of};
use crate::harness::{Case, DeviceTensor, GPU, GPU_PATHS, HostTensor, Outcome, Suite, Target};

pub fn register(suite: &mut Suite) {
    tests!(suite, GPU_PATHS, [a_step_follows_the_length]);
    tests!(
        suite,
        GPU,
        [replays_in_a_row_do_not_race, a_replay_into_a_full_cache_gives_nan, other_calls_refuse_a_capture]
    );
}

struct Step {
    graph: Graph,
    /// K, V and Q.
    inputs: [DeviceTensor; 3],
    out: DeviceTensor,
    tokens: usize,
}

impl Step {
    /// The model's cache must outlive the step.
    fn capture(model: &mut Model<'_>, tokens: usize) -> Outcome<Self> {
        let (stream, [k, v]) = (&model.target.stream, model.new_rows(tokens));
        let inputs = [k.upload(stream)?, v.upload(stream)?, model.new_queries(tokens).upload(stream)?];
        let mut out = model.blank_output(tokens).upload(stream)?;
        // SAFETY: only the cache's calls are recorded, and the step keeps their memory.
        let graph = unsafe {
            Graph::capture(stream, || {
                model.cache.append(inputs[0].tensor(), inputs[1].tensor())?;
                model.cache.attend(inputs[2].tensor(), out.tensor_mut())
            })?
        };
        Ok(Self { graph, inputs, out, tokens })
    }

    /// Replays it `times` in a row with one set of new inputs, and returns Q and the output.
    fn replay(&mut self, model: &mut Model<'_>, times: usize) -> Outcome<(HostTensor, HostTensor)> {
        let (rows, q) = (model.new_rows(self.tokens), model.new_queries(self.tokens));
        for (input, new) in self.inputs.iter_mut().zip(rows.iter().chain([&q])) {
            input.buffer.write(0, &new.bytes)?;
        }
        for _ in 0..times {
            self.graph.launch()?;
            model.tokens.extend(tokens_of(&rows));
        }
        Ok((q, self.out.download()?))
    }

    fn check(&mut self, model: &mut Model<'_>, times: usize) -> Outcome {
        let (q, out) = self.replay(model, times)?;
        model.settle(format!("replay {times} x {}", self.tokens), usize::MAX)?;
        model.judge(&q, &out);
        Ok(())
    }
}

fn a_step_follows_the_length(target: &Target) -> Outcome {
    let pairs = target.main_pairs();
    for (index, tokens) in [1, 3, 20, 200].into_iter().enumerate() {
        let options = [(None, 0.0, false), (Some(350), 0.0, true), (None, 8.0, true), (None, 0.0, false)];
        let (window, max_bias, sinks) = options[index];
        let mut model =
            Model::new(target, Case { window, max_bias, sinks, ..case(pairs[index % pairs.len()], 3000) })?;
        let mut step = Step::capture(&mut model, tokens)?;
        step.check(&mut model, 1)?;
        for length in [290, 291, 292, 419, 1500] {
            model.append(usize::saturating_sub(length, model.tokens.len()))?;
            step.check(&mut model, 1)?;
        }
        for length in [1480, 701, 2] {
            model.truncate(length)?;
            step.check(&mut model, 2)?;
            model.attend(2)?;
        }
    }
    Ok(())
}

fn replays_in_a_row_do_not_race(target: &Target) -> Outcome {
    let mut model = Model::new(target, case(target.main_pairs()[1], 2000))?;
    model.cache = turbo_fattn::KvCache::builder(2, 128)
        .formats(model.case.k, model.case.v)
        .capacity(2000)
        .build(&target.stream)?;
    let mut step = Step::capture(&mut model, 1)?;
    [1, 2, 40, 248, 1, 127, 1, 128].into_iter().try_for_each(|times| step.check(&mut model, times))
}

fn a_replay_into_a_full_cache_gives_nan(target: &Target) -> Outcome {
    for capacity in [3, 301] {
        let mut model = Model::new(target, case(target.main_pairs()[0], capacity))?;
        let mut step = Step::capture(&mut model, 2)?;
        model.append(capacity - 1)?;
        let (q, out) = step.replay(&mut model, 1)?;
        target.expect(out.values().iter().all(|value| value.is_nan()), "the output is NaN");
        target.expect(model.cache.status()? == status::ROW_OUT_OF_RANGE, "the status tells of it");
        target.expect(
            model.run(&q).is_err_and(|error| error.to_string().contains("found it full")),
            "attention is refused",
        );
        model.tokens.truncate(capacity - 1);
        model.settle("a refused replay".into(), usize::MAX)?;
        model.truncate(capacity - 2)?;
        step.check(&mut model, 1)?;
    }
    Ok(())
}

fn other_calls_refuse_a_capture(target: &Target) -> Outcome {
    let mut model = Model::new(target, case(target.main_pairs()[0], 10))?;
    model.append(8)?;
    let cache = &mut model.cache;
    // SAFETY: only the cache's calls are recorded, and it outlives the graph.
    let mut graph = unsafe {
        Graph::capture(&target.stream, || {
            for refused in [
                cache.tokens().map(drop),
                cache.status().map(drop),
                cache.clear(),
                cache.save("unwritten"),
                cache.load("unread"),
            ] {
                target.expect_error(refused, ErrorKind::Unsupported, &["captured"]);
            }
            cache.truncate(5)
        })?
    };
    target.expect(cache.tokens()? == 8, "recording changes nothing");
    graph.launch()?;
    target.expect(cache.tokens()? == 5, "the replay truncates");
    Ok(())
}
