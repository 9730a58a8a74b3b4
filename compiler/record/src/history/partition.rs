//! Shares autograd's nodes out among the parts of a history.
//!
//! A node joins its users' part if they all have the same one, and otherwise starts a part. In
//!
//! ```text
//! shared = x.sin()
//! return (shared * 2).exp(), shared.cos()
//! ```
//!
//! `mul` joins `exp`, while `sin` has users in two parts and so gets a third.
//!
//! A long model is cut further, so that gradients reach their weights while the rest is still being computed.

/// The bytes of weights after which a part ends. It is the size of DDP's usual bucket.
const WEIGHTS_PER_PART: i64 = 25 << 20;

/// What matters here of a node. Each comes after those that it leads to.
#[derive(Clone, Default)]
pub struct Sketch {
    /// The node that each edge leads to, with which of its results.
    pub next: Vec<(usize, usize)>,
    /// The bytes of the leaves that it is the first to use, and whether it uses any.
    pub new_weights: i64,
    pub has_weights: bool,
    /// It only views or casts its operand.
    pub only_adapts: bool,
    pub checkpoint: Option<usize>,
    /// The results that the caller gets.
    pub shown: Vec<usize>,
    /// It must start a part.
    pub is_root: bool,
    /// No other node may join its part.
    pub stands_alone: bool,
    /// It takes zeros for a gradient that does not arrive, so what follows it is the same whichever do.
    pub fills: bool,
}

fn users_of(nodes: &[Sketch]) -> Vec<Vec<usize>> {
    let mut users = vec![Vec::new(); nodes.len()];
    for (user, node) in nodes.iter().enumerate() {
        node.next.iter().for_each(|(next, _)| users[*next].push(user));
    }
    users
}

/// By node, the results that get a gradient, in order.
pub fn used_results(nodes: &[Sketch]) -> Vec<Vec<usize>> {
    let mut used: Vec<Vec<usize>> = nodes.iter().map(|node| node.shown.clone()).collect();
    nodes.iter().flat_map(|node| &node.next).for_each(|(next, result)| used[*next].push(*result));
    for results in &mut used {
        results.sort_unstable();
        results.dedup();
    }
    used
}

/// By node, the root of its part.
pub fn roots(nodes: &[Sketch]) -> Vec<usize> {
    let (users, used) = (users_of(nodes), used_results(nodes));
    let is_cut = cuts(nodes, &users);
    let takes_others = |root: usize| !nodes[root].stands_alone && (nodes[root].fills || used[root].len() == 1);
    let mut roots: Vec<usize> = (0..nodes.len()).collect();
    for node in (0..nodes.len()).rev().filter(|node| !nodes[*node].is_root && !is_cut[*node]) {
        let mut parts = users[node].iter().map(|user| roots[*user]);
        if let Some(first) = parts.next().filter(|first| takes_others(*first) && parts.all(|other| other == *first)) {
            roots[node] = first;
        }
    }
    roots
}

/// By node, the nearest one through which every backward reaches it.
fn dominators(nodes: &[Sketch], users: &[Vec<usize>]) -> Vec<Option<usize>> {
    let mut above: Vec<Option<usize>> = vec![None; nodes.len()];
    for node in (0..nodes.len()).rev().filter(|node| !nodes[*node].is_root) {
        let common = |mut a: usize, &(mut b): &usize| {
            while a != b {
                (a, b) = (above[a.min(b)]?, a.max(b));
            }
            Some(a)
        };
        above[node] = users[node].split_first().and_then(|(first, others)| others.iter().try_fold(*first, common));
    }
    above
}

/// By node, whether a part ends there for its weights' sake.
///
/// A cut costs least at a tensor that is in memory anyway and that all gradients pass through: one with several users,
/// as a residual stream has, or a layer's result in a plain chain.
fn cuts(nodes: &[Sketch], users: &[Vec<usize>]) -> Vec<bool> {
    let above = dominators(nodes, users);
    // These go by node and cover all that it dominates. `uncut` leaves out what is behind a cut.
    let mut all: Vec<i64> = nodes.iter().map(|node| node.new_weights).collect();
    let (mut uncut, mut furthest_exit) = (all.clone(), vec![0; nodes.len()]);
    for (node, parent) in above.iter().enumerate() {
        parent.iter().for_each(|parent| all[*parent] += all[node]);
    }
    let mut whole = all.clone();
    for (node, parent) in above.iter().enumerate().rev() {
        whole[node] = parent.map_or(all[node], |parent| whole[parent]);
    }

    let (mut is_weight, mut is_cut) = (vec![false; nodes.len()], vec![false; nodes.len()]);
    for (position, node) in nodes.iter().enumerate() {
        let next = || node.next.iter().map(|(next, _)| *next);
        let takes_weights = node.has_weights || next().any(|next| is_weight[next]);
        is_weight[position] = node.only_adapts && takes_weights;
        let exits = next().filter(|next| !nodes[*next].is_root).map(|next| above[next].unwrap_or(usize::MAX));
        furthest_exit[position] = exits.fold(furthest_exit[position], usize::max);
        let is_joint = users[position].len() > 1 || takes_weights && furthest_exit[position] <= position;
        // Both sides of a cut inside a checkpoint would compute its first half again.
        let splits_checkpoint =
            node.checkpoint.is_some() && users[position].iter().any(|user| nodes[*user].checkpoint == node.checkpoint);
        is_cut[position] = uncut[position] >= WEIGHTS_PER_PART
            && whole[position] - all[position] >= WEIGHTS_PER_PART / 4
            && is_joint
            && !is_weight[position]
            && !splits_checkpoint;
        if let Some(parent) = above[position] {
            uncut[parent] += if is_cut[position] { 0 } else { uncut[position] };
            furthest_exit[parent] = furthest_exit[parent].max(furthest_exit[position]);
        }
    }
    is_cut
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(next: &[usize], megabytes: i64) -> Sketch {
        let next = next.iter().map(|next| (*next, 0)).collect();
        Sketch { next, new_weights: megabytes << 20, has_weights: megabytes > 0, ..Sketch::default() }
    }

    fn shown(node: Sketch) -> Sketch {
        Sketch { shown: vec![0], is_root: true, ..node }
    }

    #[test]
    fn what_two_results_share_is_a_part_of_its_own() {
        let nodes = [node(&[], 0), node(&[0], 0), node(&[1], 0), shown(node(&[2], 0)), shown(node(&[1], 0))];
        assert_eq!(roots(&nodes), [1, 1, 3, 3, 4]);
    }

    #[test]
    fn a_root_whose_formula_depends_on_what_arrives_stands_alone() {
        let nodes = |fills| [node(&[], 0), Sketch { shown: vec![0, 1], fills, ..shown(node(&[0], 0)) }];
        assert_eq!(roots(&nodes(false)), [0, 1]);
        assert_eq!(roots(&nodes(true)), [1, 1]);
    }

    #[test]
    fn a_plain_chain_is_cut_between_layers() {
        let layers = (0..5).map(|layer: usize| node(Vec::from_iter(layer.checked_sub(1)).as_slice(), 16));
        let nodes: Vec<Sketch> = layers.chain([shown(node(&[4], 0))]).collect();
        assert_eq!(roots(&nodes), [1, 1, 3, 3, 5, 5]);
    }

    #[test]
    fn a_residual_network_is_cut_on_its_stream_and_not_in_a_branch() {
        let mut nodes = vec![node(&[], 1)];
        for stream in [0, 3] {
            nodes.extend([node(&[stream], 40), node(&[stream + 1], 40), node(&[stream, stream + 2], 0)]);
        }
        nodes.push(shown(node(&[6], 0)));
        assert_eq!(roots(&nodes), [3, 3, 3, 3, 7, 7, 7, 7]);
    }
}
