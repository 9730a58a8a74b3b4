//! The manual's list of operators follows from the table. `UPDATE_EXPECT=1` writes it anew.

use std::collections::BTreeSet;

use stoker_ir::Operator;
use stoker_ir::operators::Lowering;

const HEAD: &str = "# Operators

These ATen operators run on stoker's own kernels, in their usual cases. Every other operator, and an unusual case of
one of these, is a call to ATen inside the graph. `stoker.explain` shows which. This page is generated.

| Family | Operators |
|-|-|
";

#[test]
fn the_manual_lists_what_is_fused() {
    let mut families: Vec<Lowering> = Operator::declared().map(Operator::lowering).collect();
    families.dedup();
    let row = |family: &Lowering| {
        let members = Operator::declared().filter(|operator| operator.lowering() == *family);
        let names: BTreeSet<String> = members.map(|operator| format!("`{}`", operator.base())).collect();
        format!("| {family:?} | {} |\n", Vec::from_iter(names).join(", "))
    };
    let rows: String = families.iter().filter(|family| **family != Lowering::Aten).map(row).collect();
    expect_test::expect_file!["../../../docs/operators.md"].assert_eq(&(HEAD.to_owned() + &rows));
}

#[test]
fn names_lead_back_to_their_operators() {
    assert!(Operator::declared().all(|operator| Operator::named(&operator.to_string()) == operator));
    assert_eq!(Operator::IndexCopy.in_place(), Operator::IndexCopyInPlace);
    assert_eq!(Operator::named("mine.twice.default").base(), "twice");
}
