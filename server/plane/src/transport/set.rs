//! The transports of one engine, at most one of each kind.

use std::ops::Range;

use trunkline_proto::ids::{AreaId, JobInstance};

use super::loopback::Loopback;
use super::{Transport, TransportKind};

pub(crate) struct TransportSet {
    /// Indexed by `TransportKind`.
    transports: [Option<Box<dyn Transport>>; 3],
}

impl TransportSet {
    /// Holds `transports` and a loopback transport.
    pub(crate) fn new(transports: impl IntoIterator<Item = Box<dyn Transport>>) -> Self {
        let mut set = Self { transports: Default::default() };
        set.transports[TransportKind::Loopback as usize] = Some(Box::new(Loopback::default()));
        for transport in transports {
            let kind = transport.kind();
            set.transports[kind as usize] = Some(transport);
        }
        set
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, kind: TransportKind) -> Option<&mut dyn Transport> {
        self.transports[kind as usize].as_mut().map(|transport| &mut **transport as _)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &dyn Transport> {
        self.transports.iter().flatten().map(|transport| &**transport)
    }

    #[inline]
    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Box<dyn Transport>> {
        self.transports.iter_mut().flatten()
    }

    /// Calls [`Transport::deregister`] on every transport. Returns whether all have finished.
    pub(crate) fn deregister(
        &mut self,
        job: JobInstance,
        area: AreaId,
        range: &Range<u64>,
    ) -> bool {
        let mut is_done = true;
        for transport in self.iter_mut() {
            is_done &= transport.deregister(job, area, range.clone());
        }
        is_done
    }
}
