//! Puts a kernel in a form that does not depend on where in a graph it came from, so that equal layers give
//! equal kernels: offsets move to the launch, and symbols are numbered as they appear.

use rustc_hash::FxHashMap;
use stoker_ir::loops::{Expr, Kernel, Memory, Stmt, visit_stmts};
use stoker_ir::{Size, Sym};

use crate::facts::Facts;
use crate::index::{axis_number, parts};

/// Returns the kernel, the offset of each buffer, and the integer parameters.
pub fn canonical(mut kernel: Kernel, facts: &Facts) -> (Kernel, Vec<Size>, Vec<Size>) {
    drop_unread_scratch(&mut kernel);
    let offsets = take_offsets(&mut kernel, facts);
    let mut symbols: Vec<Sym> = Vec::new();
    let mut note = |sym| {
        if !symbols.contains(&sym) {
            symbols.push(sym);
        }
    };
    for_each_size(&mut kernel, &mut |size| size.visit_symbols(&mut note));
    symbols.sort_by_key(|sym| axis_number(*sym).is_some());
    let numbers: FxHashMap<Sym, Sym> = symbols.iter().enumerate().map(|(new, old)| (*old, Sym::new(new))).collect();
    for_each_size(&mut kernel, &mut |size| *size = size.substitute(&mut |sym| numbers[&sym].into()));
    let ints: Vec<Size> = symbols.iter().filter(|sym| axis_number(**sym).is_none()).map(|sym| (*sym).into()).collect();
    (Kernel { ints: ints.len() as u32, symbols: symbols.len() as u32, ..kernel }, offsets, ints)
}

fn for_each_stmt(body: &mut [Stmt], visit: &mut dyn FnMut(&mut Stmt)) {
    for stmt in body {
        visit(stmt);
        if let Stmt::Loop(inner) = stmt {
            for_each_stmt(&mut inner.body, visit);
        }
    }
}

fn for_each_access(body: &mut [Stmt], visit: &mut dyn FnMut(&mut Memory, &mut Size)) {
    for_each_stmt(body, &mut |stmt| {
        if let Stmt::Let(_, Expr::Load { memory, index, .. }) | Stmt::Store { memory, index, .. } = stmt {
            visit(memory, index);
        }
    });
}

/// Visits the variables that are declared too, as sizes.
fn for_each_size(kernel: &mut Kernel, visit: &mut dyn FnMut(&mut Size)) {
    fn declaration(var: &mut Sym, size: &mut Size, visit: &mut dyn FnMut(&mut Size)) {
        let mut as_size = Size::from(*var);
        visit(size);
        visit(&mut as_size);
        *var = as_size.as_sym().expect("a variable stays a symbol");
    }
    kernel.grid.iter_mut().for_each(|(var, extent)| declaration(var, extent, visit));
    kernel.scratch.iter_mut().for_each(|(_, length)| visit(length));
    for_each_stmt(&mut kernel.body, &mut |stmt| match stmt {
        Stmt::Let(_, Expr::Index(index) | Expr::Load { index, .. }) | Stmt::Store { index, .. } => visit(index),
        Stmt::Index { var, bound, .. } => declaration(var, bound, visit),
        Stmt::Loop(inner) => declaration(&mut inner.var, &mut inner.extent, visit),
        Stmt::Let(..) | Stmt::Check(_) | Stmt::Accumulate { .. } => {}
    });
}

/// Such scratch held a value that its readers got from a register.
fn drop_unread_scratch(kernel: &mut Kernel) {
    fn drop_stores(body: &mut Vec<Stmt>, read: &[u32]) {
        body.retain(|stmt| !matches!(stmt, Stmt::Store { memory: Memory::Scratch(at), .. } if !read.contains(at)));
        for stmt in body {
            if let Stmt::Loop(inner) = stmt {
                drop_stores(&mut inner.body, read);
            }
        }
    }
    let mut read = Vec::new();
    visit_stmts(&kernel.body, &mut |stmt| {
        if let Stmt::Let(_, Expr::Load { memory: Memory::Scratch(position), .. }) = stmt {
            read.push(*position);
        }
    });
    read.sort_unstable();
    read.dedup();
    drop_stores(&mut kernel.body, &read);
    kernel.scratch = read.iter().map(|position| kernel.scratch[*position as usize].clone()).collect();
    for_each_access(&mut kernel.body, &mut |memory, _| {
        if let Memory::Scratch(position) = memory {
            *position = read.partition_point(|other| other < position) as u32;
        }
    });
}

fn take_offsets(kernel: &mut Kernel, facts: &Facts) -> Vec<Size> {
    let mut offsets: Vec<Option<Size>> = vec![None; kernel.buffers.len()];
    for_each_access(&mut kernel.body, &mut |memory, index| {
        let Memory::Buffer(position) = memory else { return };
        let fixed = parts(index).into_iter().find(|(varying, _)| varying.is_empty()).map_or(Size::ZERO, |part| part.1);
        let least = &mut offsets[*position as usize];
        if least.as_ref().is_none_or(|least| facts.hint(&fixed) < facts.hint(least)) {
            *least = Some(fixed);
        }
    });
    let offsets: Vec<Size> = offsets.into_iter().map(|offset| offset.unwrap_or(Size::ZERO)).collect();
    for_each_access(&mut kernel.body, &mut |memory, index| {
        if let Memory::Buffer(position) = memory {
            *index = &*index - &offsets[*position as usize];
        }
    });
    offsets
}
