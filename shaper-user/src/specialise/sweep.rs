//! Drops the instructions of a function whose results are never used, and jumps that go nowhere.

use std::ops::Range;

use super::{
    fold::Access,
    instruction::{Instruction, Kind, op},
};

const CLOBBERED_BY_CALLS: u16 = 0b11_1111;

/// The registers and the cells of the frame that are yet to be read.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Needed {
    registers: u16,
    cells: u128,
}

impl Needed {
    fn or(self, other: Self) -> Self {
        Self { registers: self.registers | other.registers, cells: self.cells | other.cells }
    }

    /// What is needed before an instruction, if this is after it; `None` if it has no effect.
    fn before(self, instruction: &Instruction, access: Access) -> Option<Self> {
        let dst = 1 << instruction.dst;
        let source = instruction.source().map_or(0, |source| 1 << source);
        let (writes, reads) = match instruction.kind() {
            Kind::Gone => return None,
            Kind::WideLoad | Kind::Load | Kind::Arithmetic if self.registers & dst == 0 => {
                return None;
            }
            Kind::Store if access.writes != 0 && access.writes & self.cells == 0 => return None,
            Kind::WideLoad => (dst, 0),
            Kind::Load => (dst, 1 << instruction.src),
            Kind::Arithmetic if instruction.operation() == op::MOV => (dst, source),
            Kind::Arithmetic | Kind::Store | Kind::Branch => (0, dst | source),
            Kind::Atomic => {
                (0, dst | source | u16::from(instruction.immediate == COMPARE_AND_SWAP))
            }
            Kind::Call | Kind::Helper => (CLOBBERED_BY_CALLS, (2 << instruction.arguments()) - 2),
            Kind::Jump => (0, 0),
            Kind::Exit => (0, 1),
        };
        let overwritten = if access.whole { access.writes } else { 0 };
        Some(Self {
            registers: self.registers & !writes | reads,
            cells: self.cells & !overwritten | access.reads,
        })
    }
}

const COMPARE_AND_SWAP: i32 = 0xf1;

pub fn run(code: &mut [Instruction], range: Range<usize>, accesses: &[Access]) {
    let start = range.start;
    let code = &mut code[range];
    while drop_unused(code, start, accesses) | shorten_jumps(code, start) {}
}

/// Returns whether it dropped any.
fn drop_unused(code: &mut [Instruction], start: usize, accesses: &[Access]) -> bool {
    let (mut needed, mut used) = (vec![Needed::default(); code.len() + 1], vec![false; code.len()]);
    let mut changed = true;
    while std::mem::take(&mut changed) {
        for (index, instruction) in code.iter().enumerate().rev() {
            let after = match instruction.kind() {
                Kind::Exit => Needed::default(),
                Kind::Jump => needed[instruction.target - start],
                Kind::Branch => needed[instruction.target - start].or(needed[index + 1]),
                _ => needed[index + 1],
            };
            let before = after.before(instruction, accesses[index]);
            used[index] = before.is_some();
            let before = before.unwrap_or(after);
            changed |= std::mem::replace(&mut needed[index], before) != before;
        }
    }
    for (instruction, _) in code.iter_mut().zip(used).filter(|(_, used)| !used) {
        changed |= std::mem::replace(instruction, Instruction::GONE).kind() != Kind::Gone;
    }
    changed
}

/// Sends each jump straight to where it ends up, and drops those that skip nothing and all that
/// is then unreachable. Returns whether it dropped any.
fn shorten_jumps(code: &mut [Instruction], start: usize) -> bool {
    let landing = |code: &[Instruction], mut index: usize| {
        // Bounded, since a loop of jumps has no end.
        for _ in 0..code.len() {
            match code.get(index).map(Instruction::kind) {
                Some(Kind::Gone) => index += 1,
                Some(Kind::Jump) => index = code[index].target - start,
                _ => break,
            }
        }
        index
    };
    let mut changed = false;
    for index in (0..code.len()).rev() {
        let kind = code[index].kind();
        if matches!(kind, Kind::Jump | Kind::Branch) {
            let target = landing(code, code[index].target - start);
            code[index].target = start + target;
            if landing(code, index + 1) == target {
                (code[index], changed) = (Instruction::GONE, true);
            }
        }
    }

    let (mut reached, mut waiting) = (vec![false; code.len()], vec![0]);
    while let Some(index) = waiting.pop() {
        if index < code.len() && !std::mem::replace(&mut reached[index], true) {
            let kind = code[index].kind();
            waiting.extend(
                matches!(kind, Kind::Jump | Kind::Branch).then(|| code[index].target - start),
            );
            waiting.extend((!matches!(kind, Kind::Jump | Kind::Exit)).then_some(index + 1));
        }
    }
    for (instruction, _) in code.iter_mut().zip(reached).filter(|(_, reached)| !reached) {
        changed |= std::mem::replace(instruction, Instruction::GONE).kind() != Kind::Gone;
    }
    changed
}
