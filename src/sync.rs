//! The primitives that the rings are built from, or their models under loom.

#[cfg(ibtun_loom)]
pub(crate) use loom::{
    cell::UnsafeCell,
    sync::atomic::{AtomicU64, fence},
};
#[cfg(not(ibtun_loom))]
pub(crate) use std::sync::atomic::{AtomicU64, fence};

/// [`std::cell::UnsafeCell`] with loom's interface.
#[cfg(not(ibtun_loom))]
pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

#[cfg(not(ibtun_loom))]
impl<T> UnsafeCell<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(value.into())
    }

    pub(crate) fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
        access(self.0.get())
    }
}
