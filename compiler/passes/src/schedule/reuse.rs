//! Removes copies of memory that nothing else reads.

use rustc_hash::FxHashMap;
use stoker_ir::Size;
use stoker_ir::graph::Effect;

use crate::prim::{Id, Kind, Prims, same_layout};

pub fn reuse_memory(prims: &mut Prims) {
    let uses = prims.uses();
    for id in prims.ids().filter(|id| uses[id.index()] > 0) {
        match &prims[id].kind {
            Kind::Copy(source) => {
                if let Some(memory) = sole_memory(prims, &uses, *source, id) {
                    prims.nodes[id.index()].kind = Kind::Reuse { memory, after: None };
                }
            }
            // A run of updates to one tensor fills one buffer.
            Kind::Assemble { pieces, layered: true } => {
                let covers = pieces[0].offset == Size::ZERO && Some(&pieces[0].strides) == prims[id].strides.as_ref();
                let Some(base) = sole_memory(prims, &uses, pieces[0].source, id).filter(|_| covers) else { continue };
                let later = pieces[1..].to_vec();
                // A kernel cannot read a piece from another device.
                let is_local = |source: &Id| prims[*source].device == prims[id].device;
                if ![id, base].iter().all(|node| prims[*node].kind.operands().iter().all(is_local)) {
                    continue;
                }
                if let Kind::Assemble { pieces, .. } = &mut prims.nodes[base.index()].kind {
                    let mut pieces = std::mem::take(pieces);
                    pieces.extend(later);
                    prims.nodes[id.index()].kind = Kind::Assemble { pieces, layered: true };
                }
            }
            _ => {}
        }
    }
}

/// For each product that only a later one adds to, the last of that running sum. They all share its memory.
pub fn running_sums(prims: &Prims, uses: &[u32]) -> FxHashMap<Id, Id> {
    let mut lasts = FxHashMap::default();
    for id in prims.ids().rev().filter(|id| uses[id.index()] > 0) {
        if let Kind::MatMul { addend: Some(addend), .. } = prims[id].kind
            && let Some(earlier) = sole_memory(prims, uses, addend, id)
            && matches!(prims[earlier].kind, Kind::MatMul { .. })
        {
            lasts.insert(earlier, lasts.get(&id).copied().unwrap_or(id));
        }
    }
    lasts
}

/// The memory that `window` shows all of, if only `user` reads it and could take it as it is.
fn sole_memory(prims: &Prims, uses: &[u32], window: Id, user: Id) -> Option<Id> {
    let Kind::Window(at) = &prims[window].kind else { return None };
    let (memory, user) = (&prims[at.root], &prims[user]);
    let wanted = user.strides.as_ref()?;
    let whole = at.offset == Size::ZERO
        && (memory.dtype, &memory.sizes, &prims[window].sizes) == (user.dtype, &user.sizes, &user.sizes)
        && same_layout(&user.sizes, &at.strides, wanted)
        && same_layout(&user.sizes, memory.strides.as_ref()?, wanted);
    let ours = match prims[prims.owner(at.root)].kind {
        Kind::Input(_) | Kind::Constant(_) => false,
        // A custom operator may have kept what it returned.
        Kind::Returned(call) => matches!(&prims[call].kind, Kind::Call(call) if call.op.effect != Effect::Opaque),
        _ => true,
    };
    (whole && ours && uses[window.index()] == 1 && uses[at.root.index()] == 1).then_some(at.root)
}
