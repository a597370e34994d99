//! [`NameRegistry`] owns the names that endpoints publish. Each user has a namespace on each node.

use std::sync::Arc;

use dashmap::DashMap;
use tonic::Status;
use trunkline_proto::address::Address;

use crate::limits::{QuotaGuard, QuotaTable, Resource};
use crate::node::NodeContext;

/// Keyed by user id and name.
type AddressMap = Arc<DashMap<(u32, String), Address>>;

pub(crate) struct NameRegistry {
    node: Arc<NodeContext>,
    quotas: Arc<QuotaTable>,
    addresses: AddressMap,
}

/// A registry entry. Dropping it removes the entry and releases its quota.
pub(crate) struct PublishedName {
    key: (u32, String),
    addresses: AddressMap,
    _quota: QuotaGuard,
}

impl PublishedName {
    pub(crate) fn as_str(&self) -> &str {
        &self.key.1
    }
}

impl Drop for PublishedName {
    fn drop(&mut self) {
        self.addresses.remove(&self.key);
    }
}

impl NameRegistry {
    pub(crate) fn new(node: Arc<NodeContext>, quotas: Arc<QuotaTable>) -> Self {
        Self { node, quotas, addresses: Arc::default() }
    }

    /// Maps `name` to `address`. Returns `None` if it already is: a client that has resumed after
    /// a restart cannot know that its name was kept.
    pub(crate) fn publish(
        &self,
        uid: u32,
        name: String,
        address: Address,
    ) -> Result<Option<PublishedName>, Status> {
        let key = (uid, name);
        match self.get_address(&key) {
            Some(owner) if owner == address => Ok(None),
            Some(owner) => Err(Status::already_exists(format!("{owner} has the name {:?}", key.1))),
            None => {
                let limit = self.node.config().max_names_per_user;
                let quota = self.quotas.try_acquire(uid, Resource::Names, limit)?;
                Ok(Some(self.insert_entry(key, address, quota)))
            }
        }
    }

    /// Restores a name from the journal, regardless of the current quota.
    pub(crate) fn restore_name(&self, uid: u32, name: String, address: Address) -> PublishedName {
        let quota = self.quotas.acquire_unchecked(uid, Resource::Names, 1);
        self.insert_entry((uid, name), address, quota)
    }

    pub(crate) fn look_up(&self, uid: u32, name: &str) -> Result<Address, Status> {
        self.get_address(&(uid, name.into())).ok_or_else(|| {
            let host = self.node.host();
            Status::not_found(format!("user {uid} has published no name {name:?} on {host}"))
        })
    }

    fn get_address(&self, key: &(u32, String)) -> Option<Address> {
        self.addresses.get(key).map(|address| *address)
    }

    fn insert_entry(
        &self,
        key: (u32, String),
        address: Address,
        quota: QuotaGuard,
    ) -> PublishedName {
        self.addresses.insert(key.clone(), address);
        PublishedName { key, addresses: self.addresses.clone(), _quota: quota }
    }
}
