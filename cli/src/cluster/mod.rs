//! Asks many nodes through this node's service, and combines their answers.
//!
//! | File | Owns |
//! |---|---|
//! | `hosts` | The options that name nodes, and fetching their status |
//! | `jobs` | Finding the parts of a job, and grouping parts into jobs |
//! | `links` | Naming each link that has a problem once, from the reports of its two ends |

pub mod hosts;
pub mod jobs;
pub mod links;
