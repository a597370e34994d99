//! The protocol between a launcher and its agents. Both import it, and it imports neither.

pub mod check;
pub mod messages;
