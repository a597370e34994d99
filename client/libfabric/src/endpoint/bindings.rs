//! The CQs, counters and AV that an endpoint is bound to, and its default operation flags.

use crate::abi::*;
use crate::error::{ErrorCode, Result, check_flags, require};
use crate::ids::{AvId, CounterId, CqId};
use crate::info::{LOCAL_ACCESS, MAX_INJECT_BYTES, RECEIVE_FLAGS, REMOTE_ACCESS, TRANSMIT_FLAGS};

/// The completion flags that select the receive CQ.
pub const INBOUND_FLAGS: u64 = FI_RECV | FI_REMOTE_WRITE;

/// The source of a transmit call's operation flags.
#[derive(Debug, Clone, Copy)]
pub enum TransmitFlags {
    /// The endpoint's default flags, and these.
    Default(u64),
    /// The `flags` argument of a call such as `fi_sendmsg`.
    Explicit(u64),
    /// `FI_INJECT` and these. Success writes no CQ entry.
    Inject(u64),
}

impl TransmitFlags {
    pub const DEFAULT: Self = Self::Default(0);
    pub const WITH_DATA: Self = Self::Default(FI_REMOTE_CQ_DATA);
    pub const INJECT: Self = Self::Inject(0);
    pub const INJECT_DATA: Self = Self::Inject(FI_REMOTE_CQ_DATA);
}

/// An endpoint's transmit context or receive context.
#[derive(Default)]
struct Context {
    cq: Option<CqId>,
    /// `FI_SELECTIVE_COMPLETION`: only operations with `FI_COMPLETION` report their success.
    is_selective: bool,
    /// For the calls that have no `flags` argument.
    default_flags: u64,
}

impl Context {
    #[inline]
    fn reports_success(&self, flags: u64) -> bool {
        !self.is_selective || flags & FI_COMPLETION != 0
    }
}

pub struct Bindings {
    transmit: Context,
    receive: Context,
    /// Each counter, with the completion flags that it counts.
    counters: Vec<(u64, CounterId)>,
    av: Option<AvId>,
}

impl Bindings {
    pub fn new(transmit_flags: u64, receive_flags: u64) -> Self {
        Self {
            transmit: Context { default_flags: transmit_flags, ..Context::default() },
            receive: Context { default_flags: receive_flags, ..Context::default() },
            counters: Vec::new(),
            av: None,
        }
    }

    pub fn bind_av(&mut self, av: AvId) -> Result<()> {
        require(self.av.is_none(), FI_EINVAL)?;
        self.av = Some(av);
        Ok(())
    }

    pub fn bind_cq(&mut self, cq: CqId, flags: u64) -> Result<()> {
        check_flags(flags, FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION)?;
        for (direction, context) in [(FI_SEND, &mut self.transmit), (FI_RECV, &mut self.receive)] {
            if flags & direction != 0 {
                require(context.cq.is_none(), FI_EINVAL)?;
                context.cq = Some(cq);
                context.is_selective = flags & FI_SELECTIVE_COMPLETION != 0;
            }
        }
        Ok(())
    }

    pub fn bind_counter(&mut self, counter: CounterId, flags: u64) -> Result<()> {
        check_flags(flags, FI_SEND | FI_RECV | LOCAL_ACCESS | REMOTE_ACCESS)?;
        self.counters.push((flags, counter));
        Ok(())
    }

    /// Fails unless each direction that `caps` enables has a CQ.
    pub fn check_cqs(&self, caps: u64) -> Result<()> {
        require(caps & (FI_SEND | LOCAL_ACCESS) == 0 || self.transmit.cq.is_some(), FI_ENOCQ)?;
        require(caps & FI_RECV == 0 || self.receive.cq.is_some(), FI_ENOCQ)
    }

    pub fn get_av(&self) -> Result<AvId> {
        self.av.ok_or(ErrorCode(FI_ENOAV))
    }

    #[inline]
    pub fn select_cq(&self, completion_flags: u64) -> Option<CqId> {
        if completion_flags & INBOUND_FLAGS != 0 { self.receive.cq } else { self.transmit.cq }
    }

    #[inline]
    pub fn select_counters(&self, completion_flags: u64) -> impl Iterator<Item = CounterId> {
        let counters = self.counters.iter();
        counters.filter(move |(flags, _)| flags & completion_flags != 0).map(|&(_, id)| id)
    }

    /// For `FI_GETOPSFLAG`. `selector` has either `FI_SEND` or `FI_RECV`.
    pub fn get_default_flags(&mut self, selector: u64) -> Result<u64> {
        Ok(self.select_context(selector)?.0.default_flags)
    }

    /// For `FI_SETOPSFLAG`. `flags` also has either `FI_SEND` or `FI_RECV`.
    pub fn set_default_flags(&mut self, flags: u64) -> Result<()> {
        let (context, supported_flags) = self.select_context(flags)?;
        check_flags(flags, supported_flags)?;
        context.default_flags = flags & !(FI_SEND | FI_RECV);
        Ok(())
    }

    /// Returns the context that `selector` names, and the flags that it supports.
    fn select_context(&mut self, selector: u64) -> Result<(&mut Context, u64)> {
        match selector & (FI_SEND | FI_RECV) {
            FI_SEND => Ok((&mut self.transmit, FI_SEND | TRANSMIT_FLAGS)),
            FI_RECV => Ok((&mut self.receive, FI_RECV | RECEIVE_FLAGS)),
            _ => Err(ErrorCode(FI_EINVAL)),
        }
    }

    /// Returns the flags of a transmit call of `len` bytes, and whether success writes a CQ entry.
    #[inline]
    pub fn resolve_transmit_flags(&self, flags: TransmitFlags, len: usize) -> Result<(u64, bool)> {
        let context = &self.transmit;
        let (flags, reports_success) = match flags {
            TransmitFlags::Default(extra_flags) => (
                context.default_flags | extra_flags,
                context.reports_success(context.default_flags),
            ),
            TransmitFlags::Explicit(flags) => {
                check_flags(flags, TRANSMIT_FLAGS | FI_REMOTE_CQ_DATA | FI_MORE | FI_FENCE)?;
                (flags, context.reports_success(flags))
            }
            TransmitFlags::Inject(extra_flags) => (FI_INJECT | extra_flags, false),
        };
        require(flags & FI_INJECT == 0 || len <= MAX_INJECT_BYTES, FI_EMSGSIZE)?;
        Ok((flags, reports_success))
    }

    /// The same for a receive call. `flags` is `None` if the call has no such argument.
    #[inline]
    pub fn resolve_receive_flags(
        &self,
        flags: Option<u64>,
        supported_flags: u64,
    ) -> Result<(u64, bool)> {
        let flags = flags.unwrap_or(self.receive.default_flags & RECEIVE_FLAGS & supported_flags);
        check_flags(flags, supported_flags)?;
        Ok((flags, self.receive.reports_success(flags)))
    }
}
