//! Converts the buffers of a call to byte slices, and its operator to one of Trunkline's.
#![allow(unsafe_code)]

use std::borrow::Cow;

use trunkline::raw::ByteOperator;

use super::failure::Failure;
use super::operators::{DATATYPES, OPERATIONS, Operation, TypeClass, select_operator};
use crate::mpi::library::{Derivation, Handle, Library, TypedBuffer};

#[derive(Clone, Copy)]
struct KnownType {
    handle: Handle,
    size: usize,
    class: TypeClass,
}

/// A buffer of a call that is in progress, whose arguments are valid as far as can be checked.
#[derive(Clone, Copy)]
pub struct CheckedBuffer {
    buffer: TypedBuffer,
    /// The bytes of its data. Matching buffers of other ranks have as many, whatever their datatypes.
    len: usize,
    /// Whether its data is the `len` bytes at its address, in order.
    is_contiguous: bool,
    /// The predefined datatype that it consists of, if it is contiguous and that can be reduced.
    element: Option<KnownType>,
}

impl CheckedBuffer {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn address(&self) -> usize {
        self.buffer.address
    }

    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.is_contiguous
    }

    /// Whether the two have a byte in common, and would be accessed without a copy.
    #[inline]
    pub fn overlaps(&self, other: &Self) -> bool {
        let (start, other_start) = (self.buffer.address, other.buffer.address);
        self.is_contiguous
            && other.is_contiguous
            && start < other_start.saturating_add(other.len)
            && other_start < start.saturating_add(self.len)
    }

    /// Returns the part with `index` among `count` equal parts.
    pub fn get_block(&self, library: &Library, index: usize, count: usize) -> Self {
        let (len, element_count) = (self.len / count, self.buffer.count / count as i64);
        let stride = match self.is_contiguous {
            true => len as isize,
            false => library.get_type_extent(self.buffer.datatype) * element_count as isize,
        };
        let address = self.buffer.address.wrapping_add_signed(stride * index as isize);
        Self { buffer: TypedBuffer { address, count: element_count, ..self.buffer }, len, ..*self }
    }

    /// Returns its data, which is a copy if `must_copy` or if it is not contiguous.
    #[inline]
    pub fn read(&self, library: &Library, must_copy: bool) -> Result<Cow<'_, [u8]>, Failure> {
        // SAFETY: the program has passed a readable buffer.
        unsafe {
            if self.is_contiguous {
                let data = std::slice::from_raw_parts(self.buffer.address as *const u8, self.len);
                return Ok(if must_copy { data.to_vec().into() } else { data.into() });
            }
            let mut data = vec![0; self.len];
            library.pack(self.buffer, &mut data).then_some(data.into()).ok_or(Failure::Packing)
        }
    }

    /// Lets `fill` write its data.
    ///
    /// # Safety
    /// It must be an output of the call, and no slice from [`read`](Self::read) may overlap it.
    #[inline]
    pub unsafe fn write(
        &self,
        library: &Library,
        fill: impl FnOnce(&mut [u8]) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        // SAFETY: guaranteed by the caller.
        unsafe {
            if self.is_contiguous {
                let first = self.buffer.address as *mut u8;
                return fill(std::slice::from_raw_parts_mut(first, self.len));
            }
            let mut data = vec![0; self.len];
            fill(&mut data)?;
            library.unpack(&data, self.buffer).then_some(()).ok_or(Failure::Packing)
        }
    }
}

/// The library's handles of the datatypes and operators in [`operators`](super::operators).
pub struct TypeTable {
    library: &'static Library,
    datatypes: Vec<KnownType>,
    operations: Vec<(Handle, Operation)>,
}

impl TypeTable {
    pub fn new(library: &'static Library) -> Self {
        let find_handle = |predefined| library.abi().find_handle(predefined);
        let datatypes = DATATYPES.into_iter().filter_map(|(predefined, class)| {
            // A library that was built without Fortran has no usable Fortran types.
            let handle = find_handle(predefined).filter(|&handle| library.is_committed(handle))?;
            let size = library.get_type_size(handle).filter(|&size| size > 0)?;
            Some(KnownType { handle, size, class })
        });
        let operations = OPERATIONS
            .into_iter()
            .filter_map(|(predefined, operation)| Some((find_handle(predefined)?, operation)));
        Self { library, datatypes: datatypes.collect(), operations: operations.collect() }
    }

    /// Returns `None` if `buffer` is empty or invalid.
    #[inline]
    pub fn check_buffer(&self, buffer: TypedBuffer) -> Option<CheckedBuffer> {
        let count = usize::try_from(buffer.count).ok().filter(|&count| count > 0)?;
        let (size, is_contiguous, element) = match self.find_known_type(buffer.datatype) {
            Some(known) => (known.size, true, Some(known)),
            None => self.inspect_datatype(buffer.datatype)?,
        };
        let len =
            size.checked_mul(count).filter(|&len| (1..=isize::MAX as usize).contains(&len))?;
        // Only a derived datatype can have absolute addresses, and go with `MPI_BOTTOM`.
        let is_valid_address = buffer.address != self.library.abi().get_in_place()
            && (buffer.address != 0 || !is_contiguous);
        is_valid_address.then_some(CheckedBuffer { buffer, len, is_contiguous, element })
    }

    /// Returns the bytes of `buffer` if its datatype is predefined. It makes no MPI call.
    #[inline(always)]
    pub fn get_predefined_len(&self, buffer: TypedBuffer) -> Option<usize> {
        self.find_known_type(buffer.datatype)?.size.checked_mul(buffer.count.try_into().ok()?)
    }

    /// Returns the operator that reduces `buffer`, which is then contiguous.
    #[inline]
    pub fn find_operator(
        &self,
        buffer: &CheckedBuffer,
        operator: Handle,
    ) -> Option<&'static dyn ByteOperator> {
        let (_, operation) = self.operations.iter().find(|(handle, _)| *handle == operator)?;
        let KnownType { class, size, .. } = buffer.element?;
        select_operator(class, size, *operation)
    }

    #[inline]
    fn find_known_type(&self, datatype: Handle) -> Option<KnownType> {
        self.datatypes.iter().find(|known| known.handle == datatype).copied()
    }

    /// Returns the size, whether it is contiguous, and the known type that it repeats.
    fn inspect_datatype(&self, datatype: Handle) -> Option<(usize, bool, Option<KnownType>)> {
        if self.library.is_null(datatype) || !self.library.is_committed(datatype) {
            return None;
        }
        let size = self.library.get_type_size(datatype)?;
        let element = self.find_repeated_type(datatype);
        let has_no_gaps = self.library.get_type_extent(datatype) == size as isize;
        let element = element.filter(|_| has_no_gaps);
        Some((size, element.is_some(), element.and_then(|element| self.find_known_type(element))))
    }

    /// Returns the predefined datatype of which `datatype` is a sequence.
    fn find_repeated_type(&self, datatype: Handle) -> Option<Handle> {
        match self.library.get_derivation(datatype) {
            Derivation::Predefined => Some(datatype),
            Derivation::Other => None,
            Derivation::Repetition(inner) => {
                let element = self.find_repeated_type(inner);
                if element != Some(inner) {
                    self.library.free_type(inner);
                }
                element
            }
        }
    }
}
