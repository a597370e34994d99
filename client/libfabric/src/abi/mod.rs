//! The part of libfabric's C interface that the provider uses, under its C names.
//!
//! It is the subset that 1.17 and 2.x have in common; later versions only add fields at a structure's end.
//! The test below has the C compiler check every offset, size and value against the installed
//! headers. `CPATH` points it at others.
#![allow(non_camel_case_types)]

macro_rules! structures {
    ($($name:ident { $($field:ident: $type:ty,)* })*) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type,)* }
        )*

        #[cfg(test)]
        pub(super) fn list_assertions() -> Vec<String> {
            let mut assertions = Vec::new();
            $(
                let name = stringify!($name);
                assertions.push(format!("sizeof(struct {name}) <= {}", super::MAX_STRUCT_BYTES));
                $(
                    let field = stringify!($field).trim_start_matches("r#");
                    let (offset, size) = (std::mem::offset_of!($name, $field), size_of::<$type>());
                    assertions.push(format!("offsetof(struct {name}, {field}) == {offset}"));
                    assertions.push(format!("sizeof(((struct {name} *)0)->{field}) == {size}"));
                )*
            )*
            assertions
        }
    };
}

macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub const $name: $type = $value;)*)*

        #[cfg(test)]
        pub(super) fn list_assertions() -> Vec<String> {
            vec![$($(format!("{} == {}ULL", stringify!($name), $name),)*)*]
        }
    };
}

mod constants;
mod structures;
mod tables;

pub use self::{constants::*, structures::*, tables::*};

/// The size allocated for each structure that libfabric copies. Its own definition may be longer.
pub const MAX_STRUCT_BYTES: usize = 512;

pub const fn make_version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    #[test]
    fn declarations_match_installed_headers() {
        let headers = ["fi_atomic", "fi_cm", "fi_tagged", "providers/fi_prov"];
        let mut source = headers.map(|header| format!("#include <rdma/{header}.h>\n")).concat();
        for assertion in [
            super::constants::list_assertions(),
            super::structures::list_assertions(),
            super::tables::list_assertions(),
        ]
        .concat()
        {
            source += &format!("_Static_assert({assertion}, \"{assertion}\");\n");
        }
        let mut compiler = Command::new("cc");
        compiler.args(["-fsyntax-only", "-w", "-xc", "-"]).stdin(Stdio::piped());
        let mut compiler = compiler.spawn().expect("a C compiler");
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        assert!(compiler.wait().unwrap().success(), "see the compiler's messages");
    }
}
