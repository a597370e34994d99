//! Finds out from a program's ELF file whether a library can be preloaded into it.

use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use object::elf::{FileHeader64, PT_INTERP, SHT_DYNSYM, SHT_SYMTAB};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym};
use object::{Endianness, FileKind, ReadCache, ReadRef};

/// Each is an internal symbol of one family of MPI libraries. `MPI_Init` would not do, because a
/// profiler that is linked into the program defines it too.
const MPI_INTERNAL_SYMBOLS: [&[u8]; 3] =
    [b"ompi_mpi_init", b"MPII_Init_thread", b"MPIR_Init_thread"];
/// Larger symbol tables are not searched, which keeps the start of a rank fast.
const MAX_SYMBOL_TABLE_BYTES: u64 = 8 << 20;

/// Why Trunkline cannot serve a program.
#[derive(Debug, thiserror::Error)]
pub enum Incompatibility {
    #[error("has its MPI library linked statically")]
    StaticMpi,
    #[error("is a static executable")]
    StaticExecutable,
    #[error("is a 32-bit program")]
    WordSize,
}

/// A script has no incompatibility. Neither has a file that cannot be read: `exec` reports that.
pub fn find_preload_incompatibility(name: &Path) -> Option<Incompatibility> {
    let data = &ReadCache::new(File::open(find_executable(name)?).ok()?);
    match FileKind::parse(data).ok()? {
        FileKind::Elf32 => Some(Incompatibility::WordSize),
        _ => inspect_elf(data).ok()?,
    }
}

/// Searches `PATH` as `execvp` does.
fn find_executable(name: &Path) -> Option<PathBuf> {
    if name.as_os_str().as_encoded_bytes().contains(&b'/') {
        return Some(name.to_owned());
    }
    let is_executable = |path: &PathBuf| {
        path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    let directories = std::env::var_os("PATH")?;
    std::env::split_paths(&directories).map(|directory| directory.join(name)).find(is_executable)
}

fn inspect_elf<'a>(data: impl ReadRef<'a>) -> object::Result<Option<Incompatibility>> {
    let header = FileHeader64::<Endianness>::parse(data)?;
    let endian = header.endian()?;
    let segments = header.program_headers(endian, data)?;
    if !segments.iter().any(|segment| segment.p_type(endian) == PT_INTERP) {
        return Ok(Some(Incompatibility::StaticExecutable));
    }
    let sections = header.sections(endian, data)?;
    for kind in [SHT_DYNSYM, SHT_SYMTAB] {
        let Some(table) = sections.iter().find(|section| section.sh_type(endian) == kind) else {
            continue;
        };
        let strings = sections.section(table.link(endian))?;
        if table.sh_size(endian).saturating_add(strings.sh_size(endian)) > MAX_SYMBOL_TABLE_BYTES {
            continue;
        }
        // One read for all names. The symbol table's own accessor would make one for each.
        let strings = strings.data(endian, data)?;
        let is_internal = |name_offset: u32| {
            let name = strings.get(name_offset as usize..).unwrap_or_default();
            let mut suffixes = MPI_INTERNAL_SYMBOLS.iter().map(|symbol| name.strip_prefix(*symbol));
            suffixes.any(|suffix| suffix.is_some_and(|suffix| suffix.first() == Some(&0)))
        };
        let symbols = sections.symbols(endian, data, kind)?;
        if symbols.iter().any(|s| !s.is_undefined(endian) && is_internal(s.st_name(endian))) {
            return Ok(Some(Incompatibility::StaticMpi));
        }
    }
    Ok(None)
}
