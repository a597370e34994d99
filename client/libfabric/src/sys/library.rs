//! Finds the shared libraries that the process has loaded, their symbols and their imports.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

/// Tags of a dynamic section's entries.
const DT_PLTRELSZ: isize = 2;
const DT_STRTAB: isize = 5;
const DT_SYMTAB: isize = 6;
const DT_RELA: isize = 7;
const DT_RELASZ: isize = 8;
const DT_JMPREL: isize = 23;

/// The start of `struct link_map`.
#[repr(C)]
struct LinkMap {
    base_address: usize,
    path: *const c_char,
    /// An entry with the tag 0 ends it.
    dynamic_section: *const DynamicEntry,
}

/// `Elf64_Dyn`: a tag and its value.
#[repr(C)]
#[derive(Clone, Copy)]
struct DynamicEntry(isize, usize);

/// `Elf64_Rela`
#[repr(C)]
struct Relocation {
    offset: usize,
    info: u64,
    addend: i64,
}

pub fn is_library_loaded(soname: &CStr) -> bool {
    LoadedLibrary::find_by_name(soname).is_some()
}

/// A reference to a library that other code has loaded.
pub struct LoadedLibrary(NonNull<c_void>);

impl LoadedLibrary {
    pub fn find_by_name(name: &CStr) -> Option<Self> {
        // SAFETY: `RTLD_NOLOAD` only finds a library that is already loaded.
        NonNull::new(unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) })
            .map(Self)
    }

    pub fn find_by_address(address: *const c_void) -> Option<Self> {
        let mut info = MaybeUninit::uninit();
        // SAFETY: `dladdr` does not access `address`, and fills in `info` if it succeeds.
        unsafe {
            if libc::dladdr(address, info.as_mut_ptr()) == 0 {
                return None;
            }
            Self::find_by_name(CStr::from_ptr(info.assume_init().dli_fname))
        }
    }

    /// Searches the library and its dependencies.
    pub fn find_symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the handle is open.
        NonNull::new(unsafe { libc::dlsym(self.0.as_ptr(), name.as_ptr()) })
    }

    /// Redirects the library's dynamically linked calls of the function `name`. Returns whether it
    /// has any.
    ///
    /// # Safety
    /// `replacement` must be the address of a function with the same signature, which stays loaded.
    pub unsafe fn replace_import(&self, name: &CStr, replacement: usize) -> bool {
        let mut map: *const LinkMap = std::ptr::null();
        // SAFETY: the handle is open, so its dynamic section and the tables in it are mapped. A
        // relocation that names a function is a word that holds its address.
        unsafe {
            if !cfg!(any(target_arch = "x86_64", target_arch = "aarch64"))
                || libc::dlinfo(self.0.as_ptr(), libc::RTLD_DI_LINKMAP, (&raw mut map).cast()) != 0
            {
                return false;
            }
            let LinkMap { base_address, dynamic_section, .. } = *map;
            let find_entry = |tag| {
                let entries = (0..).map(|index| *dynamic_section.add(index));
                entries
                    .take_while(|entry| entry.0 != 0)
                    .find(|entry| entry.0 == tag)
                    .map(|entry| entry.1)
            };
            // glibc has added the base address to these entries, and musl has not.
            let find_table = |tag| {
                find_entry(tag)
                    .map(|value| if value < base_address { value + base_address } else { value })
            };
            let (Some(symbols), Some(strings)) = (find_table(DT_SYMTAB), find_table(DT_STRTAB))
            else {
                return false;
            };
            let mut is_replaced = false;
            for (table_tag, size_tag) in [(DT_RELA, DT_RELASZ), (DT_JMPREL, DT_PLTRELSZ)] {
                let (Some(table), Some(size)) = (find_table(table_tag), find_entry(size_tag))
                else {
                    continue;
                };
                let count = size / size_of::<Relocation>();
                for relocation in std::slice::from_raw_parts(table as *const Relocation, count) {
                    let symbol =
                        &*(symbols as *const libc::Elf64_Sym).add((relocation.info >> 32) as usize);
                    if CStr::from_ptr((strings + symbol.st_name as usize) as *const c_char) == name
                    {
                        is_replaced |=
                            write_protected_word(base_address + relocation.offset, replacement);
                    }
                }
            }
            is_replaced
        }
    }
}

impl Drop for LoadedLibrary {
    fn drop(&mut self) {
        // SAFETY: it releases only the reference that `dlopen` added.
        unsafe { libc::dlclose(self.0.as_ptr()) };
    }
}

/// Writes a word whose page may be read-only, and restores the page's protection. Returns false
/// if the kernel refuses.
///
/// # Safety
/// It must be valid to store `value` at `address`.
unsafe fn write_protected_word(address: usize, value: usize) -> bool {
    let Some(protection) = find_protection(address) else { return false };
    // SAFETY: guaranteed by the caller. The page loses no permission.
    unsafe {
        let page_bytes = libc::sysconf(libc::_SC_PAGESIZE) as usize;
        let page = (address - address % page_bytes) as *mut c_void;
        let is_writable = libc::mprotect(page, page_bytes, protection | libc::PROT_WRITE) == 0;
        if is_writable {
            (address as *mut usize).write_volatile(value);
            libc::mprotect(page, page_bytes, protection);
        }
        is_writable
    }
}

fn find_protection(address: usize) -> Option<c_int> {
    let maps = std::fs::read("/proc/self/maps").ok()?;
    String::from_utf8_lossy(&maps).lines().find_map(|line| {
        let mut fields = line.split(['-', ' ']).map(|field| usize::from_str_radix(field, 16).ok());
        let range = fields.next()??..fields.next()??;
        let permissions = line.split(' ').nth(1)?;
        let bits = [('r', libc::PROT_READ), ('w', libc::PROT_WRITE), ('x', libc::PROT_EXEC)];
        let granted = bits.iter().filter(|(letter, _)| permissions.contains(*letter));
        range.contains(&address).then(|| granted.map(|(_, bit)| bit).sum())
    })
}
