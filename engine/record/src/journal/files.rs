//! The files of one series: opening them, and keeping them within their limit and the disk's.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::Place;
use crate::block::{self, PREAMBLE};
use crate::{Losses, Source, series};

/// The limit is spread over so many files, of which the oldest makes room.
const PARTS: u64 = 8;
/// Records stop growing when the disk has only this much free, or a tenth of its size.
const RESERVE: u64 = 256 << 20;
/// Even then this much is kept, as the evidence of a hang.
const LEAST: u64 = 256 << 10;

struct Part {
    path: PathBuf,
    bytes: u64,
    operations: u64,
}

pub(super) struct Files {
    pub place: Place,
    /// The directory that worked.
    pub directory: Option<PathBuf>,
    parts: VecDeque<Part>,
    /// The last of the parts, while it takes more.
    current: Option<File>,
    /// How much the newest part held once it had said again what stands.
    opening_bytes: u64,
    limit: u64,
    pub trimmed_operations: u64,
}

impl Files {
    pub fn new(place: Place) -> Self {
        let limit = place.limit;
        Self {
            place,
            directory: None,
            parts: VecDeque::new(),
            current: None,
            opening_bytes: 0,
            limit,
            trimmed_operations: 0,
        }
    }

    fn held(&self) -> u64 {
        self.parts.iter().map(|part| part.bytes).sum()
    }

    /// Whether the next block belongs in a new file.
    pub fn needs_part(&self) -> bool {
        let is_full = |part: &Part| part.bytes >= (self.limit / PARTS).max(2 * self.opening_bytes);
        self.current.is_none() || self.parts.back().is_some_and(is_full)
    }

    /// Starts the next file with `first`, a block that holds the source.
    pub fn begin_part(&mut self, source: &Source, first: &[u8]) -> io::Result<()> {
        let bytes = [&block::opening(), first].concat();
        let mut failure = io::ErrorKind::NotFound.into();
        for directory in self.directory.clone().map_or_else(|| self.place.directories.clone(), |it| vec![it])
        {
            let (path, is_new) = (directory.join(series::file_name(source)), !directory.exists());
            match create(&directory, &path, &bytes) {
                Ok(file) => {
                    if self.directory.replace(directory.clone()).is_none() {
                        self.announce(source, &directory, is_new);
                    }
                    self.parts.push_back(Part { path, bytes: bytes.len() as u64, operations: 0 });
                    self.current = Some(file);
                    self.look_at_disk();
                    return Ok(());
                }
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    fn announce(&self, source: &Source, directory: &Path, is_new: bool) {
        let line = format!("the {} plugin writes records to {}", source.plugin, directory.display());
        log::info!("{line}");
        // NCCL's log is off by default. Whoever makes the job's directory speaks for all.
        if is_new && !self.place.is_named {
            let _ =
                writeln!(io::stderr(), "Braid: this job's records go to {} (BRAID_DIR)", directory.display());
        }
    }

    pub fn end_opening(&mut self) {
        self.opening_bytes = self.parts.back().map_or(0, |part| part.bytes);
    }

    /// Adds a whole block, or none of it.
    pub fn append(&mut self, bytes: &[u8], operations: u64) -> io::Result<()> {
        while self.parts.len() > 1 && self.held() + bytes.len() as u64 > self.limit {
            self.remove_oldest();
        }
        let (Some(file), Some(part)) = (&self.current, self.parts.back_mut()) else {
            return Err(io::ErrorKind::NotFound.into());
        };
        file.write_all_at(bytes, part.bytes).inspect_err(|_| _ = file.set_len(part.bytes))?;
        part.bytes += bytes.len() as u64;
        part.operations += operations;
        Ok(())
    }

    fn remove_oldest(&mut self) {
        if let Some(part) = self.parts.pop_front() {
            let _ = fs::remove_file(part.path);
            self.trimmed_operations += part.operations;
        }
    }

    pub fn rewrite_status(&self, losses: &Losses) {
        if let Some(file) = &self.current {
            let _ = file.write_all_at(&block::status(Some(losses)), PREAMBLE as u64);
        }
    }

    /// Lowers the limit as the disk fills, and notices if the file was removed.
    pub fn look_at_disk(&mut self) {
        let Some(file) = &self.current else { return };
        if let Some(disk) = rustix::fs::fstatvfs(file).ok().filter(|disk| disk.f_blocks > 0) {
            let [size, free] =
                [disk.f_blocks, disk.f_bavail].map(|blocks| blocks.saturating_mul(disk.f_frsize));
            let room = self.held().saturating_add(free).saturating_sub(RESERVE.min(size / 10));
            self.limit = room.max(LEAST).min(self.place.limit);
        }
        if file.metadata().is_ok_and(|file| file.nlink() == 0) {
            self.current = None;
            self.trimmed_operations += self.parts.drain(..).map(|part| part.operations).sum::<u64>();
        }
    }

    /// Whether the disk, and not the user's limit, is what makes old records go.
    pub fn is_squeezed(&self) -> bool {
        self.limit < self.place.limit && self.trimmed_operations > 0
    }
}

fn create(directory: &Path, path: &Path, bytes: &[u8]) -> io::Result<File> {
    fs::create_dir_all(directory)?;
    let mut file = File::create_new(path)?;
    file.write_all(bytes).inspect_err(|_| _ = fs::remove_file(path))?;
    Ok(file)
}
