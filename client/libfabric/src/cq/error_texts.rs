//! The texts of the error entries that a CQ returned most recently.
//!
//! Callers leave `err_data` uninitialized, so `fi_cq_strerror` finds a text by `prov_errno` alone.

use std::collections::VecDeque;
use std::ffi::{CStr, CString, c_int};

use crate::info::ERROR_TEXT_BYTES;

const MAX_TEXT_COUNT: usize = 64;
/// The `prov_errno` of an entry without a text.
const NO_TEXT: c_int = 0;

#[derive(Default)]
pub struct ErrorTexts {
    texts: VecDeque<(c_int, CString)>,
}

impl ErrorTexts {
    /// Returns the `prov_errno` for `text`.
    pub fn insert(&mut self, text: String) -> c_int {
        if text.is_empty() {
            return NO_TEXT;
        }
        let number = self.texts.back().and_then(|(last, _)| last.checked_add(1)).unwrap_or(1);
        if self.texts.len() == MAX_TEXT_COUNT {
            self.texts.pop_front();
        }
        let mut bytes = text.into_bytes();
        bytes.truncate(ERROR_TEXT_BYTES - 1);
        self.texts.push_back((number, CString::new(bytes).unwrap_or_default()));
        number
    }

    pub fn get(&self, prov_errno: c_int) -> &CStr {
        let entry = self.texts.iter().rfind(|(number, _)| *number == prov_errno);
        entry.map_or(c"no details", |(_, text)| text)
    }
}
