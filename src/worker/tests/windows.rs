//! The sizes of the connections' own receive queues.

use crate::pool::Region;
use crate::rail::OwnLimits;
use crate::worker::rx::windows::{Demand, Window, Windows};

/// Lets the windows take turns to receive 200 messages each, and returns their sizes.
fn run<const N: usize>(
    pool: &mut Windows,
    windows: &mut [Window; N],
    demands: [Demand; N],
) -> [u16; N] {
    for _ in 0..200 {
        for (window, demand) in windows.iter_mut().zip(demands) {
            while let Some(buffer) = pool.take(window) {
                pool.put(buffer);
            }
            pool.note_message(window, demand);
        }
    }
    windows.each_ref().map(Window::size)
}

#[test]
fn a_window_grows_only_for_a_sender_that_runs_out_and_busy_ones_come_to_equal_shares() {
    use Demand::{Less, More, Same, Steady};
    let limits = OwnLimits { connections: 320, surplus: 112, window: 64 };
    let mut pool = Windows::new(Region::carve(1, 1).unwrap().1, limits);
    let mut windows = [(); 3].map(|()| Window::new());
    assert_eq!(run(&mut pool, &mut windows, [More, Steady, Less]), [64, 2, 2]);
    // The first connection has stopped, with its window full.
    assert_eq!(run(&mut pool, &mut windows, [Same, More, Steady]), [64, 35, 2]);
    let shares = run(&mut pool, &mut windows, [More; 3]);
    assert!(shares.iter().all(|share| (30..=38).contains(share)), "{shares:?}");
    assert_eq!(run(&mut pool, &mut windows, [Less; 3]), [2; 3]);
    assert_eq!(pool.surplus(), 112);
}
