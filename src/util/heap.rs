//! Returning free heap memory to the system.
#![allow(unsafe_code)]

/// Gives the heap's free pages back to the system. Otherwise glibc keeps the free pages that lie
/// between pages in use.
pub fn trim() {
    // SAFETY: this function has no preconditions.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}
