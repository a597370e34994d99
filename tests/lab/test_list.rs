//! The types of each module's list of tests, and the macro that builds one.

use crate::guest::Guest;

/// Names a module's tests after their functions.
macro_rules! list_tests {
    ($($test:ident),+ $(,)?) => { &[$((stringify!($test), $test)),+] };
}
pub(crate) use list_tests;

/// Tests that need one guest. Each runs on the first guest to claim it.
pub type SingleGuestTests = &'static [(&'static str, fn())];
/// Tests that both guests run at the same time.
pub type TwoGuestTests = &'static [(&'static str, fn(&Guest))];
