//! Gives each text a number.

use std::sync::Arc;

use foldhash::HashMap;

use crate::job::Name;

#[derive(Default)]
pub struct Names {
    texts: Vec<Arc<str>>,
    by_text: HashMap<Arc<str>, Name>,
    /// Within one batch a text has one place, which is quicker to hash than a long name.
    by_place: HashMap<(usize, usize), Name>,
}

impl Names {
    pub fn of(&mut self, text: &str) -> Name {
        if let Some(&name) = self.by_text.get(text) {
            return name;
        }
        let (name, text) = (self.texts.len() as Name, Arc::<str>::from(text));
        self.texts.push(text.clone());
        self.by_text.insert(text, name);
        name
    }

    /// For a text that lies in the batch being read.
    #[inline]
    pub fn in_batch(&mut self, text: &str) -> Name {
        let place = (text.as_ptr().addr(), text.len());
        self.by_place.get(&place).copied().unwrap_or_else(|| {
            let name = self.of(text);
            self.by_place.insert(place, name);
            name
        })
    }

    pub fn begin_batch(&mut self) {
        self.by_place.clear();
    }

    pub fn into_texts(self) -> Vec<Arc<str>> {
        self.texts
    }
}
