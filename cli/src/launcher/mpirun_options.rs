//! Accepts long options with one dash, such as `-np` and `-hostfile`, as `mpirun` does.

use std::ffi::OsString;

/// Adds the second dash to the options of `command` in `arguments`, which follow its name. The
/// program's own arguments are left alone.
pub fn add_missing_dashes(command: &clap::Command, arguments: &mut [OsString]) {
    let mut arguments = arguments.iter_mut();
    while let Some(argument) = arguments.next() {
        let Some(text) = argument.to_str().filter(|text| text.starts_with('-') && *text != "--")
        else {
            return;
        };
        let name = text.trim_start_matches('-');
        let (name, has_value) =
            name.split_once('=').map_or((name, false), |(name, _)| (name, true));
        let has_long_name = |option: &&clap::Arg| {
            option
                .get_long()
                .into_iter()
                .chain(option.get_all_aliases().unwrap_or_default())
                .any(|long| long == name)
        };
        let has_short_name =
            |option: &&clap::Arg| option.get_short().is_some_and(|short| name.chars().eq([short]));
        let long_option = command.get_arguments().find(has_long_name);
        let option = long_option.or_else(|| command.get_arguments().find(has_short_name));
        if long_option.is_some() && !text.starts_with("--") {
            *argument = format!("-{text}").into();
        }
        if !has_value && option.is_some_and(|option| option.get_action().takes_values()) {
            arguments.next();
        }
    }
}
