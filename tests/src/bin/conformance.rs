//! `conformance [--light] [CASE...]`: one rank of the conformance suite.

fn main() -> anyhow::Result<()> {
    trunkline_conformance::run_suite(std::env::args().skip(1))
}
