//! Discovery: finding members and their addresses by datagrams.

mod link_local;
mod member_lists;
mod once_a_second;
mod protocol;
mod resolver;
mod roll_call;
mod roster;
mod sender;
mod tenure;

pub use protocol::{Answer, Discovery, News};
pub use tenure::Tenures;
