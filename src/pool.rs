//! Equal buffers carved from one mapping, so that a device needs to register it only once.
#![allow(unsafe_code)]

use std::io;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustix::mm::{self, MapFlags, ProtFlags};

/// The memory behind a set of buffers. It stays mapped while any buffer or registration holds it.
#[derive(Debug)]
pub struct Region {
    start: NonNull<u8>,
    size: usize,
    /// Of each buffer.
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

    /// The first byte, for registration.
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// The size in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Asks for huge pages, of which a device needs fewer translations. Do so before the memory is
    /// registered. A kernel that has none to give uses small ones.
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

/// Sole ownership of one buffer. It dereferences to the bytes in use.
///
/// It cannot be cloned, so giving it back twice does not compile:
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
    // Two words, as it is moved for each packet.
    region: Arc<Region>,
    index: u32,
    len: u32,
}

impl Buffer {
    #[inline]
    fn start(&self) -> *mut u8 {
        self.region.as_ptr().wrapping_add(self.index as usize * self.capacity())
    }

    /// Every byte, in use or not.
    #[inline]
    pub fn whole(&mut self) -> &mut [u8] {
        // SAFETY: the range is mapped and initialised, and no other buffer has this index.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.capacity()) }
    }

    /// Says how many bytes are in use, up to the capacity.
    #[inline]
    pub fn set_len(&mut self, len: usize) {
        self.len = u32::try_from(len).unwrap_or(u32::MAX).min(self.region.capacity);
    }

    /// Adds bytes to those in use. If they do not fit, it is left as it is.
    #[inline]
    pub fn extend(&mut self, bytes: &[u8]) {
        let (start, end) = (self.len(), self.len() + bytes.len());
        if let Some(room) = self.whole().get_mut(start..end) {
            room.copy_from_slice(bytes);
            self.set_len(end);
        }
    }

    /// The most bytes that it can hold.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.region.capacity as usize
    }

    /// The address to give to a device.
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

/// One thread's free buffers. The last one in is the first out, as it is likeliest to be cached.
#[derive(Debug)]
pub struct Pool {
    free: Vec<Buffer>,
    reserve: usize,
}

impl Pool {
    /// A full pool. Its list has room for all of them, so it never allocates again.
    pub fn new(buffers: Vec<Buffer>) -> Self {
        Self { reserve: buffers.len() / 4, free: buffers }
    }

    /// Takes a buffer, if any is free.
    #[inline]
    pub fn take(&mut self) -> Option<Buffer> {
        self.free.pop()
    }

    /// Gives a buffer back.
    #[inline]
    pub fn put(&mut self, buffer: Buffer) {
        self.free.push(buffer);
    }

    /// How many buffers are free.
    #[inline]
    pub fn free(&self) -> usize {
        self.free.len()
    }

    /// Whether only the last eighth of the buffers is free.
    #[inline]
    pub fn is_low(&self) -> bool {
        self.free() <= self.reserve / 2
    }

    /// Whether a ring that holds `held` buffers may take another while `busy` rings hold some.
    ///
    /// Rings share three quarters of the pool, each getting less the more of them are busy. Beyond
    /// that a ring may hold a sixteenth of what is free, so that rings which fill and stall one
    /// after another use up the rest only slowly.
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

    /// What 48 rings take in turn from a pool of `size`, if at most `counted` count as busy.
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
