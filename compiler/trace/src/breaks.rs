//! The reasons for which a trace can end early. Codes are stable: add new ones, and never renumber.

/// One kind of graph break.
#[derive(Debug, PartialEq, Eq)]
pub struct BreakCode {
    pub code: &'static str,
    pub summary: &'static str,
    pub hint: &'static str,
}

macro_rules! break_codes {
    ($($name:ident $code:literal $summary:literal $hint:literal;)*) => {
        $(pub(crate) const $name: &BreakCode = &BreakCode { code: $code, summary: $summary, hint: $hint };)*

        pub const BREAK_CODES: &[&BreakCode] = &[$($name),*];
    };
}

break_codes! {
    DATA_DEPENDENT "B001" "Python needs a value that is inside a tensor"
        "Keep the choice in tensors, with torch.where or a mask.";
    UNKNOWN_CALL "B002" "A function written in C is not known to be free of side effects"
        "Move the call out of the compiled function, or wrap it with torch.library.custom_op.";
    DISABLED "B003" "The function is marked as not to be compiled"
        "Remove torch.compiler.disable or graph_break to compile through it.";
    TENSOR_OPERATION "B004" "A tensor operation cannot be recorded"
        "Move it to the start or the end of the compiled function.";
    OPAQUE_VALUE "B005" "A value cannot be guarded, so what is done with it cannot be traced"
        "Convert it to a tensor, a number or a builtin container before the call.";
    BYTECODE "B006" "The Python construct is not supported"
        "Move the statement out of the compiled function.";
    ESCAPES "B007" "A value made while tracing outlives the graph and cannot be rebuilt"
        "Consume generators and iterators before they are returned or stored.";
    SIDE_EFFECT "B008" "A side effect cannot be replayed after the graph"
        "Move it out of the compiled function.";
    LIMIT "B009" "The code runs too long or too deep to be traced"
        "Compile the body of the loop or of the recursion instead.";
    RAISES "B010" "The code raises an exception, so eager PyTorch runs the call"
        "The exception is the program's own: it is raised without stoker too.";
    LOOP_TURN "B011" "A loop that a graph break has left is compiled one turn at a time"
        "Remove the break from the loop's body.";
    OVERLAP "B012" "An input that is written shares memory with another input"
        "Pass tensors that do not overlap, or clone one of them.";
    UNREPEATABLE "B013" "A checkpoint may compute something else in the backward, which would make eager's gradient wrong"
        "Pass it all that changes later as arguments, and draw from the default generator with `preserve_rng_state=True`.";
}

#[cfg(test)]
mod tests {
    use super::BREAK_CODES;
    use crate::tracer::{DEPTH_LIMIT, INSTRUCTION_LIMIT, TENSOR_CALL_LIMIT};

    /// `UPDATE_EXPECT=1 cargo test -p stoker-trace` rewrites the page.
    #[test]
    fn the_manual_lists_every_code() {
        let rows: String =
            BREAK_CODES.iter().map(|code| format!("| {} | {} | {} |\n", code.code, code.summary, code.hint)).collect();
        let page = format!(
            "# Break codes\n\n<!-- Generated from compiler/trace/src/breaks.rs by its test. -->\n\n\
             `stoker.explain`, `STOKER_LOG=breaks` and `stoker.Unsupported` name each break by one of these codes.\n\n\
             | Code | Meaning | What to do |\n|-|-|-|\n{rows}\n\
             The limits behind B009 are {INSTRUCTION_LIMIT} instructions, {TENSOR_CALL_LIMIT} tensor operations and \
             {DEPTH_LIMIT} nested calls in one trace.\n"
        );
        expect_test::expect_file!["../../../docs/breaks.md"].assert_eq(&page);
    }
}
