//! Random programs give the same result before and after, in an independent interpreter.

use aya_obj::generated::{BPF_PSEUDO_MAP_VALUE, bpf_insn};
use fastrand::Rng;

use super::{Constants, instruction::WIDE_LOAD, program};

const FD: i32 = 7;
/// Memory holds this many bytes of constants, and as many of input after them.
const HALF: i16 = 32;
const STACK: i16 = 32;
const INPUT: u8 = 6;
const PLAN: u8 = 7;
const SCRATCH: [u8; 5] = [0, 2, 3, 4, 5];
/// The size field of loads and stores, and its bytes.
const SIZES: [(u8, i16); 4] = [(0x10, 1), (0x08, 2), (0x00, 4), (0x18, 8)];

fn slot(code: u8, dst: u8, src: u8, off: i16, imm: i32) -> bpf_insn {
    bpf_insn {
        code,
        _bitfield_align_1: [],
        _bitfield_1: bpf_insn::new_bitfield_1(dst, src),
        off,
        imm,
    }
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

/// A few instructions that belong together. A jump in it may skip up to `ahead` slots after it.
fn fragment(random: &mut Rng, ahead: &[i16]) -> Vec<bpf_insn> {
    let (dst, src) = (pick(random, &SCRATCH), pick(random, &SCRATCH));
    let (size, bytes) = pick(random, &SIZES);
    let (from_register, immediate) =
        (random.bool(), pick(random, &[0, 1, 2, 7, 31, 255, -1, i32::MIN, i32::MAX]));
    let (mode, operand, immediate) = if from_register { (0x08, src, 0) } else { (0, 0, immediate) };
    let (within, below) =
        (random.i16(0..HALF / bytes) * bytes, -random.i16(1..=STACK / bytes) * bytes);
    match random.u8(..10) {
        0 => vec![slot(0x61 | size, dst, INPUT, HALF + within, 0)],
        1 | 2 => vec![slot(0x61 | size, dst, PLAN, within, 0)],
        3 => vec![slot(0x61 | size, dst, 10, below, 0)],
        4 => vec![slot(0x63 | size, 10, src, below, 0)],
        // A store through a copy of the frame pointer, at an offset that depends on the input.
        5 if random.u8(..4) == 0 => vec![
            slot(0x71, 9, INPUT, HALF, 0),
            slot(0x57, 9, 0, 0, 8),
            slot(0xbf, 8, 10, 0, 0),
            slot(0x0f, 8, 9, 0, 0),
            slot(0x7b, 8, src, -16, 0),
        ],
        5 | 6 => {
            let test =
                pick(random, &[0x10, 0x20, 0x30, 0x40, 0x50, 0x60, 0x70, 0xa0, 0xb0, 0xc0, 0xd0]);
            // The interpreter does not sign-extend the immediate of a 64-bit comparison.
            vec![slot(
                test | mode | pick(random, &[5, 6]),
                dst,
                operand,
                pick(random, ahead),
                immediate & i32::MAX,
            )]
        }
        _ => {
            let operation =
                pick(random, &[0x00, 0x10, 0x20, 0x40, 0x50, 0x50, 0x60, 0x70, 0xa0, 0xb0, 0xc0]);
            let immediate =
                if matches!(operation, 0x60 | 0x70 | 0xc0) { immediate & 31 } else { immediate };
            let class = pick(random, &[4, 7]);
            let mut slots = vec![slot(operation | mode | class, dst, operand, 0, immediate)];
            // It also leaves sign bits above some 32-bit results, which the kernel clears.
            slots.extend((class == 4).then(|| slot(0xbc, dst, dst, 0, 0)));
            slots
        }
    }
}

/// Its result depends on two registers and one word of the stack.
fn random_program(random: &mut Rng) -> Vec<bpf_insn> {
    let mut body = vec![
        slot(0x79, 2, 10, -16, 0),
        slot(0x0f, 0, 2, 0, 0),
        slot(0xaf, 0, 3, 0, 0),
        slot(0x95, 0, 0, 0, 0),
    ];
    let mut ahead = vec![0];
    for _ in 0..random.usize(1..60) {
        let fragment = fragment(random, &ahead);
        ahead = std::iter::once(0)
            .chain(ahead.iter().take(6).map(|slots| slots + fragment.len() as i16))
            .collect();
        body.splice(0..0, fragment);
    }
    let pointers = [
        slot(0xbf, INPUT, 1, 0, 0),
        slot(WIDE_LOAD, PLAN, BPF_PSEUDO_MAP_VALUE as u8, 0, FD),
        slot(0, 0, 0, 0, 0),
    ];
    let registers = SCRATCH.map(|register| slot(0xb7, register, 0, 0, register.into()));
    let stack = (1..=STACK / 8).map(|word| slot(0x7b, 10, 2, -8 * word, 0));
    pointers.into_iter().chain(registers).chain(stack).chain(body).collect()
}

fn interpret(slots: &[bpf_insn], memory: &mut [u8]) -> u64 {
    let mut slots = slots.to_vec();
    for index in 0..slots.len() {
        if slots[index].code == WIDE_LOAD && slots[index].src_reg() != 0 {
            let address = memory.as_ptr() as u64 + slots[index + 1].imm as u64;
            slots[index].set_src_reg(0);
            (slots[index].imm, slots[index + 1].imm) = (address as i32, (address >> 32) as i32);
        }
    }
    let bytes = |slot: &bpf_insn| {
        let registers = slot.src_reg() << 4 | slot.dst_reg();
        [&[slot.code, registers][..], &slot.off.to_le_bytes(), &slot.imm.to_le_bytes()].concat()
    };
    let code: Vec<u8> = slots.iter().flat_map(bytes).collect();
    rbpf::EbpfVmRaw::new(Some(&code)).unwrap().execute_program(memory).unwrap()
}

#[test]
fn a_specialised_program_computes_what_the_original_does() {
    let (mut before, mut after) = (0, 0);
    for seed in 0..5000 {
        let random = &mut Rng::with_seed(seed);
        let original = random_program(random);
        let byte = |random: &mut Rng| {
            if random.bool() { pick(random, &[0, 1, 0xff]) } else { random.u8(..) }
        };
        let constants: Vec<u8> = (0..HALF).map(|_| byte(random)).collect();
        let (special, _) = program(&original, &[0], Constants { fd: FD, bytes: &constants });
        for _ in 0..4 {
            let mut memory: Vec<u8> =
                constants.iter().copied().chain((0..HALF).map(|_| byte(random))).collect();
            assert_eq!(
                interpret(&special, &mut memory),
                interpret(&original, &mut memory),
                "seed {seed}"
            );
        }
        (before, after) = (before + original.len(), after + special.len());
    }
    assert!(after * 2 < before, "{before} instructions became {after}");
}

#[test]
fn a_function_that_only_an_unused_feature_calls_is_dropped() {
    let original = [
        slot(WIDE_LOAD, PLAN, BPF_PSEUDO_MAP_VALUE as u8, 0, FD),
        slot(0, 0, 0, 0, 0),
        slot(0x71, 0, PLAN, 0, 0),
        slot(0x15, 0, 0, 1, 0),
        slot(0x85, 0, 1, 0, 1),
        slot(0x95, 0, 0, 0, 0),
        slot(0xb7, 0, 0, 0, 9),
        slot(0x95, 0, 0, 0, 0),
    ];
    let origins = |feature| program(&original, &[0, 6], Constants { fd: FD, bytes: &[feature] }).1;
    assert_eq!(origins(0), [2, 5]);
    assert_eq!(origins(1), [4, 5, 6, 7]);
}
