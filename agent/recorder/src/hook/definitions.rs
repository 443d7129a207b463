//! A thread's cache of the names that a source's definitions stand for.

use std::hint::select_unpredictable;

use crate::ring::names::NameId;

/// With one entry at each place, two common operators would often keep displacing each other.
const PAIRS: usize = 256;

/// Something of the source's that always means the same name.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Definition {
    pub address: usize,
    /// It changes before an address is used again.
    pub epoch: u32,
}

/// The newer is first.
#[derive(Clone, Copy, Default)]
#[repr(align(32))]
struct Pair {
    addresses: [usize; 2],
    names: [Option<NameId>; 2],
    epoch: u32,
}

#[derive(Default)]
pub(super) struct DefinedNames(Option<Box<[Pair; PAIRS]>>);

#[inline(always)]
fn place_of(address: usize) -> usize {
    address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - PAIRS.ilog2())
}

impl DefinedNames {
    #[inline(always)]
    pub fn get(&self, Definition { address, epoch }: Definition) -> Option<NameId> {
        let pair = &self.0.as_ref()?[place_of(address)];
        let at = select_unpredictable(pair.addresses[0] == address, 0, 1);
        pair.names[at].filter(|_| pair.addresses[at] == address && pair.epoch == epoch)
    }

    pub fn insert(&mut self, definition: Definition, name: NameId) {
        if self.get(definition).is_none() {
            let Definition { address, epoch } = definition;
            let pair = &mut self.0.get_or_insert_with(|| Box::new([Pair::default(); _]))[place_of(address)];
            let kept = pair.names[0].filter(|_| pair.epoch == epoch);
            *pair = Pair { addresses: [address, pair.addresses[0]], names: [Some(name), kept], epoch };
        }
    }
}

#[test]
fn a_name_is_given_back_only_for_its_own_address_and_epoch() {
    let (mut names, mut random) = (DefinedNames::default(), fastrand::Rng::with_seed(1));
    let name_of = |Definition { address, epoch }| NameId::new(1 + address as u32 + (epoch << 20)).unwrap();
    let mut found = 0;
    for turn in 0..40_000 {
        let definition = Definition { address: 16 * random.usize(..3 * PAIRS), epoch: turn / 10_000 };
        found += names.get(definition).inspect(|&name| assert_eq!(name, name_of(definition))).iter().len();
        names.insert(definition, name_of(definition));
        assert_eq!(names.get(definition), Some(name_of(definition)));
    }
    assert!(found > 20_000, "{found}");
}
