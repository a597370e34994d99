//! Selects the launcher of a process that has inherited the variables of several.
//!
//! The environment does not record the order in which they were set. A launcher that reports one
//! rank therefore never overrides one that reports several: that case is an error.

use super::LaunchError;
use super::variables::{Launcher, Variables};

/// Set by `trunkline run` to what [`describe_launchers`] returned for the environment that it
/// passed on.
pub(super) const OUTER_LAUNCHERS: &str = "TRUNKLINE_OUTER_LAUNCHERS";

/// Returns the fingerprints of the launchers that are present, separated by spaces.
pub(super) fn describe_launchers(variables: Variables) -> String {
    let present_launchers = Launcher::list_all().filter(|launcher| launcher.is_present(variables));
    let other_launchers = present_launchers.filter(|launcher| *launcher != Launcher::Trunkline);
    other_launchers
        .map(|launcher| launcher.get_fingerprint(variables))
        .collect::<Vec<_>>()
        .join(" ")
}

/// The launcher whose variables give this process its rank.
pub(super) fn choose_launcher(variables: Variables) -> Result<Launcher, LaunchError> {
    if let Some(selected_launcher) = Launcher::read_override(variables)? {
        return Ok(selected_launcher);
    }
    let candidates = list_candidates(variables);
    let Some(&first) = candidates.first() else { return Ok(Launcher::Absent) };
    let is_single = |launcher: Launcher| launcher.get_size(variables) == Some(1);
    match candidates.iter().find(|launcher| !is_single(**launcher)) {
        Some(parallel) if is_single(first) => Err(LaunchError::Ambiguous {
            single: first.describe_size(variables),
            parallel: parallel.describe_size(variables),
        }),
        _ => Ok(first),
    }
}

/// Like [`choose_launcher`], but infallible. It names open jobs, where a wrong guess is harmless.
pub(super) fn guess_launcher(variables: Variables) -> Launcher {
    choose_launcher(variables)
        .unwrap_or_else(|_| list_candidates(variables).first().copied().unwrap_or(Launcher::Absent))
}

/// The launchers that may have placed this process, likeliest first.
fn list_candidates(variables: Variables) -> Vec<Launcher> {
    let outer_launchers = variables.get(OUTER_LAUNCHERS).unwrap_or_default();
    let is_outer = |launcher: Launcher| {
        let fingerprint = launcher.get_fingerprint(variables);
        outer_launchers.split(' ').any(|word| word == fingerprint)
    };
    let present_launchers: Vec<_> = Launcher::list_all()
        .filter(|launcher| launcher.is_present(variables) && !is_outer(*launcher))
        .collect();
    let is_secondary = |launcher: &Launcher| {
        present_launchers.iter().any(|other| launcher.is_provided_by(*other, variables))
    };
    let mut candidates: Vec<_> = present_launchers
        .iter()
        .copied()
        .filter(|detected_launcher| !is_secondary(detected_launcher))
        .collect();
    // One task of these commonly starts the real launcher.
    candidates.sort_by_key(|launcher| {
        matches!(launcher, Launcher::Trunkline | Launcher::Slurm | Launcher::PyTorch)
            && launcher.get_size(variables) == Some(1)
    });
    // So does each task of a step that has one task for each node.
    if let [Launcher::Slurm | Launcher::Trunkline, .., Launcher::PyTorch] = candidates[..]
        && Launcher::PyTorch.get_size(variables) > candidates[0].get_size(variables)
    {
        candidates.rotate_right(1);
    }
    candidates
}
