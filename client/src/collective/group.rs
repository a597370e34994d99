//! The public group handle, and group creation.

use std::fmt;
use std::sync::Arc;

use zerocopy::IntoBytes;

use super::agreement::Communicator;
use super::agreement::signature::CollectiveKind;
use super::select::gather::allgather;
use super::topology::layout::{GroupLayout, hash_u64};
use crate::borrowed::with_driver;
use crate::driver::Driver;
use crate::{Peer, Result};

/// Some or all of a job's ranks, numbered from zero, as one of them sees them.
///
/// ```
/// # use trunkline::Sum;
/// # let service = trunkline_server::Service::private()?;
/// # let mut job = trunkline::Job::alone(service.socket())?;
/// let rank = job.rank();
/// let row = job.split(rank / 8, rank)?;
/// let mut total = [rank];
/// job.within(&row).allreduce(&mut total, Sum)?;
/// assert_eq!(total[0], (0..row.size()).map(|member| row.peer(member).unwrap().index()).sum());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Group(pub(crate) Arc<Communicator>);

impl Group {
    /// Creates the world group, in time and memory proportional to the number of local ranks.
    pub(crate) fn world(driver: &Driver) -> Self {
        Self::new(GroupLayout::for_world(driver))
    }

    /// See [`Job::create_trusted_group`](crate::Job::create_trusted_group).
    pub(crate) fn new_trusted(driver: &Driver, members: Option<Vec<u32>>) -> Option<Self> {
        let layout = match members {
            None => GroupLayout::for_world(driver),
            Some(members) => {
                let rank = members.iter().position(|&member| member == driver.rank().0)?;
                let context =
                    members.iter().fold(0, |hash, &member| hash_u64(hash ^ u64::from(member)));
                GroupLayout::for_members(driver, context, rank, members)
            }
        };
        Some(Self::new(layout.into_trusted()))
    }

    fn new(layout: GroupLayout) -> Self {
        Self(Arc::new(Communicator::new(layout)))
    }

    /// This rank's number in the group.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.0.size()
    }

    /// The number of nodes that have a member.
    pub fn node_count(&self) -> usize {
        self.0.node_count()
    }

    /// The rank in the job of a member, for messages to and from it.
    pub fn peer(&self, member: usize) -> Option<Peer> {
        (member < self.size()).then(|| self.0.get_peer(member))
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}

pub(crate) async fn split_group(group: &Communicator, color: usize, key: usize) -> Result<Group> {
    let mut entries = vec![[0u64; 2]; group.size()];
    let color_and_key = [color as u64, key as u64];
    allgather(group, CollectiveKind::Split, color_and_key.as_bytes(), entries.as_mut_bytes())
        .await?;
    let mut selected_members: Vec<_> =
        (0..entries.len()).filter(|&member| entries[member][0] == color_and_key[0]).collect();
    selected_members.sort_by_key(|&member| entries[member][1]);
    let rank =
        selected_members.iter().position(|&member| member == group.rank).expect("its own color");
    let members = selected_members.iter().map(|&member| group.get_peer(member).0).collect();
    Ok(Group::new(with_driver(|driver| group.create_child(driver, rank, members))))
}
