//! A guess at a text's entry from its address, which saves hashing a name that keeps coming from one
//! place. The caller checks the guess.

const GUESSES: usize = 256;

#[derive(Debug)]
pub struct Recent(Box<[u32; GUESSES]>);

impl Default for Recent {
    fn default() -> Self {
        Self(Box::new([0; GUESSES]))
    }
}

impl Recent {
    #[inline]
    pub fn guess(&mut self, text: &str) -> &mut u32 {
        let address = text.as_ptr().addr();
        &mut self.0[(address ^ address >> 4 ^ address >> 12) % GUESSES]
    }
}
