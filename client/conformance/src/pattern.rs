//! Test payloads that depend on a seed and on each byte's offset, so that lost, stale or misplaced
//! bytes are detected.

fn generate_word(seed: u64, index: usize) -> [u8; 8] {
    let hash =
        (seed.rotate_left(40) ^ index as u64).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (hash ^ hash >> 29).to_le_bytes()
}

/// Fills `bytes` with the pattern for `seed`.
pub fn fill(bytes: &mut [u8], seed: u64) {
    let (words, remainder) = bytes.as_chunks_mut();
    remainder.copy_from_slice(&generate_word(seed, words.len())[..remainder.len()]);
    words.iter_mut().enumerate().for_each(|(index, chunk)| *chunk = generate_word(seed, index));
}

/// `len` bytes of the pattern for `seed`.
pub fn generate(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fill(&mut bytes, seed);
    bytes
}

/// Panics unless `bytes` are the start of the pattern for `seed`.
#[track_caller]
pub fn assert_matches(bytes: &[u8], seed: u64) {
    let (words, remainder) = bytes.as_chunks();
    let mismatch_index =
        words.iter().enumerate().position(|(index, chunk)| *chunk != generate_word(seed, index));
    let mismatch_index = mismatch_index
        .or((!generate_word(seed, words.len()).starts_with(remainder)).then_some(words.len()));
    assert_eq!(
        mismatch_index.map(|index| index * 8),
        None,
        "offset of the first mismatch, in {} bytes with seed {seed}",
        bytes.len()
    );
}
