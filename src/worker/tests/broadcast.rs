//! The broadcast log.

use crate::packet::Offload;
use crate::wire::frame_header;
use crate::worker::tx::broadcast::{BroadcastLog, Cursor, MAX_BYTES};

#[test]
fn a_slow_reader_misses_the_oldest_frames_and_a_quick_one_none() {
    let frame = [&frame_header(60_000, Offload::default())[..], &vec![0; 60_000]].concat();
    let mut log = BroadcastLog::default();
    let [mut quick, mut slow, mut dead, mut outsider] = [Cursor::NO_READER; 4];
    for cursor in [&mut quick, &mut slow, &mut dead] {
        log.add_reader(cursor);
    }
    let read_all = |log: &mut BroadcastLog, cursor: &mut Cursor| {
        let mut read = 0;
        let missed = log.read(cursor, |_| {
            read += 1;
            true
        });
        (read, missed)
    };
    for _ in 0..100 {
        assert!(log.push(&frame) && log.bytes() <= MAX_BYTES);
        assert_eq!(read_all(&mut log, &mut quick), (1, 0));
    }
    assert_eq!(read_all(&mut log, &mut slow), (66, 34));
    assert_eq!(log.bytes(), 66 * frame.len());
    assert_eq!((read_all(&mut log, &mut outsider), log.skip_to_end(&mut outsider)), ((0, 0), 0));
    assert_eq!(log.skip_to_end(&mut dead), 100);
    assert_eq!(log.bytes(), 0);
}
