//! The lists of `NCCL_IB_HCA` and `NCCL_SOCKET_IFNAME`, which select as they do in NCCL.

/// NCCL reads no more entries than this.
const MAX_ENTRIES: usize = 32;

#[derive(Debug, Default)]
pub(crate) struct NameList {
    excludes: bool,
    exact: bool,
    entries: Vec<Entry>,
}

/// `name[:port[:rail[:plane]]]`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Entry {
    pub name: String,
    port: Option<i16>,
    pub rail: Option<i16>,
    pub plane: Option<i16>,
}

impl NameList {
    pub fn parse(text: &str) -> Self {
        let (excludes, text) = text.strip_prefix('^').map_or((false, text), |rest| (true, rest));
        let (exact, text) = text.strip_prefix('=').map_or((false, text), |rest| (true, rest));
        let entry = |text: &str| {
            let mut fields = text.split(':');
            let name = fields.next().filter(|name| !name.is_empty())?.to_owned();
            let mut number =
                || fields.next().filter(|field| !field.is_empty()).map(atoi).filter(|&it| it != -1);
            Some(Entry { name, port: number(), rail: number(), plane: number() })
        };
        Self { excludes, exact, entries: text.split(',').filter_map(entry).take(MAX_ENTRIES).collect() }
    }

    fn names(&self, entry: &Entry, name: &str) -> bool {
        if self.exact { name == entry.name } else { name.starts_with(&entry.name) }
    }

    /// The entry that selects a name and port, which is an empty one if it is selected by default.
    pub fn select(&self, name: &str, port: Option<u8>) -> Option<Entry> {
        let same_port =
            |entry: &Entry| entry.port.zip(port).is_none_or(|(wanted, port)| wanted == port.into());
        let found = self.entries.iter().find(|entry| self.names(entry, name) && same_port(entry));
        let listed = found.is_some() || self.entries.is_empty();
        (listed != self.excludes).then(|| found.cloned().unwrap_or_default())
    }

    /// Whether any port of a device could be selected.
    pub fn may_select(&self, name: &str) -> bool {
        (1..=u8::MAX).any(|port| self.select(name, Some(port)).is_some())
    }

    /// What is wrong with the entries, given the names that exist. Excluding what is absent is no mistake.
    pub fn complaints(&self, variable: &str, present: &[String]) -> Vec<String> {
        let complaint = |entry: &Entry| {
            let name = &entry.name;
            if name.starts_with(['^', '=']) {
                Some(format!(
                    "{variable}: \"{name}\" matches nothing, as ^ and = count only at the very front"
                ))
            } else if !self.excludes && !present.iter().any(|it| self.names(entry, it)) {
                Some(format!("{variable}: {name:?} matches none of [{}]", present.join(", ")))
            } else {
                None
            }
        };
        self.entries.iter().filter_map(complaint).collect()
    }
}

fn atoi(text: &str) -> i16 {
    let text = text.trim_start();
    let end = text.char_indices().find(|&(at, it)| !(it.is_ascii_digit() || (at == 0 && "+-".contains(it))));
    text[..end.map_or(text.len(), |(at, _)| at)].parse().unwrap_or(0)
}
