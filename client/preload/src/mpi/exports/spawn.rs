//! Starts spawned processes through `trunkline exec` too. They get the launcher's environment, not
//! their parent's, and would otherwise select a network on which the parent cannot be reached.

use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

use super::call::{Call, interpose};
use crate::mpi::library::{Handle, Library};
use crate::mpi::wait::CallKind;

type Argument = *const c_char;

interpose! {
    spawn_one => Comm_spawn(8);
    spawn_several => Comm_spawn_multiple(9);
}

/// A command and its arguments, for as long as the program's own are valid.
struct SpawnCommand {
    program: Argument,
    /// It ends with a null pointer.
    arguments: Vec<Argument>,
    _owned_strings: Vec<CString>,
}

impl SpawnCommand {
    /// A `program` that does not exist stays as it is, so that the MPI library reports that.
    ///
    /// # Safety
    /// `program` must be a C string, and `arguments` null or a list of them that ends with null.
    unsafe fn wrap(
        library: &Library,
        program: Argument,
        arguments: *const Argument,
        info: Handle,
    ) -> Self {
        // SAFETY: guaranteed by the caller.
        let (name, own_arguments) = unsafe {
            let list =
                (0..).take_while(|_| !arguments.is_null()).map(|index| *arguments.add(index));
            (
                CStr::from_ptr(program),
                list.take_while(|argument| !argument.is_null()).collect::<Vec<_>>(),
            )
        };
        let paths = std::env::var_os("TRUNKLINE_COMMAND").zip(find_program(library, name, info));
        let words = paths
            .into_iter()
            .flat_map(|(trunkline, path)| [trunkline, "exec".into(), "--".into(), path.into()]);
        let prefix: Vec<_> = words.filter_map(|word| CString::new(word.into_vec()).ok()).collect();
        let mut pointers = prefix.iter().map(|word| word.as_ptr());
        Self {
            program: pointers.next().unwrap_or(program),
            arguments: pointers.chain(own_arguments).chain([std::ptr::null()]).collect(),
            _owned_strings: prefix,
        }
    }
}

/// Searches as launchers do: the info key `path`, `PATH`, and the working directory.
fn find_program(library: &Library, name: &CStr, info: Handle) -> Option<PathBuf> {
    let name = Path::new(OsStr::from_bytes(name.to_bytes()));
    let get_value = |key| library.get_info_value(info, key);
    let working_directory =
        std::env::current_dir().ok()?.join(get_value(c"wdir").unwrap_or_default());
    let search_lists = [get_value(c"path"), std::env::var_os("PATH")];
    let is_searched = !name.as_os_str().as_bytes().contains(&b'/');
    let directories =
        search_lists.iter().flatten().filter(|_| is_searched).flat_map(std::env::split_paths);
    directories
        .chain([PathBuf::new()])
        .map(|directory| working_directory.join(directory).join(name))
        .find(|path| path.is_file() && access(path, Access::EXEC_OK).is_ok())
}

/// Returns the library if this rank is the root, on which alone the commands are significant.
fn get_library_on_root<const N: usize>(call: &Call<N>) -> Option<&'static Library> {
    let library = Library::get()?;
    let communicator = library.abi().to_handle(call.get_word(N - 3));
    (!library.is_null(communicator) && library.get_rank(communicator) == call.get_int(N - 4))
        .then_some(library)
}

fn spawn_one(call: Call<8>) -> c_int {
    let command = get_library_on_root(&call).filter(|_| call.get_word(0) != 0).map(|library| {
        let info = library.abi().to_handle(call.get_word(3));
        // SAFETY: these are the command and the arguments of the call.
        unsafe { SpawnCommand::wrap(library, call.get_word(0) as _, call.get_word(1) as _, info) }
    });
    // SAFETY: `command` outlives the call.
    let call = command.as_ref().map_or(call, |command| unsafe {
        call.with_argument(0, command.program as usize)
            .with_argument(1, command.arguments.as_ptr() as usize)
    });
    call.forward_as(CallKind::Blocking)
}

fn spawn_several(call: Call<9>) -> c_int {
    let (programs, lists) =
        (call.get_word(1) as *const Argument, call.get_word(2) as *const *const Argument);
    let (count, infos) = (call.get_int(0).max(0) as usize, call.get_word(4));
    let library = get_library_on_root(&call).filter(|_| !programs.is_null() && infos != 0);
    // SAFETY: each array has `count` elements, and a null `lists` is `MPI_ARGVS_NULL`.
    let wrap_command = |index| unsafe {
        let library = library?;
        let program = *programs.add(index);
        let arguments = if lists.is_null() { std::ptr::null() } else { *lists.add(index) };
        let info = library.read_handle(infos, index);
        (!program.is_null()).then(|| SpawnCommand::wrap(library, program, arguments, info))
    };
    let Some(commands) = (0..count).map(wrap_command).collect::<Option<Vec<_>>>() else {
        return call.forward_as(CallKind::Blocking);
    };
    let (programs, lists): (Vec<_>, Vec<_>) =
        commands.iter().map(|command| (command.program, command.arguments.as_ptr())).unzip();
    // SAFETY: the arrays have `count` elements, and outlive the call.
    let call = unsafe {
        call.with_argument(1, programs.as_ptr() as usize).with_argument(2, lists.as_ptr() as usize)
    };
    call.forward_as(CallKind::Blocking)
}
