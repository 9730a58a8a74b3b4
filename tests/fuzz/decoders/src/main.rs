//! The process under test for the decoders. It speaks the same lines of JSON as `fuzz.worker`.
//!
//! A panic, a failed assertion and a stack overflow all end it, which the fuzzer takes for a crash.

mod kernels;
mod records;
mod settings;

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

/// Good inputs for each decoder. Plans and most kernels come from a cache that other cases have filled.
fn samples(cache: &Path) -> BTreeMap<&'static str, Vec<String>> {
    let plans = records::plans_in(cache);
    let (texts, jobs) = kernels::samples(&plans);
    let (records, bundle) = records::samples();
    let samples = [
        ("kernel", texts),
        ("job", jobs),
        ("plan", plans),
        ("record", records.clone()),
        ("sealed record", records),
        ("bundle", vec![bundle]),
        ("settings", settings::FILES.map(Vec::from).to_vec()),
        ("variable", settings::VARIABLES.map(Vec::from).to_vec()),
    ];
    let as_text = |bytes: &Vec<u8>| bytes.iter().copied().map(char::from).collect();
    let present = samples.into_iter().filter(|(_, inputs)| !inputs.is_empty());
    present.map(|(decoder, inputs)| (decoder, inputs.iter().map(as_text).collect())).collect()
}

fn is_accepted(decoder: &str, input: &[u8]) -> bool {
    match decoder {
        "kernel" => kernels::text(input),
        "job" => kernels::job(input),
        "plan" => stoker_storage::decode::<stoker_ir::plan::Plan>(input).is_ok(),
        "record" => records::record(input),
        "sealed record" => records::sealed_record(input),
        "bundle" => records::bundle(input),
        "settings" => settings::file(input),
        "variable" => settings::variable(input),
        _ => panic!("there is no decoder {decoder:?}"),
    }
}

fn main() {
    for line in std::io::stdin().lines() {
        let request: Value = serde_json::from_str(&line.unwrap()).unwrap();
        if let Some(cache) = request["samples"].as_str() {
            println!("{}", json!(samples(Path::new(cache))));
            continue;
        }
        println!("null");
        let case = &request["judge"];
        let input: Vec<u8> = case["source"].as_str().unwrap().chars().map(|character| character as u8).collect();
        let accepted = is_accepted(case["options"]["decoder"].as_str().unwrap(), &input);
        println!("{}", json!({ "outcome": if accepted { "accepted" } else { "refused" } }));
    }
}
