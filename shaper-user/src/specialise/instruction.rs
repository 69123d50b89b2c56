//! BPF instructions (RFC 9669), with jumps by index so that others can be dropped around them.

use aya_obj::generated::{BPF_PSEUDO_CALL, BPF_PSEUDO_MAP_VALUE, bpf_insn};

pub const FRAME_POINTER: usize = 10;

const LD: u8 = 0x00;
const LDX: u8 = 0x01;
const ST: u8 = 0x02;
const STX: u8 = 0x03;
const ALU: u8 = 0x04;
const JMP: u8 = 0x05;
const JMP32: u8 = 0x06;
const ALU64: u8 = 0x07;
const FROM_REGISTER: u8 = 0x08;
const ATOMIC: u8 = 0xc0;
pub const WIDE_LOAD: u8 = 0x18;

/// The operations of arithmetic and of jumps.
pub mod op {
    pub const ADD: u8 = 0x00;
    pub const SUB: u8 = 0x10;
    pub const MUL: u8 = 0x20;
    pub const DIV: u8 = 0x30;
    pub const OR: u8 = 0x40;
    pub const AND: u8 = 0x50;
    pub const LSH: u8 = 0x60;
    pub const RSH: u8 = 0x70;
    pub const NEG: u8 = 0x80;
    pub const MOD: u8 = 0x90;
    pub const XOR: u8 = 0xa0;
    pub const MOV: u8 = 0xb0;
    pub const ARSH: u8 = 0xc0;
    pub const END: u8 = 0xd0;

    pub const JA: u8 = 0x00;
    pub const JEQ: u8 = 0x10;
    pub const JGT: u8 = 0x20;
    pub const JGE: u8 = 0x30;
    pub const JSET: u8 = 0x40;
    pub const JNE: u8 = 0x50;
    pub const JSGT: u8 = 0x60;
    pub const JSGE: u8 = 0x70;
    pub const CALL: u8 = 0x80;
    pub const EXIT: u8 = 0x90;
    pub const JLT: u8 = 0xa0;
    pub const JLE: u8 = 0xb0;
    pub const JSLT: u8 = 0xc0;
    pub const JSLE: u8 = 0xd0;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Gone,
    /// A 64-bit immediate or a map, in two slots.
    WideLoad,
    Load,
    Store,
    Atomic,
    Arithmetic,
    Jump,
    Branch,
    /// Of a function of the program.
    Call,
    Helper,
    Exit,
}

#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    code: u8,
    pub dst: usize,
    pub src: usize,
    pub offset: i16,
    pub immediate: i32,
    /// The immediate of a wide load's second slot.
    pub high: i32,
    /// Where a jump or call goes.
    pub target: usize,
}

impl Instruction {
    pub const GONE: Self =
        Self { code: 0, dst: 0, src: 0, offset: 0, immediate: 0, high: 0, target: 0 };

    pub fn jump(target: usize) -> Self {
        Self { code: JMP | op::JA, target, ..Self::GONE }
    }

    pub fn constant(dst: usize, value: u64) -> Self {
        let (immediate, high) = (value as i32, (value >> 32) as i32);
        let code = match value {
            _ if i64::from(immediate) as u64 == value => ALU64 | op::MOV,
            _ if high == 0 => ALU | op::MOV,
            _ => WIDE_LOAD,
        };
        Self { code, dst, immediate, high, ..Self::GONE }
    }

    pub fn map_value(dst: usize, fd: i32, offset: i32) -> Self {
        Self {
            code: WIDE_LOAD,
            dst,
            src: BPF_PSEUDO_MAP_VALUE as usize,
            immediate: fd,
            high: offset,
            ..Self::GONE
        }
    }

    pub fn kind(&self) -> Kind {
        match (self.code & 0x07, self.operation()) {
            (LD, _) if self.code == WIDE_LOAD => Kind::WideLoad,
            (LD, _) => Kind::Gone,
            (LDX, _) => Kind::Load,
            (STX, _) if self.code & 0xe0 == ATOMIC => Kind::Atomic,
            (ST | STX, _) => Kind::Store,
            (ALU | ALU64, _) => Kind::Arithmetic,
            (_, op::JA) => Kind::Jump,
            (_, op::CALL) if self.src == BPF_PSEUDO_CALL as usize => Kind::Call,
            (_, op::CALL) => Kind::Helper,
            (_, op::EXIT) => Kind::Exit,
            _ => Kind::Branch,
        }
    }

    pub fn operation(&self) -> u8 {
        self.code & 0xf0
    }

    /// Whether arithmetic or a branch works on 64 bits.
    pub fn is_wide(&self) -> bool {
        !matches!(self.code & 0x07, ALU | JMP32)
    }

    /// The bytes that a load or store moves.
    pub fn size(&self) -> usize {
        [4, 2, 1, 8][usize::from(self.code >> 3 & 3)]
    }

    /// The register that arithmetic, a branch or a store takes its second operand from.
    pub fn source(&self) -> Option<usize> {
        let has_source = match self.code & 0x07 {
            STX => true,
            ALU | ALU64 if self.operation() == op::END => false,
            ALU | ALU64 | JMP | JMP32 => self.code & FROM_REGISTER != 0,
            _ => false,
        };
        has_source.then_some(self.src)
    }

    /// The same with its source register replaced by an immediate.
    pub fn with_immediate(self, immediate: i32) -> Self {
        let code = if self.code & 0x07 == STX {
            self.code & !0x07 | ST
        } else {
            self.code & !FROM_REGISTER
        };
        Self { code, src: 0, immediate, ..self }
    }

    /// How many registers a call reads, from `r1`. Too many only keeps instructions that could go.
    pub fn arguments(&self) -> usize {
        match self.immediate {
            _ if self.kind() == Kind::Call => 3,
            helper::KTIME_GET_NS | helper::GET_SMP_PROCESSOR_ID | helper::JIFFIES64 => 0,
            helper::XDP_GET_BUFF_LEN => 1,
            helper::MAP_LOOKUP_ELEM | helper::MAP_DELETE_ELEM => 2,
            helper::MAP_UPDATE_ELEM => 4,
            _ => 5,
        }
    }

    /// Whether `r2` points to a key, of at most 8 bytes, which the call only reads.
    pub fn takes_key(&self) -> bool {
        self.kind() == Kind::Helper
            && (helper::MAP_LOOKUP_ELEM..=helper::MAP_DELETE_ELEM).contains(&self.immediate)
    }

    fn slots(&self) -> usize {
        match self.kind() {
            Kind::Gone => 0,
            Kind::WideLoad => 2,
            _ => 1,
        }
    }
}

mod helper {
    pub const MAP_LOOKUP_ELEM: i32 = 1;
    pub const MAP_UPDATE_ELEM: i32 = 2;
    pub const MAP_DELETE_ELEM: i32 = 3;
    pub const KTIME_GET_NS: i32 = 5;
    pub const GET_SMP_PROCESSOR_ID: i32 = 8;
    pub const JIFFIES64: i32 = 118;
    pub const XDP_GET_BUFF_LEN: i32 = 188;
}

/// One instruction for each slot. The second slot of a wide load has code 0, and so is gone.
pub fn decode(slots: &[bpf_insn]) -> Vec<Instruction> {
    let decode = |(index, slot): (usize, &bpf_insn)| {
        let (dst, src) = (slot.dst_reg().into(), slot.src_reg().into());
        let high = slots.get(index + 1).map_or(0, |next| next.imm);
        let instruction = Instruction {
            code: slot.code,
            dst,
            src,
            offset: slot.off,
            immediate: slot.imm,
            high,
            target: 0,
        };
        let is_v4 = match instruction.kind() {
            Kind::Arithmetic => slot.off != 0,
            Kind::Load => slot.code & 0xe0 != 0x60,
            Kind::Jump => !instruction.is_wide(),
            _ => false,
        };
        assert!(!is_v4, "the object must be built for version 3 of the instruction set");
        let distance = if instruction.kind() == Kind::Call { slot.imm } else { slot.off.into() };
        Instruction { target: (index + 1).wrapping_add_signed(distance as isize), ..instruction }
    };
    slots.iter().enumerate().map(decode).collect()
}

/// Returns the slots, and the index of the instruction that each came from.
pub fn encode(code: &[Instruction]) -> (Vec<bpf_insn>, Vec<usize>) {
    let places = code
        .iter()
        .scan(0, |next, instruction| Some(std::mem::replace(next, *next + instruction.slots())));
    let places: Vec<usize> = places.collect();
    let slot = |code, dst: usize, src: usize, off, imm| {
        let registers = bpf_insn::new_bitfield_1(dst as u8, src as u8);
        bpf_insn { code, _bitfield_align_1: [], _bitfield_1: registers, off, imm }
    };
    let (mut slots, mut origins) = (Vec::new(), Vec::new());
    for (index, instruction) in code.iter().enumerate() {
        let Instruction { code, dst, src, offset, immediate, high, target } = *instruction;
        let distance = || places[target] as isize - places[index] as isize - 1;
        match instruction.kind() {
            Kind::Gone => {}
            Kind::WideLoad => {
                slots.extend([slot(code, dst, src, 0, immediate), slot(0, 0, 0, 0, high)])
            }
            Kind::Jump | Kind::Branch => {
                slots.push(slot(code, dst, src, distance() as i16, immediate))
            }
            Kind::Call => slots.push(slot(code, dst, src, 0, distance() as i32)),
            _ => slots.push(slot(code, dst, src, offset, immediate)),
        }
        origins.resize(slots.len(), index);
    }
    (slots, origins)
}
