//! A rank's contribution to an agreement: its [`CallSignature`] and inline data, or an error.

use smallvec::SmallVec;
use zerocopy::{FromBytes, IntoBytes};

use super::error_codec;
use super::error_codec::MAX_ERROR_BYTES;
use super::signature::CallSignature;
use crate::borrowed::with_driver;
use crate::{Ending, Error, Peer, Result};

pub(crate) const SIGNATURE_BYTES: usize = size_of::<CallSignature>();

pub(crate) type ContributionBuffer = SmallVec<[u8; MAX_ERROR_BYTES]>;

/// The partial result that this rank has accumulated.
pub(crate) struct Contribution {
    call: CallSignature,
    /// The call signature followed by the inline data.
    bytes: SmallVec<[u8; 64]>,
    /// The error with its encoded code and message.
    failure: Option<Box<(Error, u64, Vec<u8>)>>,
}

impl Contribution {
    #[inline]
    pub(crate) fn new(call: CallSignature, validation: Result<()>, data: &[u8]) -> Self {
        let mut contribution =
            Self { call, bytes: SmallVec::from_slice(call.as_bytes()), failure: None };
        contribution.bytes.extend_from_slice(data);
        contribution.record_result(validation);
        contribution
    }

    pub(crate) fn data(&self) -> &[u8] {
        &self.bytes[SIGNATURE_BYTES..]
    }

    pub(crate) fn data_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[SIGNATURE_BYTES..]
    }

    pub(crate) fn is_ok(&self) -> bool {
        self.failure.is_none()
    }

    #[inline]
    pub(crate) fn record_result(&mut self, result: Result<()>) {
        if let Err(error) = result {
            self.record_error(error);
        }
    }

    #[cold]
    fn record_error(&mut self, error: Error) {
        // A rank's death takes priority, because it is usually the cause of the other errors.
        let is_death =
            |error: &Error| matches!(error, Error::Gone(gone) if gone.ending != Ending::Left);
        if self
            .failure
            .as_ref()
            .is_none_or(|recorded_error| is_death(&error) && !is_death(&recorded_error.0))
        {
            let (code, text) = error_codec::encode_error(&error);
            self.failure = Some(Box::new((error, code, text)));
        }
    }

    /// Validates the contribution of rank `from`. Returns its data unless an error is recorded.
    #[inline]
    pub(crate) fn decode_received_contribution<'a>(
        &mut self,
        from: Peer,
        error_code: Option<u64>,
        bytes: &'a [u8],
    ) -> Option<&'a [u8]> {
        match (error_code, CallSignature::read_from_prefix(bytes)) {
            (None, Ok((received, _))) if received == self.call => {}
            (None, Ok((received, _))) => self.record_mismatch(from, &received),
            (error_code, _) => {
                self.record_error(error_codec::decode_error(error_code.unwrap_or_default(), bytes))
            }
        }
        self.is_ok().then(|| &bytes[SIGNATURE_BYTES..self.bytes.len()])
    }

    #[cold]
    pub(crate) fn record_mismatch(&mut self, peer: Peer, received: &dyn std::fmt::Display) {
        let (rank, own_call) = (with_driver(|driver| driver.rank()), self.call);
        let text = format!("rank {rank} called {own_call}, but rank {peer} called {received}");
        self.record_error(Error::Mismatch(text));
    }

    /// Returns the error code and payload to send to other ranks.
    #[inline]
    pub(crate) fn get_encoded_bytes(&self) -> (Option<u64>, &[u8]) {
        self.failure.as_deref().map_or((None, &self.bytes), |(_, code, text)| (Some(*code), text))
    }

    #[inline]
    pub(crate) fn into_result(self) -> Result<()> {
        self.failure.map_or(Ok(()), |failure| Err(failure.0))
    }
}
