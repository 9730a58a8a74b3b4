//! A minimum cut, by Dinic's maximum flow.

use std::collections::VecDeque;

pub const UNCUTTABLE: i64 = i64::MAX / 4;

/// Edge `e ^ 1` is the reverse of edge `e`.
pub struct Network {
    edges_from: Vec<Vec<usize>>,
    heads: Vec<usize>,
    spare: Vec<i64>,
}

impl Network {
    pub fn new(vertices: usize) -> Network {
        Network { edges_from: vec![Vec::new(); vertices], heads: Vec::new(), spare: Vec::new() }
    }

    /// Gives the first of them.
    pub fn add_vertices(&mut self, count: usize) -> usize {
        self.edges_from.resize(self.edges_from.len() + count, Vec::new());
        self.edges_from.len() - count
    }

    pub fn connect(&mut self, from: usize, to: usize, capacity: i64) {
        for (tail, head, spare) in [(from, to, capacity), (to, from, 0)] {
            self.edges_from[tail].push(self.heads.len());
            self.heads.push(head);
            self.spare.push(spare);
        }
    }

    /// Which vertices lie on the sink's side of the minimum cut that is nearest to the sink.
    pub fn sink_side(mut self, source: usize, sink: usize) -> Vec<bool> {
        loop {
            let distances = self.distances_to(sink);
            if distances[source].is_none() {
                return distances.iter().map(Option::is_some).collect();
            }
            self.saturate_shortest_paths(source, sink, &distances);
        }
    }

    fn distances_to(&self, sink: usize) -> Vec<Option<u32>> {
        let mut distances = vec![None; self.edges_from.len()];
        distances[sink] = Some(0);
        let mut queue = VecDeque::from([(sink, 0)]);
        while let Some((vertex, distance)) = queue.pop_front() {
            for edge in &self.edges_from[vertex] {
                let before = self.heads[*edge];
                if self.spare[edge ^ 1] > 0 && distances[before].is_none() {
                    distances[before] = Some(distance + 1);
                    queue.push_back((before, distance + 1));
                }
            }
        }
        distances
    }

    fn saturate_shortest_paths(&mut self, source: usize, sink: usize, distances: &[Option<u32>]) {
        let mut tried = vec![0; self.edges_from.len()];
        let mut path: Vec<usize> = Vec::new();
        loop {
            let vertex = path.last().map_or(source, |edge| self.heads[*edge]);
            if vertex == sink {
                let flow = path.iter().map(|edge| self.spare[*edge]).min().unwrap_or(0);
                for edge in path.drain(..) {
                    self.spare[edge] -= flow;
                    self.spare[edge ^ 1] += flow;
                }
                continue;
            }
            match self.edges_from[vertex].get(tried[vertex]) {
                Some(&edge) => {
                    let nearer = distances[self.heads[edge]].map(|distance| distance + 1) == distances[vertex];
                    if nearer && self.spare[edge] > 0 {
                        path.push(edge);
                    } else {
                        tried[vertex] += 1;
                    }
                }
                None => match path.pop() {
                    Some(edge) => tried[self.heads[edge ^ 1]] += 1,
                    None => return,
                },
            }
        }
    }
}
