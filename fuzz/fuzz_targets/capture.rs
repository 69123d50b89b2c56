//! Any file is refused, or gives packets that are no longer than they say.
#![no_main]

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let _ = shaper::capture::read(file, |packet| {
        let (_, frame, length) = packet.charged()?;
        assert!(frame.len() <= length as usize);
        Ok(())
    });
});
