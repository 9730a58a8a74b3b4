//! Built C on random kernels.

use crate::harness::{Case, Outcome, run_built, targets};
use crate::programs::{difference, random_case, seeds};

#[test]
fn built_c_agrees_with_the_interpreter() {
    let seeds = seeds();
    let cases: Vec<Case> = seeds.clone().map(random_case).collect();
    let wanted: Vec<Outcome> = cases.iter().map(Case::interpret).collect();
    assert!(wanted.iter().flatten().count() * 4 > cases.len() * 3, "most kernels should run to their end");
    for target in targets() {
        for (((seed, case), found), wanted) in seeds.clone().zip(&cases).zip(run_built(&cases, target)).zip(&wanted) {
            if let Some(difference) = difference(case, &found, wanted) {
                panic!("{target:?}, seed {seed}: {difference}, with ints {:?} in\n{}", case.ints, case.kernel);
            }
        }
    }
}
