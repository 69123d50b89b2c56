//! The pipeline's environment in the kernel: maps, clocks and global functions.

use aya_ebpf::{
    bindings::BPF_NOEXIST,
    helpers::generated::{bpf_get_smp_processor_id, bpf_jiffies64, bpf_ktime_get_ns},
    macros::map,
    maps::{Array, HashMap},
};
use aya_log_ebpf::debug;
use shaper_common::{
    charge,
    connection::Group,
    env::{Env, Step},
    machine::{Word, opaque},
    pace::Pace,
    packet::Frame,
    pipeline::{self, Verdict},
    plan::{Plan, feature},
    state::{Board, Counters, Fixed, Flow, Local, Shared},
    table::Owner,
    voucher::Book,
};

/// The loader makes each map, at the size that the rules need, and binds it here by name.
macro_rules! arrays {
    ($($map:ident: $value:ty = $name:literal;)*) => {$(
        #[map(name = $name)]
        static $map: Array<$value> = Array::with_max_entries(1, 0);
    )*};
}

arrays! {
    PLAN: Plan = "shaper_plan";
    SHARED: Shared = "shaper_shared";
    BOARD: Board = "shaper_board";
    LOCALS: Local = "shaper_locals";
    COUNTERS: Counters = "shaper_counters";
    LOOKUP: u64 = "shaper_lookup";
    PACES: Pace = "shaper_paces";
    SUBSCRIBERS: Fixed = "shaper_subs";
    CONNECTIONS: Group = "shaper_conns";
    OWNERS: Owner = "shaper_owners";
    VOUCHERS: Book = "shaper_vouchers";
    FILTER: Word = "shaper_filter";
}

#[map(name = "shaper_flows")]
static FLOWS: HashMap<u64, Flow> = HashMap::with_max_entries(1, 0);

/// The start of a map's one value, with no lookup: the loader turns the map's address into it.
macro_rules! direct {
    ($map:ident: $value:ty) => {{
        let value: *mut $value;
        core::arch::asm!("{} = {} ll", out(reg) value, sym $map, options(pure, nomem, nostack));
        value
    }};
}

pub struct Kernel;

impl Kernel {
    /// This CPU's memory.
    #[inline(always)]
    pub fn cpu() -> Option<(&'static mut Local, &'static mut Counters)> {
        // SAFETY: each map has an element for every CPU. A program runs with bottom halves off, so
        // no other uses this CPU's.
        unsafe {
            let cpu = opaque(bpf_get_smp_processor_id().into()) as usize;
            (cpu < Self.plan().cpus as usize).then(|| {
                (&mut *direct!(LOCALS: Local).add(cpu), &mut *direct!(COUNTERS: Counters).add(cpu))
            })
        }
    }

    #[inline(always)]
    pub fn run(frame: &impl Frame<Self>, local: &mut Local, counters: &mut Counters) -> Verdict {
        let verdict = pipeline::run(&Self, frame, local, counters);
        if let Verdict::Drop(refusal) | Verdict::Reply(refusal) = verdict
            && Self.plan().uses(feature::LOG)
        {
            shaper_log(refusal.index, refusal.outcome.0, local.packet.bytes);
        }
        verdict
    }

    #[inline(always)]
    fn manual_time(&self) -> Option<u64> {
        self.plan().uses(feature::MANUAL_CLOCK).then(|| self.shared().manual_time.get())
    }
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn shaper_log(index: u64, outcome: u64, bytes: u32) -> u64 {
    debug!((), "rule {} refused {} bytes with outcome {}", index, bytes, outcome);
    0
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn shaper_charge(local: *mut Local, flow: *const Flow, index: u64) -> u64 {
    // SAFETY: the caller lends its references.
    let (Some(local), Some(flow)) = (unsafe { (local.as_mut(), flow.as_ref()) }) else { return 0 };
    charge::charge(&Kernel, local, flow, index).map_or(0, |outcome| outcome.0)
}

macro_rules! global_functions {
    ($($step:ident => $function:ident,)*) => {
        $(
            #[inline(never)]
            #[unsafe(no_mangle)]
            extern "C" fn $function(local: *mut Local, a: u64, b: u64) -> u64 {
                // SAFETY: the assembly is empty. Were an argument unused, callers would leave it
                // unset, and the verifier would refuse them.
                unsafe { core::arch::asm!("/* {0} {1} */", in(reg) a, in(reg) b, options(nomem, nostack)) };
                // SAFETY: the caller lends its reference. The verifier insists on the null check.
                unsafe { local.as_mut() }.map_or(0, |local| Step::$step.perform(&Kernel, local, a, b))
            }
        )*

        #[inline(always)]
        fn call(step: Step, local: &mut Local, a: u64, b: u64) -> u64 {
            match step {
                $(Step::$step => $function(local, a, b),)*
            }
        }
    };
}

global_functions! {
    Protect => shaper_protect,
    Connection => shaper_connection,
    Subscriber => shaper_subscriber,
    Decide => shaper_decide,
    Admit => shaper_admit,
    Survey => shaper_survey,
    Redeem => shaper_redeem,
    Settle => shaper_settle,
    Vacate => shaper_vacate,
    Unwind => shaper_unwind,
    Undo => shaper_undo,
    Open => shaper_open,
    Steer => shaper_steer,
    Feed => shaper_feed,
    Queue => shaper_queue,
    Report => shaper_report,
}

impl Env for Kernel {
    #[inline(always)]
    fn plan(&self) -> &Plan {
        // SAFETY: the value lives as long as the program.
        unsafe { &*direct!(PLAN: Plan) }
    }

    #[inline(always)]
    fn shared(&self) -> &Shared {
        // SAFETY: the value lives as long as the program.
        unsafe { &*direct!(SHARED: Shared) }
    }

    #[inline(always)]
    fn board(&self) -> &Board {
        // SAFETY: the value lives as long as the program.
        unsafe { &*direct!(BOARD: Board) }
    }

    #[inline(always)]
    fn lookup(&self, index: u32) -> Option<u64> {
        let index = opaque(index.into()) & u64::from(self.plan().lookup_mask);
        // SAFETY: the mask is one less than the number of words.
        Some(unsafe { *direct!(LOOKUP: u64).add(index as usize) })
    }

    #[inline(always)]
    fn pace(&self, index: u32) -> Option<&Pace> {
        PACES.get(index)
    }

    #[inline(always)]
    fn subscriber(&self, index: u32) -> Option<&Fixed> {
        SUBSCRIBERS.get(index)
    }

    #[inline(always)]
    fn connections(&self, index: u32) -> Option<&Group> {
        CONNECTIONS.get(index)
    }

    #[inline(always)]
    fn flow(&self, key: u64) -> Option<&Flow> {
        // SAFETY: the map is preallocated, so a removed value stays a `Flow`, all of it `Word`s.
        unsafe { FLOWS.get(key) }
    }

    #[inline(always)]
    fn insert(&self, key: u64, flow: &Flow) -> bool {
        FLOWS.insert(key, flow, BPF_NOEXIST.into()).is_ok()
    }

    #[inline(always)]
    fn remove(&self, key: u64) {
        // It fails only if the key is gone already.
        let _ = FLOWS.remove(key);
    }

    #[inline(always)]
    fn owner(&self, index: u32) -> Option<&Owner> {
        OWNERS.get(index)
    }

    #[inline(always)]
    fn vouchers(&self, index: u32) -> Option<&Book> {
        VOUCHERS.get(index)
    }

    #[inline(always)]
    fn filter(&self, index: u32) -> Option<&Word> {
        FILTER.get(index)
    }

    #[inline(always)]
    fn clock(&self) -> u64 {
        // SAFETY: the helper takes no argument.
        self.manual_time().unwrap_or_else(|| unsafe { bpf_ktime_get_ns() })
    }

    #[inline(always)]
    fn tick(&self) -> u32 {
        match self.manual_time() {
            Some(time) => time.checked_div(self.plan().manual_tick.into()).unwrap_or(0) as u32,
            // SAFETY: the helper takes no argument. The verifier turns it into a load.
            None => unsafe { bpf_jiffies64() as u32 },
        }
    }

    #[inline(always)]
    fn charge(&self, local: &mut Local, flow: &Flow, index: u64) -> u64 {
        shaper_charge(local, flow, index)
    }

    #[inline(always)]
    fn call(&self, step: Step, local: &mut Local, a: u64, b: u64) -> u64 {
        call(step, local, a, b)
    }
}
