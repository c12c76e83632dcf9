//! The device's side of the loop. Everything is allocated once, in [`Engine::new`].

use turbo_fattn::{
    Append, Buffer, CopyPages, Device, Format, Graph, Layout, Outputs, Plan, Result, Stream, Tensor,
    TensorMut,
};

use crate::model::{DIM, K, KV_HEADS, Model, Q_HEADS, V};
use crate::pass::{Pass, Phase};
use crate::scheduler::{PAGE_SIZE, PAGES, Work};

pub const POOL: Layout = Layout::packed(Format::Turbo4, [PAGES, PAGE_SIZE, KV_HEADS, DIM]);

const PHASES: [Phase; 2] = [Phase::Decode, Phase::Prefill];

pub struct Engine {
    pub k_pool: Buffer,
    pub v_pool: Buffer,
    /// Absent on the CPU.
    decode_graph: Option<Graph>,
    stream: Stream,
    passes: [Pass; 2],
    plans: [Plan; 2],
    out: Buffer,
    workspace: Buffer,
    page_pair: Buffer,
    status: Buffer,
}

impl Engine {
    pub fn new(device: Device, model: &Model) -> Result<Self> {
        let (stream, pool) = (Stream::new(device)?, Tensor::placeholder(POOL));
        let passes = [Pass::new(&stream, Phase::Decode)?, Pass::new(&stream, Phase::Prefill)?];
        // A plan depends on the shapes alone, and not on the lengths that a step will bring.
        let plan =
            |phase: Phase| passes[phase as usize].attention(pool, pool).plan(device, phase.out_layout());
        let plans = [plan(Phase::Decode)?, plan(Phase::Prefill)?];
        let for_both = |sizes: [usize; 2]| Buffer::zeroed(&stream, sizes[0].max(sizes[1]));
        let mut engine = Self {
            k_pool: Buffer::zeroed(&stream, POOL.bytes())?,
            v_pool: Buffer::zeroed(&stream, POOL.bytes())?,
            decode_graph: None,
            out: for_both(PHASES.map(|phase| phase.out_layout().bytes()))?,
            workspace: for_both(plans.each_ref().map(Plan::workspace_bytes))?,
            page_pair: Buffer::zeroed(&stream, 2 * size_of::<i32>())?,
            status: Buffer::zeroed(&stream, size_of::<u32>())?,
            stream: stream.clone(),
            passes,
            plans,
        };
        if device != Device::Cpu {
            // SAFETY: the closure runs only operators, over buffers that the engine keeps as long as the graph.
            let graph = unsafe { Graph::capture(&stream, || engine.append_and_attend(Phase::Decode))? };
            engine.decode_graph = Some(graph);
        }
        // The driver takes device memory for a kernel when it first runs, so each one runs now.
        PHASES.into_iter().try_for_each(|phase| engine.run(phase, model, &[]))?;
        engine.copy_page([0, 1])?;
        Ok(engine)
    }

    pub fn run(&mut self, phase: Phase, model: &Model, work: &[Work<'_>]) -> Result<()> {
        self.passes[phase as usize].load(model, work)?;
        match (phase, &mut self.decode_graph) {
            (Phase::Decode, Some(graph)) => graph.launch(),
            _ => self.append_and_attend(phase),
        }
    }

    pub fn copy_page(&mut self, pair: [usize; 2]) -> Result<()> {
        self.page_pair.write(0, &pair.map(|page| page as i32))?;
        CopyPages::new(1, &self.page_pair, TensorMut::new(&mut self.k_pool, POOL))
            .values(TensorMut::new(&mut self.v_pool, POOL))
            .status(&mut self.status)
            .run(&self.stream)
    }

    pub fn plan(&self, phase: Phase) -> &Plan {
        &self.plans[phase as usize]
    }

    /// The latest call's result for one of its tokens.
    pub fn output(&self, token: usize) -> Result<Vec<f32>> {
        let mut values = vec![0.0; Q_HEADS * DIM];
        self.out.read(token * size_of_val(&values[..]), &mut values)?;
        Ok(values)
    }

    /// The status bits of every call so far.
    pub fn status(&self) -> Result<u32> {
        Ok(self.status.to_vec()?[0])
    }

    fn append_and_attend(&mut self, phase: Phase) -> Result<()> {
        let pass = &self.passes[phase as usize];
        Append::paged(pass.slots(), pass.rows(K), TensorMut::new(&mut self.k_pool, POOL))
            .values(pass.rows(V), TensorMut::new(&mut self.v_pool, POOL))
            .status(&mut self.status)
            .run(&self.stream)?;
        let outputs =
            Outputs::new(TensorMut::new(&mut self.out, phase.out_layout())).status(&mut self.status);
        let attention = pass.attention(Tensor::new(&self.k_pool, POOL), Tensor::new(&self.v_pool, POOL));
        attention.run(&self.stream, outputs, &mut self.workspace)
    }
}
