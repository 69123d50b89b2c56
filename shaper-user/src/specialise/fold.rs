//! Finds what is known at each instruction of a function, and puts constants in place of it.

use std::{collections::BTreeSet, ops::Range};

use aya_obj::generated::BPF_PSEUDO_MAP_VALUE;

use super::{
    Constants,
    instruction::{FRAME_POINTER, Instruction, Kind, op},
};

/// The stack, in 4-byte cells from the top.
const CELLS: usize = 128;
const LOW: u64 = u32::MAX as u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Value {
    /// A number or a pointer, of which the bits not in `unknown` are those of `known`.
    Bits {
        known: u64,
        unknown: u64,
    },
    /// Pointers at a fixed offset.
    Constants(i32),
    Frame(i32),
    /// It may point anywhere into the frame.
    Stray,
}

const ANY: Value = Value::Bits { known: 0, unknown: !0 };

impl Value {
    fn exactly(known: u64) -> Self {
        Self::Bits { known, unknown: 0 }
    }

    fn bits(self) -> (u64, u64) {
        if let Self::Bits { known, unknown } = self { (known, unknown) } else { (0, !0) }
    }

    fn number(self) -> Option<u64> {
        if let Self::Bits { known, unknown: 0 } = self { Some(known) } else { None }
    }

    fn is_frame(self) -> bool {
        matches!(self, Self::Frame(_) | Self::Stray)
    }

    /// Its lowest bytes.
    fn narrowed(self, size: usize) -> Self {
        let ((known, unknown), mask) = (self.bits(), u64::MAX >> (64 - 8 * size.min(8)));
        if size == 8 { self } else { Self::Bits { known: known & mask, unknown: unknown & mask } }
    }

    fn join(self, other: Self) -> Self {
        let ((a, a_unknown), (b, b_unknown)) = (self.bits(), other.bits());
        let unknown = a_unknown | b_unknown | (a ^ b);
        match self {
            _ if self == other => self,
            _ if self.is_frame() || other.is_frame() => Self::Stray,
            _ => Self::Bits { known: a & !unknown, unknown },
        }
    }
}

#[derive(Clone)]
struct State {
    registers: [Value; 11],
    /// What has been stored in the frame: its offset, its size and its value.
    stored: Vec<(i32, usize, Value)>,
}

impl State {
    /// Returns whether anything was forgotten.
    fn join(&mut self, other: &Self) -> bool {
        let mut changed = false;
        let mut merge = |own: &mut Value, theirs: Value| {
            let joined = own.join(theirs);
            changed |= std::mem::replace(own, joined) != joined;
        };
        self.registers.iter_mut().zip(other.registers).for_each(|(own, theirs)| merge(own, theirs));
        self.stored
            .iter_mut()
            .for_each(|(offset, size, own)| merge(own, other.load(*offset, *size)));
        // A pointer to the frame is never forgotten, lest a write through it go unseen.
        for &(offset, size, value) in other.stored.iter().filter(|stored| stored.2.is_frame()) {
            if !self.load(offset, size).is_frame() {
                self.store(offset, size, value.join(ANY));
                changed = true;
            }
        }
        changed
    }

    fn load(&self, offset: i32, size: usize) -> Value {
        let found = self.stored.iter().find(|stored| stored.0 == offset && stored.1 >= size);
        found.map_or(ANY, |stored| stored.2).narrowed(size)
    }

    fn store(&mut self, offset: i32, size: usize, value: Value) {
        self.stored.retain(|stored| {
            stored.0 + stored.1 as i32 <= offset || stored.0 >= offset + size as i32
        });
        if value != ANY {
            self.stored.push((offset, size, value.narrowed(size)));
        }
    }

    /// Something may have written anywhere in the frame.
    fn forget_frame(&mut self) {
        self.stored.iter_mut().for_each(|stored| stored.2 = stored.2.join(ANY));
    }

    fn operand(&self, instruction: &Instruction) -> Value {
        let immediate = Value::exactly(i64::from(instruction.immediate) as u64);
        instruction.source().map_or(immediate, |source| self.registers[source])
    }

    /// Runs an instruction, and returns the cells of the frame that it uses.
    fn step(&mut self, instruction: &Instruction, constants: Constants<'_>) -> Access {
        let (dst, size, offset) =
            (instruction.dst, instruction.size(), i32::from(instruction.offset));
        let mut access = Access::default();
        match instruction.kind() {
            Kind::WideLoad => {
                self.registers[dst] = match instruction.src as u32 {
                    0 => Value::exactly(
                        (instruction.high as u64) << 32 | instruction.immediate as u64 & LOW,
                    ),
                    BPF_PSEUDO_MAP_VALUE if instruction.immediate == constants.fd => {
                        Value::Constants(instruction.high)
                    }
                    _ => ANY,
                }
            }
            Kind::Load => {
                self.registers[dst] = match self.registers[instruction.src] {
                    Value::Constants(base) => {
                        read(constants.bytes, base + offset, size).unwrap_or(ANY)
                    }
                    Value::Frame(base) => {
                        access.reads = cells(base + offset, size);
                        self.load(base + offset, size)
                    }
                    Value::Stray => {
                        access.reads = !0;
                        if size == 8 { Value::Stray } else { ANY }
                    }
                    Value::Bits { .. } => ANY,
                }
                .narrowed(size);
            }
            Kind::Store if let Value::Frame(base) = self.registers[dst] => {
                access.writes = cells(base + offset, size);
                access.whole = size >= 4;
                self.store(base + offset, size, self.operand(instruction));
            }
            Kind::Store | Kind::Atomic => {
                if self.registers[dst].is_frame() {
                    access.reads = !0;
                    self.forget_frame();
                }
                if instruction.kind() == Kind::Atomic {
                    // Some leave the old value in one of these.
                    (self.registers[0], self.registers[instruction.src]) =
                        (self.registers[0].join(ANY), self.registers[instruction.src].join(ANY));
                }
            }
            Kind::Arithmetic => {
                self.registers[dst] =
                    compute(instruction, self.registers[dst], self.operand(instruction))
            }
            Kind::Call | Kind::Helper => {
                for register in 1..=instruction.arguments() {
                    match self.registers[register] {
                        Value::Frame(key) if register == 2 && instruction.takes_key() => {
                            access.reads |= cells(key, 8.min(key.unsigned_abs() as usize));
                        }
                        value if value.is_frame() => {
                            access.reads = !0;
                            self.forget_frame();
                        }
                        _ => {}
                    }
                }
                self.registers[..=5].fill(ANY);
            }
            Kind::Gone | Kind::Jump | Kind::Branch | Kind::Exit => {}
        }
        access
    }
}

/// Masks of the cells of the frame that an instruction reads and writes.
#[derive(Clone, Copy, Default)]
pub struct Access {
    pub reads: u128,
    pub writes: u128,
    /// It writes all of each cell.
    pub whole: bool,
}

fn cells(offset: i32, size: usize) -> u128 {
    let cell = |byte: i32| ((-1 - byte) as usize / 4).min(CELLS - 1);
    (cell(offset + size as i32 - 1)..=cell(offset)).fold(0, |mask, cell| mask | 1 << cell)
}

fn read(bytes: &[u8], offset: i32, size: usize) -> Option<Value> {
    let mut word = [0; 8];
    word[..size].copy_from_slice(bytes.get(usize::try_from(offset).ok()?..)?.get(..size)?);
    Some(Value::exactly(u64::from_le_bytes(word)))
}

fn signed(value: u64, wide: bool) -> i64 {
    if wide { value as i64 } else { (value as i32).into() }
}

fn compute(instruction: &Instruction, left: Value, right: Value) -> Value {
    let (operation, wide) = (instruction.operation(), instruction.is_wide());
    let size = if wide { 8 } else { 4 };
    if operation == op::MOV {
        return right.narrowed(size);
    }
    match (operation, left, right.number().and_then(|step| i32::try_from(step as i64).ok())) {
        (op::ADD, Value::Constants(base), Some(step)) if wide => {
            return Value::Constants(base.wrapping_add(step));
        }
        (op::ADD, Value::Frame(base), Some(step)) if wide => {
            return Value::Frame(base.wrapping_add(step));
        }
        _ if left.is_frame() || right.is_frame() => return Value::Stray,
        (op::END, ..) => return ANY,
        _ => {}
    }
    let ((a, a_unknown), (b, b_unknown)) =
        (left.narrowed(size).bits(), right.narrowed(size).bits());
    let shift = b & (8 * size as u64 - 1);
    let (known, unknown) = match operation {
        op::AND => (a & b, (a | a_unknown) & (b | b_unknown) & !(a & b)),
        op::OR => (a | b, (a_unknown | b_unknown) & !(a | b)),
        op::XOR => ((a ^ b) & !(a_unknown | b_unknown), a_unknown | b_unknown),
        op::LSH if b_unknown == 0 => (a << shift, a_unknown << shift),
        op::RSH if b_unknown == 0 => (a >> shift, a_unknown >> shift),
        op::MUL if a | a_unknown == 0 || b | b_unknown == 0 => (0, 0),
        _ if a_unknown | b_unknown != 0 => (0, !0),
        op::ADD => (a.wrapping_add(b), 0),
        op::SUB => (a.wrapping_sub(b), 0),
        op::MUL => (a.wrapping_mul(b), 0),
        op::DIV => (a.checked_div(b).unwrap_or(0), 0),
        op::MOD => (a.checked_rem(b).unwrap_or(a), 0),
        op::NEG => (a.wrapping_neg(), 0),
        op::ARSH => ((signed(a, wide) >> shift) as u64, 0),
        _ => (0, !0),
    };
    Value::Bits { known, unknown }.narrowed(size)
}

/// Whether a branch is taken, if that is known.
fn is_taken(instruction: &Instruction, state: &State) -> Option<bool> {
    let wide = instruction.is_wide();
    let [left, right] = [state.registers[instruction.dst], state.operand(instruction)];
    let [(a, a_unknown), (b, b_unknown)] =
        [left, right].map(|value| value.narrowed(if wide { 8 } else { 4 }).bits());
    let differ = (a ^ b) & !(a_unknown | b_unknown) != 0;
    // Where the least and the greatest that each can be agree on the order, it is known.
    let below = |a: (u64, u64), b: (u64, u64)| {
        (a.0 | a.1 < b.0).then_some(true).or((a.0 >= b.0 | b.1).then_some(false))
    };
    let (left, right) = ((a, a_unknown), (b, b_unknown));
    Some(match instruction.operation() {
        op::JEQ if differ => false,
        op::JNE if differ => true,
        op::JLT => below(left, right)?,
        op::JGE => !below(left, right)?,
        op::JGT => below(right, left)?,
        op::JLE => !below(right, left)?,
        _ if a_unknown | b_unknown != 0 => return None,
        op::JEQ => true,
        op::JNE => false,
        op::JSET => a & b != 0,
        op::JSGT => signed(a, wide) > signed(b, wide),
        op::JSGE => signed(a, wide) >= signed(b, wide),
        op::JSLT => signed(a, wide) < signed(b, wide),
        op::JSLE => signed(a, wide) <= signed(b, wide),
        _ => return None,
    })
}

/// The cheapest instruction that does the same in this state. `result` is what it leaves in its
/// destination.
fn simplest(instruction: Instruction, before: &[Value; 11], result: Value, fd: i32) -> Instruction {
    let (kind, operation) = (instruction.kind(), instruction.operation());
    if matches!(kind, Kind::Load | Kind::Arithmetic) {
        match result {
            Value::Bits { known, unknown: 0 } => {
                return Instruction::constant(instruction.dst, known);
            }
            Value::Constants(offset) if offset >= 0 => {
                return Instruction::map_value(instruction.dst, fd, offset);
            }
            _ => {}
        }
    }
    let Some(value) = instruction.source().and_then(|source| before[source].number()) else {
        return instruction;
    };
    let wide = if kind == Kind::Store { instruction.size() == 8 } else { instruction.is_wide() };
    let Ok(immediate) = i32::try_from(signed(value, wide)) else { return instruction };
    match (kind, operation, immediate) {
        (Kind::Arithmetic, op::ADD | op::SUB | op::OR | op::XOR, 0)
        | (Kind::Arithmetic, op::AND, -1)
            if wide =>
        {
            Instruction::GONE
        }
        // The verifier refuses these as immediates.
        (Kind::Arithmetic, op::DIV | op::MOD, 0) => instruction,
        (Kind::Arithmetic, op::LSH | op::RSH | op::ARSH, _) if !(0..32).contains(&immediate) => {
            instruction
        }
        // Linux 6.1 follows a value through the stack only if it is stored from a register.
        (Kind::Store, ..) if before[instruction.dst].is_frame() => instruction,
        (Kind::Arithmetic | Kind::Branch | Kind::Store, ..) => {
            instruction.with_immediate(immediate)
        }
        _ => instruction,
    }
}

/// Folds the function in `range`, and returns how each of its instructions uses the frame.
pub fn run(code: &mut [Instruction], range: Range<usize>, constants: Constants<'_>) -> Vec<Access> {
    let start = range.start;
    let mut is_target = vec![false; range.len()];
    for instruction in
        code[range.clone()].iter().filter(|jump| matches!(jump.kind(), Kind::Jump | Kind::Branch))
    {
        is_target[instruction.target - start] = true;
    }
    let mut entry = State { registers: [ANY; 11], stored: Vec::new() };
    entry.registers[FRAME_POINTER] = Value::Frame(0);
    let mut states = vec![None; range.len()];
    states[0] = Some(entry);

    // Each walk goes from one target to the next, and overwrites what an earlier one concluded.
    let mut folded = vec![(Instruction::GONE, Access::default()); range.len()];
    let mut waiting = BTreeSet::from([0]);
    while let Some(first) = waiting.pop_first() {
        let Some(mut state) = states[first].clone() else { continue };
        let mut reach = |index: usize, state: &State| {
            let changed = match &mut states[index] {
                Some(known) => known.join(state),
                none => none.replace(state.clone()).is_none(),
            };
            if changed {
                waiting.insert(index);
            }
        };
        for index in first..range.len() {
            if index != first && is_target[index] {
                reach(index, &state);
                break;
            }
            let (mut instruction, before) = (code[start + index], state.registers);
            if instruction.kind() == Kind::Branch
                && let Some(taken) = is_taken(&instruction, &state)
            {
                instruction =
                    if taken { Instruction::jump(instruction.target) } else { Instruction::GONE };
            }
            let access = state.step(&instruction, constants);
            let simplest =
                simplest(instruction, &before, state.registers[instruction.dst], constants.fd);
            folded[index] = (
                simplest,
                if simplest.kind() == instruction.kind() { access } else { Access::default() },
            );
            if matches!(instruction.kind(), Kind::Jump | Kind::Branch) {
                reach(instruction.target - start, &state);
            }
            if matches!(instruction.kind(), Kind::Jump | Kind::Exit) {
                break;
            }
        }
    }
    let (instructions, accesses): (Vec<_>, _) = folded.into_iter().unzip();
    code[range].copy_from_slice(&instructions);
    accesses
}
