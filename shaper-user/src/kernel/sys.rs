//! The `bpf` commands that aya does not offer, or not in the form needed.

use std::{
    ffi::{CStr, CString},
    io,
    os::{
        fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use aya_obj::{
    Function,
    generated::{bpf_attr, bpf_cmd, bpf_prog_info, bpf_prog_type},
};

const BPF_F_RDONLY: u32 = 1 << 3;

fn raw(fd: BorrowedFd<'_>) -> u32 {
    fd.as_raw_fd() as u32
}

fn zeroed() -> bpf_attr {
    // SAFETY: it is a union of plain integers.
    unsafe { std::mem::zeroed() }
}

/// # Safety
/// Each pointer in `attr` must be valid for what the command does with it.
unsafe fn bpf(command: bpf_cmd, attr: &mut bpf_attr) -> io::Result<i32> {
    // SAFETY: the size is that of `attr`, and the caller vouches for the rest.
    let result = unsafe {
        libc::syscall(libc::SYS_bpf, command as u32, &raw mut *attr, size_of::<bpf_attr>())
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}

/// # Safety
/// As for [`bpf`], and the command must return a new descriptor.
unsafe fn open(command: bpf_cmd, attr: &mut bpf_attr) -> io::Result<OwnedFd> {
    // SAFETY: by the caller.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(command, attr)?)) }
}

pub fn freeze(map: BorrowedFd<'_>) -> io::Result<()> {
    let mut attr = zeroed();
    attr.__bindgen_anon_2.map_fd = raw(map);
    // SAFETY: there is no pointer.
    unsafe { bpf(bpf_cmd::BPF_MAP_FREEZE, &mut attr) }.map(drop)
}

/// Reads or writes the first value of an array.
///
/// # Safety
/// `value` must point to as many bytes as a value of the map has.
pub unsafe fn first_value(
    command: bpf_cmd,
    map: BorrowedFd<'_>,
    value: *const u8,
) -> io::Result<()> {
    let (mut attr, key) = (zeroed(), 0u32);
    attr.__bindgen_anon_2.map_fd = raw(map);
    attr.__bindgen_anon_2.key = &raw const key as u64;
    attr.__bindgen_anon_2.__bindgen_anon_1.value = value as u64;
    // SAFETY: an array's key is 4 bytes, and the caller vouches for the value.
    unsafe { bpf(command, &mut attr) }.map(drop)
}

/// Reads the next entries of a hash map, and returns their number and whether more follow.
///
/// # Safety
/// `K` and `V` must be the map's key and value, and any bytes a value of them.
pub unsafe fn next_batch<K, V>(
    map: BorrowedFd<'_>,
    cursor: &mut Option<u32>,
    keys: &mut [K],
    values: &mut [V],
) -> io::Result<(usize, bool)> {
    let (mut attr, mut next) = (zeroed(), 0u32);
    attr.batch.map_fd = raw(map);
    attr.batch.in_batch = cursor.as_ref().map_or(0, |cursor| &raw const *cursor as u64);
    attr.batch.out_batch = &raw mut next as u64;
    attr.batch.keys = keys.as_mut_ptr() as u64;
    attr.batch.values = values.as_mut_ptr() as u64;
    attr.batch.count = keys.len().min(values.len()) as u32;
    // SAFETY: both buffers have room for the count, and a hash map's cursor is 4 bytes.
    let more = match unsafe { bpf(bpf_cmd::BPF_MAP_LOOKUP_BATCH, &mut attr) } {
        Err(error) if error.kind() == io::ErrorKind::NotFound => false,
        result => result.map(|_| true)?,
    };
    *cursor = Some(next);
    // SAFETY: this is the member that the command uses.
    Ok((unsafe { attr.batch.count } as usize, more))
}

/// Opens a pinned map for reading only, which its file's mode may allow to anyone.
pub fn open_pin(path: &Path) -> io::Result<OwnedFd> {
    let (mut attr, path) = (zeroed(), CString::new(path.as_os_str().as_bytes())?);
    attr.__bindgen_anon_4.pathname = path.as_ptr() as u64;
    attr.__bindgen_anon_4.file_flags = BPF_F_RDONLY;
    // SAFETY: the path outlives the call.
    unsafe { open(bpf_cmd::BPF_OBJ_GET, &mut attr) }
}

pub fn open_program(id: u32) -> io::Result<OwnedFd> {
    let mut attr = zeroed();
    attr.__bindgen_anon_6.__bindgen_anon_1.prog_id = id;
    // SAFETY: there is no pointer.
    unsafe { open(bpf_cmd::BPF_PROG_GET_FD_BY_ID, &mut attr) }
}

pub struct ProgramInfo {
    pub id: u32,
    pub name: String,
    pub maps: Vec<u32>,
    /// How many instructions the verifier stepped through.
    pub verified: u32,
}

pub fn program_info(program: BorrowedFd<'_>) -> io::Result<ProgramInfo> {
    // SAFETY: it is plain integers.
    let mut info: bpf_prog_info = unsafe { std::mem::zeroed() };
    let (mut attr, mut maps) = (zeroed(), vec![0u32; 128]);
    (info.map_ids, info.nr_map_ids) = (maps.as_mut_ptr() as u64, maps.len() as u32);
    attr.info.bpf_fd = raw(program);
    attr.info.info = &raw mut info as u64;
    attr.info.info_len = size_of::<bpf_prog_info>() as u32;
    // SAFETY: both buffers have the lengths that are stated.
    unsafe { bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut attr) }?;
    maps.truncate(info.nr_map_ids as usize);
    let name =
        info.name.iter().map(|&byte| char::from(byte as u8)).take_while(|&letter| letter != '\0');
    Ok(ProgramInfo { id: info.id, name: name.collect(), maps, verified: info.verified_insns })
}

/// Makes a map live as long as a program that does not use it.
pub fn bind(program: BorrowedFd<'_>, map: BorrowedFd<'_>) -> io::Result<()> {
    let mut attr = zeroed();
    attr.prog_bind_map.prog_fd = raw(program);
    attr.prog_bind_map.map_fd = raw(map);
    // SAFETY: there is no pointer.
    unsafe { bpf(bpf_cmd::BPF_PROG_BIND_MAP, &mut attr) }.map(drop)
}

pub fn load_btf(btf: &[u8]) -> io::Result<OwnedFd> {
    let mut attr = zeroed();
    attr.__bindgen_anon_7.btf = btf.as_ptr() as u64;
    attr.__bindgen_anon_7.btf_size = btf.len() as u32;
    // SAFETY: the bytes outlive the call.
    unsafe { open(bpf_cmd::BPF_BTF_LOAD, &mut attr) }
}

pub struct Load<'a> {
    pub function: &'a Function,
    pub kind: bpf_prog_type,
    pub attach_type: u32,
    pub flags: u32,
    pub license: &'a CStr,
    pub btf: BorrowedFd<'a>,
}

/// With room in `log`, the verifier explains itself there, with source lines.
pub fn load_program(load: &Load<'_>, log: &mut [u8]) -> io::Result<OwnedFd> {
    let Load { function, .. } = *load;
    let (functions, lines) =
        (function.func_info.func_info_bytes(), function.line_info.line_info_bytes());
    let mut attr = zeroed();
    // SAFETY: this is the member that the command uses.
    let fields = unsafe { &mut attr.__bindgen_anon_3 };
    for (to, byte) in fields.prog_name.iter_mut().zip(function.name.bytes().take(15)) {
        *to = byte as _;
    }
    (fields.prog_type, fields.expected_attach_type) = (load.kind as u32, load.attach_type);
    (fields.prog_flags, fields.license) = (load.flags, load.license.as_ptr() as u64);
    (fields.insns, fields.insn_cnt) =
        (function.instructions.as_ptr() as u64, function.instructions.len() as u32);
    (fields.prog_btf_fd, fields.func_info) = (raw(load.btf), functions.as_ptr() as u64);
    fields.func_info_cnt = function.func_info.len() as u32;
    fields.func_info_rec_size = function.func_info_rec_size as u32;
    if !log.is_empty() {
        (fields.log_level, fields.log_buf, fields.log_size) =
            (1, log.as_mut_ptr() as u64, log.len() as u32);
        (fields.line_info, fields.line_info_cnt) =
            (lines.as_ptr() as u64, function.line_info.line_info.len() as u32);
        fields.line_info_rec_size = function.line_info_rec_size as u32;
    }
    loop {
        // SAFETY: every buffer outlives the call, and has the length that is stated.
        match unsafe { open(bpf_cmd::BPF_PROG_LOAD, &mut attr) } {
            // The verifier gives up when a signal is pending.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            result => return result,
        }
    }
}

pub struct TestRun {
    pub result: u32,
    /// The mean time of a run.
    pub nanoseconds: u32,
    pub length: usize,
}

/// Runs a program on a frame. `context` is read, and then written.
pub fn test_run(
    program: BorrowedFd<'_>,
    frame: &[u8],
    out: &mut [u8],
    context: &mut [u8],
    repeat: u32,
) -> io::Result<TestRun> {
    let mut attr = zeroed();
    // SAFETY: this is the member that the command uses.
    let fields = unsafe { &mut attr.test };
    (fields.prog_fd, fields.repeat) = (raw(program), repeat);
    (fields.data_in, fields.data_size_in) = (frame.as_ptr() as u64, frame.len() as u32);
    if !out.is_empty() {
        (fields.data_out, fields.data_size_out) = (out.as_mut_ptr() as u64, out.len() as u32);
    }
    if !context.is_empty() {
        (fields.ctx_in, fields.ctx_size_in) = (context.as_mut_ptr() as u64, context.len() as u32);
        (fields.ctx_out, fields.ctx_size_out) = (fields.ctx_in, fields.ctx_size_in);
    }
    // SAFETY: every buffer outlives the call and has the length that is stated, and this is the
    // member that the command uses.
    let test = unsafe {
        bpf(bpf_cmd::BPF_PROG_TEST_RUN, &mut attr)?;
        attr.test
    };
    Ok(TestRun {
        result: test.retval,
        nanoseconds: test.duration,
        length: test.data_size_out as usize,
    })
}
