//! Tests that need two guests with cables between them.

pub mod cable;
pub mod two_cables;
