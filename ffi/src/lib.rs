//! Verbs and mlx5.

pub mod generated;
