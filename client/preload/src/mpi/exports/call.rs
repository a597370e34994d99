//! One call of an interposed function, and the macro that defines such functions.

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::mpi::library::abi::ERR_COUNT;
use crate::mpi::library::symbol::{Function, Symbol};
use crate::mpi::wait::{CallKind, enter_call, leave_call};
use crate::report::print_line;

/// The error code of a call in a process that has no MPI library. It is an error class in each ABI.
const NO_LIBRARY_ERROR: c_int = 15;

/// The definitions that one interposed function hides.
pub struct Hidden {
    /// `MPI_NAME`, which is a profiler's or the MPI library's.
    public: Symbol,
    /// Whether `public` is known to be the MPI library's.
    has_no_profiler: AtomicBool,
    has_profiler: AtomicBool,
    /// `PMPI_NAME`
    internal: Symbol,
    /// For `MPI_NAME_c`: `PMPI_NAME`, and the indexes of the arguments that are counts.
    narrow: Option<(Symbol, &'static [usize])>,
}

impl Hidden {
    pub const fn new(
        public: &'static str,
        internal: &'static str,
        narrow: Option<(Symbol, &'static [usize])>,
    ) -> Self {
        Self {
            public: Symbol::new(public),
            has_no_profiler: AtomicBool::new(false),
            has_profiler: AtomicBool::new(false),
            internal: Symbol::new(internal),
            narrow,
        }
    }

    /// Returns the definition of `MPI_NAME` if it is not the MPI library's own. That is a profiler,
    /// which will call this library's `PMPI_NAME`, or a serial stand-in for MPI.
    #[inline(always)]
    pub fn find_profiler(&self) -> Option<Function> {
        if self.has_no_profiler.load(Relaxed) { None } else { self.compare_definitions() }
    }

    #[inline(never)]
    fn compare_definitions(&self) -> Option<Function> {
        let public = self.public.resolve();
        if self.has_profiler.load(Relaxed) {
            return public;
        }
        let internal = self.internal.resolve();
        let profiler = public.filter(|public| {
            Some(public.get_object_path()) != internal.map(Function::get_object_path)
        });
        let flag = if profiler.is_some() { &self.has_profiler } else { &self.has_no_profiler };
        flag.store(public.is_some(), Relaxed);
        profiler
    }
}

/// The arguments that the program has passed, each as the register or stack slot that held it.
#[derive(Clone, Copy)]
pub struct Call<const N: usize> {
    hidden: &'static Hidden,
    arguments: [usize; N],
}

impl<const N: usize> Call<N> {
    /// # Safety
    /// `arguments` must be those of a call of the function, which lasts as long as the result.
    #[inline(always)]
    pub unsafe fn new(hidden: &'static Hidden, arguments: [usize; N]) -> Self {
        Self { hidden, arguments }
    }

    #[inline(always)]
    pub fn get_word(&self, index: usize) -> usize {
        self.arguments[index]
    }

    #[inline(always)]
    pub fn get_int(&self, index: usize) -> c_int {
        self.arguments[index] as c_int
    }

    /// An `int`, or an `MPI_Count` in `MPI_NAME_c`.
    #[inline(always)]
    pub fn get_count(&self, index: usize) -> i64 {
        match self.hidden.narrow {
            Some(_) => self.arguments[index] as i64,
            None => self.get_int(index).into(),
        }
    }

    /// # Safety
    /// The call must be valid with `value` as the argument at `index`.
    pub unsafe fn with_argument(mut self, index: usize, value: usize) -> Self {
        self.arguments[index] = value;
        self
    }

    /// A copy for a branch that needs the arguments in memory, so that other branches do not store them.
    #[inline(always)]
    pub fn copy_by_word(self) -> Self {
        Self { arguments: self.arguments.map(std::hint::black_box), ..self }
    }

    /// Passes the call on, while the thread counts as in a call of `kind`.
    ///
    /// It takes no closure, so that the arguments stay in registers. A copy of them through the stack
    /// would wait for the stores of the previous send.
    #[inline(always)]
    pub fn forward_as(self, kind: CallKind) -> c_int {
        let outer_kind = enter_call(kind);
        let code = self.forward();
        leave_call(outer_kind);
        code
    }

    /// Passes the call on to the MPI library.
    #[inline(always)]
    pub fn forward(self) -> c_int {
        match self.hidden.internal.resolve() {
            // SAFETY: these are the arguments of that function.
            Some(function) => unsafe { function.call(self.arguments) },
            None => self.copy_by_word().forward_to_narrow(),
        }
    }

    /// A program that probes for `MPI_NAME_c` finds this library's, even if the MPI library has none.
    #[cold]
    fn forward_to_narrow(self) -> c_int {
        let narrow = self.hidden.narrow.as_ref();
        let Some((function, count_indexes)) =
            narrow.and_then(|(symbol, indexes)| Some((symbol.resolve()?, indexes)))
        else {
            print_line(format_args!("no loaded library defines {}", self.hidden.internal.name()));
            return NO_LIBRARY_ERROR;
        };
        let mut counts = count_indexes.iter().map(|&index| self.get_count(index));
        if counts.any(|count| c_int::try_from(count).is_err()) {
            return ERR_COUNT;
        }
        // SAFETY: the two functions differ only in the width of their counts, which fit.
        unsafe { function.call(self.arguments) }
    }
}

/// Defines `MPI_NAME` and `PMPI_NAME` for each `NAME(ARGUMENT_COUNT)`, which pass a [`Call`] to the
/// handler. A list of the indexes of count arguments also defines the `_c` functions of MPI 4.
///
/// Open MPI's Fortran bindings and all profilers call `PMPI_NAME`.
macro_rules! interpose {
    ($($handler:expr => $($name:ident($arity:tt) $([$($index:literal),*])?),+;)*) => {$($(
        interpose!(@arity $arity, $handler, stringify!($name), None);
        interpose!(@large $arity, $handler, $name, $([$($index),*])?);
    )+)*};
    (@large $arity:tt, $handler:expr, $name:ident,) => {};
    (@large $arity:tt, $handler:expr, $name:ident, $indexes:expr) => {
        interpose!(@arity $arity, $handler, concat!(stringify!($name), "_c"), Some((
            $crate::mpi::library::symbol::Symbol::new(concat!("PMPI_", stringify!($name), "\0")),
            &$indexes,
        )));
    };
    (@arity 7, $($rest:tt)*) => { interpose!(@define [a b c d e f g], $($rest)*); };
    (@arity 8, $($rest:tt)*) => { interpose!(@define [a b c d e f g h], $($rest)*); };
    (@arity 9, $($rest:tt)*) => { interpose!(@define [a b c d e f g h i], $($rest)*); };
    (@arity 10, $($rest:tt)*) => { interpose!(@define [a b c d e f g h i j], $($rest)*); };
    (@arity 12, $($rest:tt)*) => { interpose!(@define [a b c d e f g h i j k l], $($rest)*); };
    (@arity 13, $($rest:tt)*) => { interpose!(@define [a b c d e f g h i j k l m], $($rest)*); };
    // Up to six arguments are in registers, and the unused ones are passed on unread.
    (@arity $arity:literal, $($rest:tt)*) => {
        const _: () = assert!($arity < 7);
        interpose!(@define [a b c d e f], $($rest)*);
    };
    (@define [$($argument:ident)+], $handler:expr, $name:expr, $narrow:expr) => {
        const _: () = {
            use $crate::mpi::exports::call::{Call, Hidden};

            static HIDDEN: Hidden =
                Hidden::new(concat!("MPI_", $name, "\0"), concat!("PMPI_", $name, "\0"), $narrow);

            #[inline(always)]
            unsafe fn handle_call(arguments: [usize; [$(stringify!($argument)),+].len()]) -> std::ffi::c_int {
                // SAFETY: the program has passed these arguments to this function.
                $handler(unsafe { Call::new(&HIDDEN, arguments) })
            }

            #[unsafe(export_name = concat!("MPI_", $name))]
            unsafe extern "C-unwind" fn call_public($($argument: usize),+) -> std::ffi::c_int {
                // SAFETY: a profiler's function has the same signature.
                unsafe {
                    match HIDDEN.find_profiler() {
                        Some(profiler) => profiler.call([$($argument),+]),
                        None => handle_call([$($argument),+]),
                    }
                }
            }

            #[unsafe(export_name = concat!("PMPI_", $name))]
            unsafe extern "C-unwind" fn call_internal($($argument: usize),+) -> std::ffi::c_int {
                // SAFETY: guaranteed by the caller.
                unsafe { handle_call([$($argument),+]) }
            }
        };
    };
}

pub(super) use interpose;
