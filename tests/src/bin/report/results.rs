//! Parses the recorded results, and computes medians and the ratios between candidates.
//!
//! A line has these tab-separated fields: the row's index, title and target; the candidate's role
//! and name; the round; the point, which is a size or a count; and a value and its unit, or else
//! the reason that the run failed.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, bail};

pub struct Row {
    pub title: String,
    pub target: Target,
    /// Trunkline comes first.
    pub candidates: Vec<Candidate>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Target {
    /// `-`
    None,
    /// `2x`: better than the best peer by this factor.
    Ratio(f64),
    /// `2x/0.95x`: a series. The ratios of all such rows of a section have this geometric mean, and
    /// this worst case.
    Set { mean: f64, worst: f64 },
    /// `<=5`, in the figure's unit.
    AtMost(f64),
    /// `+4`: at most this much above the best peer, in the figure's unit.
    Excess(f64),
    /// `sizes`: the points are bytes. Time grows with them, and no faster.
    Sizes,
    /// `n^1`: the cost grows no faster than this power of the points.
    Power(i32),
}

impl Target {
    pub fn is_series(self) -> bool {
        matches!(self, Self::Sizes | Self::Power(_) | Self::Set { .. })
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Trunkline,
    Peer,
    Limit,
}

pub struct Candidate {
    pub name: String,
    pub role: Role,
    samples: Vec<Sample>,
    /// The point and the reason of each failed run.
    pub failures: Vec<(u64, String)>,
}

struct Sample {
    round: u32,
    point: u64,
    value: f64,
    unit: String,
}

impl Sample {
    /// Lower is better. A rate becomes microseconds per message, so that all sizes compare.
    fn compute_cost(&self) -> f64 {
        match self.unit.as_str() {
            "Mmsg/s" => 1.0 / self.value,
            "GB/s" => self.point.max(1) as f64 / 1e3 / self.value,
            _ => self.value,
        }
    }
}

impl Candidate {
    fn get_samples(&self, point: u64) -> impl Iterator<Item = &Sample> {
        self.samples.iter().filter(move |sample| sample.point == point)
    }

    /// The median, and its unit.
    pub fn get_median(&self, point: u64) -> Option<(f64, &str)> {
        Some((
            compute_median(self.get_samples(point).map(|sample| sample.value))?,
            &self.get_samples(point).next()?.unit,
        ))
    }

    pub fn compute_cost(&self, point: u64) -> Option<f64> {
        compute_median(self.get_samples(point).map(Sample::compute_cost))
    }

    /// For each round, `other`'s cost at `other_point` divided by this candidate's at `point`. Runs
    /// of one round are adjacent in time, so they see the same machine state. If `other` skipped a
    /// round, its overall median is used.
    pub fn compute_ratios(&self, point: u64, other: &Self, other_point: u64) -> Vec<f64> {
        let get_round_cost = |candidate: &Self, point, round| {
            compute_median(
                candidate
                    .get_samples(point)
                    .filter(|sample| sample.round == round)
                    .map(Sample::compute_cost),
            )
        };
        let ratio = |round| {
            let other_cost = get_round_cost(other, other_point, round)
                .or_else(|| other.compute_cost(other_point))?;
            Some(other_cost / get_round_cost(self, point, round)?)
        };
        let rounds: BTreeSet<_> = self.get_samples(point).map(|sample| sample.round).collect();
        rounds.into_iter().filter_map(ratio).collect()
    }
}

impl Row {
    pub fn get_trunkline(&self) -> &Candidate {
        &self.candidates[0]
    }

    /// The points at which any candidate has a sample.
    pub fn collect_points(&self) -> BTreeSet<u64> {
        self.candidates
            .iter()
            .flat_map(|candidate| &candidate.samples)
            .map(|sample| sample.point)
            .collect()
    }

    /// The best candidate in `role`, and the ratio of its cost to Trunkline's.
    pub fn find_best(&self, role: Role, point: u64) -> Option<(&Candidate, f64)> {
        let other_candidates = self.candidates.iter().filter(|other| other.role == role);
        let ratios = other_candidates.filter_map(|other| {
            Some((other, compute_median(self.get_trunkline().compute_ratios(point, other, point))?))
        });
        ratios.min_by(|a, b| a.1.total_cmp(&b.1))
    }
}

fn compute_median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let upper_median = *values.get(values.len() / 2)?;
    Some(upper_median.midpoint(values[(values.len() - 1) / 2]))
}

pub fn parse_rows(text: &str) -> anyhow::Result<Vec<Row>> {
    let mut rows = BTreeMap::new();
    for (line, number) in text.lines().zip(1..) {
        parse_line(&mut rows, line).with_context(|| format!("line {number} is {line:?}"))?;
    }
    Ok(rows.into_values().collect())
}

fn parse_line(rows: &mut BTreeMap<(u32, String), Row>, line: &str) -> anyhow::Result<()> {
    let fields: Vec<_> = line.split('\t').collect();
    let [index, title, target, role, name, round, point, ref outcome @ ..] = fields[..] else {
        bail!("expected at least 8 fields, found {}", fields.len());
    };
    let target = parse_target(target)?;
    // Other rows have one figure for each run, whatever size it names.
    let point = if target.is_series() { point.parse()? } else { 0 };
    let role = match role {
        "ours" => Role::Trunkline,
        "peer" => Role::Peer,
        "limit" => Role::Limit,
        _ => bail!("{role:?} is not a role"),
    };
    let new_row = || Row { title: title.into(), target, candidates: Vec::new() };
    let candidates =
        &mut rows.entry((index.parse()?, title.into())).or_insert_with(new_row).candidates;
    let index =
        candidates.iter().position(|candidate| candidate.name == name).unwrap_or_else(|| {
            candidates.push(Candidate {
                name: name.into(),
                role,
                samples: vec![],
                failures: vec![],
            });
            candidates.len() - 1
        });
    let Candidate { samples, failures, .. } = &mut candidates[index];
    match *outcome {
        [failure] => failures.push((point, failure.into())),
        [value, unit] => samples.push(Sample {
            round: round.parse()?,
            point,
            value: value.parse()?,
            unit: unit.into(),
        }),
        _ => bail!("expected a value and its unit, or a failure reason, found {outcome:?}"),
    }
    Ok(())
}

fn parse_target(text: &str) -> anyhow::Result<Target> {
    Ok(if let Some((mean, worst)) = text.strip_suffix('x').and_then(|text| text.split_once("x/")) {
        Target::Set { mean: mean.parse()?, worst: worst.parse()? }
    } else if let Some(ratio) = text.strip_suffix('x') {
        Target::Ratio(ratio.parse()?)
    } else if let Some(maximum) = text.strip_prefix("<=") {
        Target::AtMost(maximum.parse()?)
    } else if let Some(margin) = text.strip_prefix('+') {
        Target::Excess(margin.parse()?)
    } else if let Some(power) = text.strip_prefix("n^") {
        Target::Power(power.parse()?)
    } else {
        match text {
            "-" => Target::None,
            "sizes" => Target::Sizes,
            _ => bail!("{text:?} is not a target"),
        }
    })
}

/// Parses rows from comma-separated lines.
#[cfg(test)]
pub fn parse_example(lines: &[&str]) -> Vec<Row> {
    parse_rows(&lines.join("\n").replace(',', "\t")).unwrap()
}
