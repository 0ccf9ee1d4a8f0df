//! The plain writer: one file, with no limit and no thread.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::block::{self, Block};
use crate::{Nanos, Record, Source, series};

/// Writes records as it is given them, for tools and tests. Dropping it flushes, and ignores any error.
pub struct Writer {
    file: File,
    path: PathBuf,
    block: Block,
    now: Nanos,
}

impl Writer {
    /// Makes a file in `directory`, named for its source.
    pub fn create(directory: &Path, source: &Source) -> io::Result<Self> {
        let path = directory.join(series::file_name(source));
        let mut file = File::create_new(&path)?;
        file.write_all(&block::opening())?;
        let mut writer = Self { file, path, block: Block::default(), now: source.started };
        writer.write(source.clone())?;
        writer.flush()?;
        Ok(writer)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn write(&mut self, record: impl Into<Record>) -> io::Result<()> {
        let record = record.into();
        if let Record::Operation(operation) = &record {
            self.now = operation.enqueued.unwrap_or(self.now);
        }
        self.block.push(&record, self.now);
        if self.block.is_full() { self.flush() } else { Ok(()) }
    }

    /// Ends the block.
    pub fn flush(&mut self) -> io::Result<()> {
        let outcome = if self.block.is_empty() { Ok(()) } else { self.file.write_all(self.block.seal()) };
        self.block.clear();
        outcome
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let _ = self.flush();
    }
}
