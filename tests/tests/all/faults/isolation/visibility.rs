//! The visibility of other users' jobs in metrics, and the scope of `job_weights`.

use trunkline_tests::Cluster;

use super::{OTHER_UID, OWNER_UID, allow_all_users, rerun_as_root, run_as_user};

#[test]
fn job_labels_require_administrator_or_token() {
    if rerun_as_root() {
        return;
    }
    let cluster = Cluster::start(1, &[]);
    allow_all_users(&cluster);
    let node = &cluster.nodes[0];
    let _endpoint = run_as_user(OWNER_UID, || cluster.open_endpoint(0, "confidential"));
    let labels = [("job_name", "confidential"), ("uid", "1001")];
    assert_eq!(node.get_metric("trunkline_job_endpoints", &labels), 1.0);
    run_as_user(OTHER_UID, || {
        let text = node.scrape_metrics();
        assert!(!text.contains("confidential") && !text.contains("uid="), "{text}");
        assert_eq!(node.get_metric("trunkline_job_endpoints", &[]), 1.0);
    });
    let scrape_with_token = |token: &str| {
        run_as_user(OTHER_UID, || {
            node.request_metrics(&format!("Authorization: Bearer {token}\r\n"))
        })
    };
    assert!(scrape_with_token(&node.get_metrics_token()).1.contains("confidential"));
    let (head, body) = scrape_with_token(&"0".repeat(64));
    assert!(head.contains(" 403 ") && !body.contains("confidential"), "{head}");
}

#[test]
fn job_weight_applies_only_to_its_user() {
    if rerun_as_root() {
        return;
    }
    let cluster = Cluster::start(1, &["job_weights={'1001/solver'=5, solver=9}"]);
    allow_all_users(&cluster);
    let jobs =
        [(OWNER_UID, "solver"), (OTHER_UID, "solver"), (OTHER_UID, "1001/solver"), (0, "solver")];
    let _endpoints = jobs.map(|(uid, name)| run_as_user(uid, || cluster.open_endpoint(0, name)));
    let status = cluster.nodes[0].get_status();
    let weights = [0, 1, 2, 3].map(|index| status["jobs"][index]["weight"].as_u64().unwrap());
    assert_eq!(weights, [5, 1, 1, 9]);
    assert!(cluster.nodes[0].read_log().contains(r#"entry "solver" names no user"#));
}
