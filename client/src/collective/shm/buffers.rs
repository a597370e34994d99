//! The scratch buffers and the barrier of one collective among the members of a group on this node.

use trunkline_proto::limits::SCRATCH_BYTES;
use trunkline_proto::shm::{Bytes, Shared};
use zerocopy::IntoBytes;

use crate::borrowed::{read_peer_bytes, share_slice, with_driver};
use crate::collective::agreement::Agreement;
use crate::collective::agreement::contribution::Contribution;
use crate::collective::agreement::signature::{CallSignature, CollectiveKind};
use crate::collective::operator::MERGE_OPERATOR;
use crate::collective::topology::dedicated::DedicatedScratch;
use crate::collective::topology::subgroup::Subgroup;
use crate::{Buffer, Result};

pub(super) const HALF_BYTES: usize = SCRATCH_BYTES / 2;

pub(super) struct LocalBarrier<'a> {
    locals: Subgroup<'a>,
    agreement: Agreement,
}

impl<'a> LocalBarrier<'a> {
    pub(super) fn new(locals: Subgroup<'a>) -> Self {
        Self { locals, agreement: Agreement::for_node(locals.group) }
    }

    pub(super) async fn wait(&self) -> Result<()> {
        self.merge(&mut []).await
    }

    /// Waits, and returns every member's `offsets`, unless one of them is `None`.
    pub(super) async fn exchange_offsets<const N: usize>(
        &self,
        offsets: [Option<u64>; N],
    ) -> Result<Option<Vec<[u64; N]>>> {
        // No region starts at offset 0.
        let mut table = vec![[0; N]; self.locals.count];
        table[self.locals.index] = offsets.map(Option::unwrap_or_default);
        self.merge(table.as_mut_bytes()).await?;
        Ok((!table.as_flattened().contains(&0)).then_some(table))
    }

    async fn merge(&self, data: &mut [u8]) -> Result<()> {
        let call = CallSignature::new(CollectiveKind::Barrier, data.len());
        let (contribution, locals) = (Contribution::new(call, Ok(()), data), self.locals);
        self.agreement.run(locals.group, locals.tag(), contribution, data, &MERGE_OPERATOR).await
    }
}

enum BufferKind<'a> {
    /// The buffers that all groups use, with this rank's own.
    Common(Shared<Bytes>),
    Dedicated(&'a DedicatedScratch),
}

/// Chunks alternate between the two halves of a buffer. Offsets are within a chunk's half.
pub(super) struct ScratchBuffers<'a> {
    locals: Subgroup<'a>,
    barrier: LocalBarrier<'a>,
    kind: BufferKind<'a>,
    first_half: usize,
}

impl<'a> ScratchBuffers<'a> {
    /// For a collective with `chunk_count` chunks, which must wait at the barrier between its writes
    /// of two chunks, and read only its last chunk after its last wait.
    pub(super) async fn open(locals: Subgroup<'a>, chunk_count: usize) -> Result<Self> {
        let barrier = LocalBarrier::new(locals);
        let cell = locals.group.get_dedicated_scratch();
        if let Some(cell) = cell.filter(|cell| cell.get().is_none()) {
            let dedicated = Box::pin(create_dedicated_scratch(locals, &barrier)).await?;
            cell.get_or_init(|| dedicated);
        }
        let (kind, first_half) = match cell.and_then(|cell| cell.get()?.as_ref()) {
            Some(dedicated) => {
                (BufferKind::Dedicated(dedicated), dedicated.reserve_halves(chunk_count))
            }
            None => {
                let own = with_driver(|driver| driver.map_scratch(locals.get_peer(locals.index)))?;
                (BufferKind::Common(own), 0)
            }
        };
        Ok(Self { locals, barrier, kind, first_half })
    }

    fn get_start(&self, chunk: usize) -> usize {
        (self.first_half + chunk) % 2 * HALF_BYTES
    }

    /// Writes to this rank's buffer.
    pub(super) fn write(&self, chunk: usize, offset: usize, data: &[u8]) {
        let own: &Bytes = match &self.kind {
            BufferKind::Common(own) => own,
            BufferKind::Dedicated(dedicated) => dedicated.get_mapping(self.locals.index),
        };
        own.slice(self.get_start(chunk), HALF_BYTES).write(offset, data);
    }

    /// Calls `read` with a range of the buffer of the member with the index `owner`.
    pub(super) fn read(
        &self,
        owner: usize,
        (chunk, offset, len): (usize, usize, usize),
        read: impl FnOnce(&[u8]),
    ) -> Result<()> {
        let (peer, start) = (self.locals.get_peer(owner), self.get_start(chunk) + offset);
        match self.kind {
            BufferKind::Common(_) => {
                let scratch = with_driver(|driver| driver.map_scratch(peer))?;
                read_peer_bytes(peer, scratch.slice(start, len), read)
            }
            BufferKind::Dedicated(dedicated) => {
                read_peer_bytes(peer, dedicated.get_mapping(owner).slice(start, len), read)
            }
        }
    }

    pub(super) async fn wait_at_barrier(&self) -> Result<()> {
        self.barrier.wait().await
    }

    /// Returns once this rank may start another collective.
    pub(super) async fn close(self) -> Result<()> {
        match self.kind {
            BufferKind::Common(_) => self.barrier.wait().await,
            BufferKind::Dedicated(_) => Ok(()),
        }
    }
}

/// Returns `None`, on all members, if one of them cannot allocate or map the regions.
async fn create_dedicated_scratch(
    locals: Subgroup<'_>,
    barrier: &LocalBarrier<'_>,
) -> Result<Option<DedicatedScratch>> {
    let regions = with_driver(|driver| driver.get_region_allocator())?;
    let region = Buffer::<u8>::new(regions, SCRATCH_BYTES).ok();
    let offsets = barrier.exchange_offsets([region.as_deref().and_then(share_slice)]).await?;
    let Some((region, offsets)) = region.zip(offsets) else { return Ok(None) };
    let map_region = |(index, [offset]): (usize, [u64; 1])| {
        let peer = locals.get_peer(index);
        let mapping = with_driver(|driver| driver.map_peer_range(peer, offset, SCRATCH_BYTES));
        mapping.ok().filter(|mapping| mapping.len() == SCRATCH_BYTES)
    };
    let mappings: Option<Vec<_>> = offsets.into_iter().enumerate().map(map_region).collect();
    let confirmations = barrier.exchange_offsets([mappings.as_ref().map(|_| 1)]).await?;
    Ok(confirmations.and(mappings).map(|mappings| DedicatedScratch::new(region, mappings)))
}
