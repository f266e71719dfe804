//! Buffers of equal size in one memory mapping, so that an RDMA device needs only one registration.
//!
//! [`Region::carve`] creates the mapping and its buffers. A [`Buffer`] is the only handle to its
//! bytes. A [`Pool`] holds one thread's free buffers, and decides how many of them a ring may take.
#![allow(unsafe_code)]

use std::io;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustix::mm::{self, MapFlags, ProtFlags};

/// The memory mapping behind a set of buffers. It stays mapped while any buffer or other `Arc`
/// refers to it.
#[derive(Debug)]
pub struct Region {
    start: NonNull<u8>,
    size: usize,
    /// The size of each buffer.
    capacity: u32,
}

// SAFETY: a region gives no access to its bytes; only the buffers do, each to its own part.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    /// Maps zeroed memory and divides it into `count` buffers of `capacity` bytes.
    pub fn carve(count: usize, capacity: usize) -> io::Result<(Arc<Self>, Vec<Buffer>)> {
        let size = count.checked_mul(capacity).ok_or(io::ErrorKind::OutOfMemory)?;
        let narrow = |n| u32::try_from(n).map_err(|_| io::ErrorKind::OutOfMemory);
        let (count, capacity) = (narrow(count)?, narrow(capacity)?);
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing mapping is replaced.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), size, access, MapFlags::PRIVATE) }?;
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        let region = Arc::new(Self { start, size, capacity });
        let buffers = (0..count).map(|index| Buffer { region: Arc::clone(&region), index, len: 0 });
        let buffers = buffers.collect();
        Ok((region, buffers))
    }

    /// The address of the first byte, for registering the region with a device.
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Asks the kernel for huge pages, so that a device needs fewer address translations. Call this
    /// before registering the memory. If no huge pages are available, the kernel uses normal pages.
    pub fn prefer_huge_pages(&self) {
        // SAFETY: this is the mapping made in `carve`, and the advice changes none of its bytes.
        let _ = unsafe { mm::madvise(self.as_ptr().cast(), self.size, mm::Advice::LinuxHugepage) };
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: this is the mapping made in `carve`, and each buffer held a reference to it.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.size) };
    }
}

/// Exclusive ownership of one buffer in a [`Region`]. It dereferences to the bytes in use.
///
/// A buffer cannot be cloned, so returning it to a pool twice does not compile:
///
/// ```compile_fail,E0382
/// # use ibtun::pool::{Pool, Region};
/// let mut pool = Pool::new(Region::carve(1, 64).unwrap().1);
/// let buffer = pool.take().unwrap();
/// pool.put(buffer);
/// pool.put(buffer);
/// ```
#[derive(Debug)]
pub struct Buffer {
    // The struct is kept to two machine words, because it is moved for each packet.
    region: Arc<Region>,
    index: u32,
    len: u32,
}

impl Buffer {
    #[inline]
    fn start(&self) -> *mut u8 {
        self.region.as_ptr().wrapping_add(self.index as usize * self.capacity())
    }

    /// All bytes up to the capacity, whether or not they are in use.
    #[inline]
    pub fn whole(&mut self) -> &mut [u8] {
        // SAFETY: the range is mapped and initialised, and no other buffer has this index.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.capacity()) }
    }

    /// Sets how many bytes are in use. A larger value is reduced to the capacity.
    #[inline]
    pub fn set_len(&mut self, len: usize) {
        self.len = u32::try_from(len).unwrap_or(u32::MAX).min(self.region.capacity);
    }

    /// Appends bytes to those in use. If they do not all fit, the buffer is left unchanged.
    #[inline]
    pub fn extend(&mut self, bytes: &[u8]) {
        let (start, end) = (self.len(), self.len() + bytes.len());
        if let Some(room) = self.whole().get_mut(start..end) {
            room.copy_from_slice(bytes);
            self.set_len(end);
        }
    }

    /// The most bytes that the buffer can hold.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.region.capacity as usize
    }

    /// The address of the first byte, for a scatter/gather entry.
    #[inline]
    pub fn address(&self) -> u64 {
        self.start() as u64
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: as in `whole`, and `len` never exceeds the capacity.
        unsafe { std::slice::from_raw_parts(self.start(), self.len as usize) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len as usize) }
    }
}

/// One thread's free buffers. The buffer that was returned last is taken first, because it is the
/// most likely to be in the CPU's cache.
#[derive(Debug)]
pub struct Pool {
    free: Vec<Buffer>,
    reserve: usize,
}

impl Pool {
    /// Creates a pool in which all of these buffers are free. Taking and returning them never
    /// allocates.
    pub fn new(buffers: Vec<Buffer>) -> Self {
        Self { reserve: buffers.len() / 4, free: buffers }
    }

    /// Takes a buffer, if any is free.
    #[inline]
    pub fn take(&mut self) -> Option<Buffer> {
        self.free.pop()
    }

    /// Returns a buffer to the pool.
    #[inline]
    pub fn put(&mut self, buffer: Buffer) {
        self.free.push(buffer);
    }

    /// How many buffers are free.
    #[inline]
    pub fn free(&self) -> usize {
        self.free.len()
    }

    /// Whether at most an eighth of the buffers is free.
    #[inline]
    pub fn is_low(&self) -> bool {
        self.free() <= self.reserve / 2
    }

    /// The quota rule: whether a ring that holds `held` buffers may take another, while `busy`
    /// rings in total hold some.
    ///
    /// The busy rings divide three quarters of the pool, so each gets less as more of them are
    /// busy. Beyond that quota, a ring may hold a sixteenth of the free buffers. Rings that fill up
    /// and stall one after another therefore use up the rest only slowly.
    #[inline]
    pub fn can_spare(&self, held: usize, busy: usize) -> bool {
        held * 16 < self.free() || held * busy.saturating_sub(1) + self.reserve < self.free()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_do_not_overlap_and_outlive_the_region_handle() {
        let (region, mut buffers) = Region::carve(3, 100).unwrap();
        drop(region);
        for (fill, buffer) in (1..).zip(&mut buffers) {
            buffer.whole().fill(fill);
            buffer.set_len(usize::MAX);
        }
        for (fill, buffer) in (1..).zip(&buffers) {
            assert_eq!(**buffer, [fill; 100]);
        }
    }

    /// How many buffers each of 48 rings takes in turn from a pool of `size`, if at most `counted`
    /// rings count as busy.
    fn shares(size: usize, counted: usize) -> Vec<usize> {
        let mut pool = Pool::new(Region::carve(size, 1).unwrap().1);
        let fill = |busy| {
            (0..128).take_while(|&held| pool.can_spare(held, busy) && pool.take().is_some()).count()
        };
        (1..=48).map(|nth| nth.min(counted)).map(fill).collect()
    }

    #[test]
    fn rings_that_fill_and_stall_in_turn_leave_a_share_for_the_next() {
        let shares = shares(256, 48);
        assert_eq!(shares[..3], [128, 32, 11]);
        assert!(shares[16] >= 2 && shares[40] >= 1, "{shares:?}");
    }

    #[test]
    fn the_default_pool_lasts_for_38_rings_if_those_that_stalled_count_as_one() {
        let shares = shares(240, 2);
        assert_eq!(shares[..4], [128, 26, 13, 7]);
        assert_eq!(shares.iter().position(|&share| share == 0), Some(38), "{shares:?}");
    }
}
