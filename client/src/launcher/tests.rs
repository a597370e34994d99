//! Each launcher's variables, as it sets them.

use super::*;

const SRUN: &str = "SLURM_JOB_ID=77 SLURM_STEP_ID=2 SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 \
    SLURM_NTASKS=64 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=n[08-09] SLURM_NODELIST=n[01-16]";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 \
    OMPI_COMM_WORLD_LOCAL_SIZE=4 PMIX_NAMESPACE=prterun-head-30@1";
const MPICH: &str = "PMI_RANK=2 PMI_SIZE=3 MPI_LOCALNRANKS=3 PMI_FD=9";
const TORCHRUN: &str = "TORCHELASTIC_RUN_ID=none RANK=3 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 \
    MASTER_ADDR=fd00::1 MASTER_PORT=29500";
const PYTORCH: &str = "RANK=9 WORLD_SIZE=16 MASTER_ADDR=head MASTER_PORT=29500";
const PRTERUN: &str = "PMIX_RANK=0 PMIX_NAMESPACE=prterun-head-30@1 PRTE_LAUNCHED=1";
const ONE_TASK: &str = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_STEP_NUM_NODES=1";
const RUN_VARIABLES: &str = "TRUNKLINE_JOB=run TRUNKLINE_RANK=0 TRUNKLINE_SIZE=1";

/// Builds a variable lookup from `assignments`, in which later ones take precedence.
fn build_lookup(assignments: &[&str]) -> impl Fn(&str) -> Option<String> + use<> {
    let text = assignments.join(" ");
    move |name| {
        let mut pairs = text.split_whitespace().rev().filter_map(|pair| pair.split_once('='));
        pairs.find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
    }
}

fn read_placement(assignments: &[&str]) -> Result<Placement, LaunchError> {
    Placement::read(Variables(&build_lookup(assignments)), |descriptor| {
        Some(format!("kvs{descriptor}"))
    })
}

fn format_placement(assignments: &[&str]) -> String {
    let Placement { job, rank, size, root, .. } = read_placement(assignments).unwrap();
    format!("{job} {rank}/{size} @{root}")
}

/// What `trunkline run` adds to the environment `outer_launchers`, which has one launcher.
fn mark_as_outer(outer_launchers: &str) -> String {
    let (name, value) = mark_outer_launchers(build_lookup(&[outer_launchers]));
    format!("{name}={value}")
}

#[test]
fn each_launcher_yields_a_placement() {
    assert_eq!(format_placement(&[SRUN]), "slurm-77.2.0 5/8 @n08");
    assert_eq!(format_placement(&[SRUN, "SLURM_RESTART_COUNT=1"]), "slurm-77.2.1 5/8 @n08");
    assert_eq!(format_placement(&[OPEN_MPI]), "ompi-prterun-head-30@1 1/4 @");
    assert_eq!(format_placement(&[MPICH]), "kvs9 2/3 @");
    assert_eq!(format_placement(&[TORCHRUN]), "torch-29500 3/4 @[fd00::1]");
    assert_eq!(format_placement(&[RUN_VARIABLES, "TRUNKLINE_ROOT=a:1"]), "run 0/1 @a:1");
    assert_eq!(format_placement(&[SRUN, "TRUNKLINE_JOB=mine TRUNKLINE_ROOT=b"]), "mine 5/8 @b");
    assert!(read_placement(&[SRUN, "TRUNKLINE_PRECONNECT=1"]).unwrap().preconnect);
}

#[test]
fn innermost_launcher_takes_precedence() {
    assert_eq!(format_placement(&[SRUN, OPEN_MPI]), format_placement(&[OPEN_MPI]));
    assert_eq!(format_placement(&[SRUN, MPICH]), format_placement(&[MPICH]));
    assert_eq!(format_placement(&[SRUN, OPEN_MPI, TORCHRUN]), format_placement(&[TORCHRUN]));
    assert_eq!(
        format_placement(&[SRUN, &mark_as_outer(SRUN), RUN_VARIABLES]),
        format_placement(&[RUN_VARIABLES])
    );
    assert_eq!(format_placement(&[RUN_VARIABLES, MPICH]), "run/kvs9 2/3 @");
    assert_eq!(
        format_placement(&[SRUN, "PMI_RANK=5 PMI_SIZE=8 PMI_FD=4"]),
        format_placement(&[SRUN])
    );
}

#[test]
fn process_without_launcher_is_single_rank_job() {
    let batch_script = "SLURM_JOB_ID=77 SLURM_PROCID=0 SLURM_NTASKS=64";
    for assignments in [&[][..], &[batch_script], &[batch_script, "SLURM_STEP_ID=4294967290"]] {
        let (first, second) =
            (read_placement(assignments).unwrap(), read_placement(assignments).unwrap());
        assert_eq!((first.rank, first.size, &*first.root), (0, 1, ""));
        assert_ne!(first.job, second.job);
    }
}

#[test]
fn error_names_the_variable_to_set() {
    for (assignments, variable) in [
        ([OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_SIZE=2"], "TRUNKLINE_ROOT"),
        ([MPICH, "MPI_LOCALNRANKS=1"], "TRUNKLINE_ROOT"),
        ([MPICH, "PMI_FD="], "TRUNKLINE_JOB"),
        ([TORCHRUN, "MASTER_PORT="], "TRUNKLINE_JOB"),
        (["TRUNKLINE_RANK=0", "TRUNKLINE_SIZE=2"], "TRUNKLINE_JOB"),
        ([RUN_VARIABLES, "TRUNKLINE_RANK=1"], "TRUNKLINE_RANK"),
        ([RUN_VARIABLES, "TRUNKLINE_RANK="], "TRUNKLINE_RANK"),
        ([RUN_VARIABLES, "TRUNKLINE_SIZE=0"], "TRUNKLINE_SIZE"),
        ([RUN_VARIABLES, "TRUNKLINE_PRECONNECT=maybe"], "TRUNKLINE_PRECONNECT"),
        ([SRUN, "SLURM_STEP_NODELIST=n[9-8]"], "SLURM_STEP_NODELIST"),
    ] {
        let error = read_placement(&assignments).unwrap_err().to_string();
        assert!(error.contains(variable), "{error}");
    }
}

#[test]
fn job_labels_differ_between_launches() {
    let label = |assignments: &[&str], server: u16| {
        resolve_job_name(Variables(&build_lookup(assignments)), |_| Some(format!("port{server}")))
            .unwrap()
    };
    assert_eq!(label(&[MPICH], 10), label(&[MPICH, "PMI_RANK=0 PMI_FD=12"], 10));
    assert_ne!(label(&[SRUN, MPICH], 10), label(&[SRUN, MPICH], 11));
    assert_ne!(label(&[RUN_VARIABLES, MPICH], 10), label(&[RUN_VARIABLES, MPICH], 11));
    assert_ne!(
        label(&[RUN_VARIABLES, OPEN_MPI], 0),
        label(&[RUN_VARIABLES, OPEN_MPI, "PMIX_NAMESPACE=other"], 0)
    );
    let key = |key| format!("OMPI_MCA_orte_precondition_transports={key}");
    assert_ne!(label(&[OPEN_MPI, &key("05c4ddbc")], 0), label(&[OPEN_MPI, &key("c177c8c5")], 0));
}

#[test]
fn parallel_launcher_inside_a_single_task_gives_one_job() {
    assert_eq!(format_placement(&[SRUN, ONE_TASK, PYTORCH]), "torch-29500 9/16 @head");
    assert_eq!(format_placement(&[SRUN, PYTORCH]), format_placement(&[PYTORCH]));
    assert_eq!(
        format_placement(&[SRUN, PYTORCH, "RANK=0 WORLD_SIZE=8"]),
        format_placement(&[SRUN])
    );
    assert_eq!(format_placement(&[RUN_VARIABLES, SRUN]), "run/slurm-77.2.0 5/8 @n08");
    let outer_step = format!("{SRUN} SLURM_STEP_ID=1");
    assert_eq!(
        format_placement(&[&mark_as_outer(&outer_step), RUN_VARIABLES, SRUN]),
        format_placement(&[RUN_VARIABLES, SRUN])
    );
    assert_eq!(
        format_placement(&[SRUN, "PMIX_RANK=5 PMIX_NAMESPACE=slurm.pmix.77.2"]),
        format_placement(&[SRUN])
    );
    assert_eq!(format_placement(&[OPEN_MPI, "PMIX_RANK=1"]), format_placement(&[OPEN_MPI]));
}

#[test]
fn single_rank_launcher_never_overrides_parallel_launcher() {
    let single_rank_launchers = [
        String::new(),
        RUN_VARIABLES.into(),
        format!("{SRUN} {ONE_TASK}"),
        format!("{OPEN_MPI} OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1"),
        format!("{MPICH} PMI_RANK=0 PMI_SIZE=1 MPI_LOCALNRANKS=1"),
        format!("{TORCHRUN} RANK=0 WORLD_SIZE=1"),
        format!("{PYTORCH} RANK=0 WORLD_SIZE=1"),
    ];
    for parallel_launcher in [
        SRUN,
        OPEN_MPI,
        MPICH,
        TORCHRUN,
        PYTORCH,
        "RANK=0 WORLD_SIZE=2",
        "LOCAL_RANK=0 WORLD_SIZE=2",
        "TRUNKLINE_JOB=run TRUNKLINE_RANK=0 TRUNKLINE_SIZE=2",
        "PMI_RANK=0 PMI_SIZE=2 PMI_FD=8",
        "PMI_ID=1 PMI_PORT=head:4000",
        "PMIX_RANK=1 PMIX_NAMESPACE=prterun-head-31@1",
        "FLUX_TASK_RANK=0 FLUX_JOB_SIZE=2",
        "JSM_NAMESPACE_RANK=0 JSM_NAMESPACE_SIZE=2",
        "MPIRUN_RANK=0 MPIRUN_NPROCS=2",
        "HOROVOD_RANK=0 HOROVOD_SIZE=2",
        "PALS_RANKID=1",
    ] {
        for single_rank_launcher in &single_rank_launchers {
            let size = read_placement(&[single_rank_launcher, parallel_launcher])
                .map(|placement| placement.size);
            assert_ne!(size, Ok(1), "{single_rank_launcher} {parallel_launcher}");
        }
    }
}

#[test]
fn rejected_launch_succeeds_with_suggested_variables() {
    let single_rank_launcher = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1";
    let error = read_placement(&[SRUN, OPEN_MPI, single_rank_launcher]).unwrap_err().to_string();
    assert!(error.contains("slurm (SLURM_STEP_NUM_TASKS=8)"), "{error}");
    assert_eq!(
        format_placement(&[SRUN, OPEN_MPI, single_rank_launcher, "TRUNKLINE_LAUNCHER=slurm"]),
        format_placement(&[SRUN])
    );
    assert!(matches!(read_placement(&[SRUN, ONE_TASK, PRTERUN]), Err(LaunchError::NoSize { .. })));
    assert_eq!(format_placement(&[PRTERUN, RUN_VARIABLES, "TRUNKLINE_SIZE=2"]), "run 0/2 @");
    assert_eq!(read_placement(&[PRTERUN, "TRUNKLINE_LAUNCHER=none"]).unwrap().size, 1);
    assert!(
        read_placement(&["TRUNKLINE_LAUNCHER=srun"]).unwrap_err().to_string().contains("slurm")
    );
}

#[test]
fn torch_job_name_has_the_host_only_if_that_is_not_the_root() {
    assert_eq!(format_placement(&[PYTORCH, "MASTER_ADDR=10.0.0.1"]), "torch-29500 9/16 @10.0.0.1");
    assert_eq!(format_placement(&[PYTORCH, "TRUNKLINE_ROOT=a"]), "torch-head:29500 9/16 @a");
    assert_eq!(format_placement(&[PYTORCH, "LOCAL_WORLD_SIZE=16"]), "torch-head:29500 9/16 @");
}

/// The job size in a task with `task_variables`, whose descendant has added `added_variables`.
fn read_size_in_task(task: SlurmTask, task_variables: &str, added_variables: &str) -> u32 {
    let pairs = task_variables.split_whitespace().filter_map(|pair| pair.split_once('='));
    let environment = pairs.map(|(name, value)| (name.into(), value.into())).collect();
    let read_pmi_name = |channel: &str| (channel == "5").then(|| "live".into());
    let lookup = hide_stale_launchers(
        build_lookup(&[task_variables, added_variables]),
        &SlurmTask { environment, ..task },
        read_pmi_name,
    );
    Placement::read(Variables(&lookup), read_pmi_name).unwrap().size
}

fn build_task(command: &str, has_terminal_input: bool) -> SlurmTask {
    let arguments = command.split(' ').map(str::to_owned).collect();
    SlurmTask { arguments, has_terminal_input, ..SlurmTask::default() }
}

#[test]
fn batch_script_ignores_the_launchers_of_its_submitter() {
    let build_script = || build_task("/bin/sh /var/spool/job00078/slurm_script", false);
    for submitter in ["", OPEN_MPI, MPICH, "PMI_RANK=5 PMI_SIZE=8 PMI_FD=4", PRTERUN] {
        let variables = format!("{SRUN} {submitter}");
        assert_eq!(read_size_in_task(build_script(), &variables, ""), 1, "{submitter}");
        let step = build_task("./solver", false);
        assert_eq!(read_size_in_task(step, &variables, ""), 8, "{submitter}");
    }
    assert_eq!(read_size_in_task(build_script(), MPICH, "PMI_FD=5"), 3);
    assert_eq!(read_size_in_task(build_script(), OPEN_MPI, "PMIX_NAMESPACE=other"), 4);
    assert_eq!(read_size_in_task(build_script(), PYTORCH, ""), 16);

    let replaced_script =
        SlurmTask { parent_title: "slurmstepd: [78.batch]".into(), ..SlurmTask::default() };
    assert_eq!(read_size_in_task(replaced_script, SRUN, ""), 1);
    let batch_variables = format!("{SRUN} ENVIRONMENT=BATCH SLURM_NODEID=0 SLURM_GTIDS=0");
    for (task_counts, size) in [("4(x2)", 1), ("1,7", 8)] {
        let variables = format!("{batch_variables} SLURM_STEP_TASKS_PER_NODE={task_counts}");
        assert_eq!(read_size_in_task(SlurmTask::default(), "", &variables), size);
    }
}

#[test]
fn only_an_interactive_shell_hides_its_step() {
    for (command, has_terminal_input, size) in [
        ("/usr/bin/bash", true, 1),
        ("-zsh -i --login", true, 1),
        ("/usr/bin/bash", false, 8),
        ("bash -lc ./solver", true, 8),
        ("bash job.sh", true, 8),
        ("./solver", true, 8),
    ] {
        let task = build_task(command, has_terminal_input);
        assert_eq!(read_size_in_task(task, SRUN, ""), size, "{command}");
    }
}
