//! What the pipeline needs of the machine that it runs on.

use crate::{
    cache, connection, control, decide, events,
    machine::Word,
    matching,
    pace::Pace,
    plan::Plan,
    queue,
    state::{Board, Fixed, Flow, Local, Shared},
    table::{self, Owner},
    voucher, yielding,
};

pub trait Env: Sized {
    fn plan(&self) -> &Plan;
    fn shared(&self) -> &Shared;
    fn board(&self) -> &Board;

    /// A word of the tables that [`crate::matching`] looks packets up in.
    fn lookup(&self, index: u32) -> Option<u64>;
    fn pace(&self, index: u32) -> Option<&Pace>;
    fn subscriber(&self, index: u32) -> Option<&Fixed>;
    fn connections(&self, index: u32) -> Option<&connection::Group>;

    fn flow(&self, key: u64) -> Option<&Flow>;
    /// False if the key is there already.
    fn insert(&self, key: u64, flow: &Flow) -> bool;
    fn remove(&self, key: u64);
    fn owner(&self, index: u32) -> Option<&Owner>;
    fn vouchers(&self, index: u32) -> Option<&voucher::Book>;
    fn filter(&self, index: u32) -> Option<&Word>;

    /// Nanoseconds on the monotonic clock.
    fn clock(&self) -> u64;
    /// A number that changes every few milliseconds, and costs nothing to read.
    fn tick(&self) -> u32;

    /// Calls [`crate::charge::charge`], out of line like a step.
    fn charge(&self, local: &mut Local, flow: &Flow, index: u64) -> u64;

    /// Calls [`Step::perform`].
    fn call(&self, step: Step, local: &mut Local, a: u64, b: u64) -> u64;
}

/// The parts of the pipeline that most packets skip. In the kernel each is a global function,
/// which the verifier checks once however many paths lead to it.
#[derive(Clone, Copy)]
pub enum Step {
    Survey,
    Protect,
    Connection,
    Subscriber,
    Decide,
    Admit,
    Vacate,
    Settle,
    Redeem,
    Unwind,
    Undo,
    Open,
    Steer,
    Feed,
    Queue,
    Report,
}

impl Step {
    #[inline(always)]
    pub fn perform(self, env: &impl Env, local: &mut Local, a: u64, b: u64) -> u64 {
        let done = |result: Option<()>| result.is_some().into();
        match self {
            Self::Survey => {
                local.survey(env);
                0
            }
            Self::Protect => control::admits(env, local, a).into(),
            Self::Connection => connection::classify(env, local, a, b).unwrap_or(0),
            Self::Subscriber => matching::subscriber(env, local, a).unwrap_or(0),
            Self::Decide => decide::decide(env, local, a, b).unwrap_or(decide::Outcome::PASS).0,
            Self::Admit => done(table::admit(env, local, a, b)),
            Self::Vacate => done(table::vacate(env, local.time(), a as u32, b as u32)),
            Self::Settle => done(cache::settle(env, local, a, b)),
            Self::Redeem => voucher::redeem(env, local, a, b).unwrap_or(0),
            Self::Unwind => {
                decide::unwind(env, local, a, b);
                0
            }
            Self::Undo => done(decide::undo(env, local, a)),
            Self::Open => done(decide::open(env, local, a)),
            Self::Steer => done(yielding::steer(env, local, a)),
            Self::Feed => done(yielding::feed(env, local, a, b)),
            Self::Queue => queue::schedule(env, local).into(),
            Self::Report => done(events::report(env, local, a, b)),
        }
    }
}
