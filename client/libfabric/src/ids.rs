//! The identifiers of a domain's objects.

slotmap::new_key_type! {
    /// Has a generation, because a call may hold it while another thread closes the endpoint.
    pub struct EndpointId;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CqId(pub usize);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CounterId(pub usize);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AvId(pub usize);
