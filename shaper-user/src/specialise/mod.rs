//! Cuts a linked BPF program down to what one plan needs.
//!
//! The verifier removes branches that a frozen map decides, but it leaves the instructions that
//! fed them, and its time grows with all the code that it is given. So reads of the plan are
//! folded into constants here, and whatever is then unreachable or unused is dropped. The kernel
//! still verifies the result.

mod fold;
mod instruction;
mod sweep;
#[cfg(test)]
mod tests;

use aya_obj::{
    Function,
    generated::{bpf_func_info, bpf_insn, bpf_line_info},
};

use self::instruction::{Instruction, Kind};

/// A frozen map, whose value the program reads through direct loads.
#[derive(Clone, Copy)]
pub struct Constants<'a> {
    pub fd: i32,
    pub bytes: &'a [u8],
}

/// Specialises a program, and keeps its function and line information in step.
pub fn function(function: &mut Function, constants: Constants<'_>) {
    let starts: Vec<_> =
        function.func_info.func_info.iter().map(|info| info.insn_off as usize).collect();
    let (instructions, origins) = program(&function.instructions, &starts, constants);
    let (mut functions, mut lines) = (Vec::new(), Vec::<bpf_line_info>::new());
    let mut current = None;
    for (offset, &origin) in (0..).zip(&origins) {
        let owner = starts.partition_point(|&start| start <= origin) - 1;
        let is_first = current.replace(owner) != Some(owner);
        if is_first {
            functions
                .push(bpf_func_info { insn_off: offset, ..function.func_info.func_info[owner] });
        }
        let known = &function.line_info.line_info;
        let line = known[..known.partition_point(|line| line.insn_off as usize <= origin)].last();
        let is_new =
            |line: &&bpf_line_info| lines.last().is_none_or(|last| last.line_col != line.line_col);
        lines.extend(
            line.filter(|line| is_first || is_new(line))
                .map(|&line| bpf_line_info { insn_off: offset, ..line }),
        );
    }
    function.instructions = instructions;
    (function.func_info.num_info, function.func_info.func_info) =
        (functions.len() as u32, functions);
    (function.line_info.num_info, function.line_info.line_info) = (lines.len() as u32, lines);
}

/// Returns the new program, and for each of its slots the old one that it came from. `starts` has
/// the first slot of each function.
fn program(
    slots: &[bpf_insn],
    starts: &[usize],
    constants: Constants<'_>,
) -> (Vec<bpf_insn>, Vec<usize>) {
    // An instruction keeps its index until the end; one that is dropped becomes `Kind::Gone`.
    let mut code = instruction::decode(slots);
    let mut reached = vec![false; starts.len()];
    let mut waiting = vec![0];
    let range = |function: usize| {
        starts[function]..starts.get(function + 1).copied().unwrap_or(slots.len())
    };
    while let Some(function) = waiting.pop() {
        if std::mem::replace(&mut reached[function], true) {
            continue;
        }
        let frame = fold::run(&mut code, range(function), constants);
        sweep::run(&mut code, range(function), &frame);
        let calls =
            code[range(function)].iter().filter_map(|instruction| match instruction.kind() {
                Kind::Call => Some(instruction.target),
                _ => None,
            });
        waiting.extend(calls.filter_map(|target| starts.binary_search(&target).ok()));
    }
    for function in (0..starts.len()).filter(|&function| !reached[function]) {
        code[range(function)].fill(Instruction::GONE);
    }
    instruction::encode(&code)
}
