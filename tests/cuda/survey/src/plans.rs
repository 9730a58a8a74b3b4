//! The plans in a cache folder, lowered again as for a GPU.

use std::fs;
use std::path::{Path, PathBuf};

use stoker_ir::graph::{Graph, Op};
use stoker_ir::plan::Plan;
use stoker_ir::{Device, Digest};
use stoker_passes::{Job, Processor};
use stoker_storage::decode;

/// What a record's envelope takes.
const HEADER_BYTES: usize = 48;

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let children = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    children.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

fn move_to_gpu(graph: &mut Graph) {
    let paths =
        graph.nodes.iter_mut().filter_map(|node| if let Op::Update(path) = &mut node.op { Some(path) } else { None });
    graph.types.iter_mut().chain(paths.flatten().map(|(_, ty)| ty)).for_each(|ty| ty.device = Device::Cuda(0));
}

pub fn lowered_for_gpu(cache: &Path) -> Vec<Plan> {
    let lowered = |path: &PathBuf| {
        let (.., bytes): (Digest, String, Vec<u8>) = decode(&fs::read(path).unwrap()[HEADER_BYTES..]).unwrap();
        let Plan { mut capture, .. } = decode(&bytes).unwrap();
        if capture.graphs.iter().all(|graph| graph.device() == Device::Cpu) {
            capture.graphs.iter_mut().for_each(move_to_gpu);
        }
        let lowered = Job::fused(&capture, false, Processor::default()).run().unwrap();
        Plan { capture, lowered: lowered.into_iter().map(Into::into).collect() }
    };
    files_in(&cache.join("v1/plans")).iter().map(lowered).collect()
}
