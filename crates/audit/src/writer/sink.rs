//! Where lines go: a stream, or a file that may be rotated.

use std::fmt::Display;
use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

pub(super) struct Sink {
    target: Target,
    /// The last byte written was not a line break.
    mid_line: bool,
    buffer: Vec<u8>,
}

enum Target {
    Stream(Box<dyn Write + Send>),
    File(LogFile),
}

impl Sink {
    /// `io::Stdout` buffers, and so would call a line written before the kernel has it.
    pub(super) fn stdout() -> io::Result<Self> {
        Ok(Self::stream(File::from(
            io::stdout().as_fd().try_clone_to_owned()?,
        )))
    }

    pub(super) fn stream(unbuffered: impl Write + Send + 'static) -> Self {
        Self {
            target: Target::Stream(Box::new(unbuffered)),
            mid_line: false,
            buffer: Vec::new(),
        }
    }

    pub(super) fn file(file: LogFile) -> Self {
        Self {
            mid_line: file.ends_mid_line(),
            target: Target::File(file),
            buffer: Vec::new(),
        }
    }

    /// Appends the line in one write, so that two processes on one file or pipe do not interleave.
    /// What a full disk left of an earlier line is first closed with a line break.
    pub(super) fn append(&mut self, line: impl Display) -> io::Result<()> {
        let out: &mut dyn Write = match &mut self.target {
            Target::Stream(stream) => stream,
            Target::File(log) => {
                if log.follow_rotation()? {
                    self.mid_line = log.ends_mid_line();
                }
                &mut log.file
            }
        };
        self.buffer.clear();
        writeln!(
            self.buffer,
            "{}{line}",
            if self.mid_line { "\n" } else { "" }
        )?;
        let mut rest = self.buffer.as_slice();
        while !rest.is_empty() {
            let error = match out.write(rest) {
                Ok(0) => io::ErrorKind::WriteZero.into(),
                Ok(taken) => {
                    self.mid_line = rest[taken - 1] != b'\n';
                    rest = &rest[taken..];
                    continue;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => error,
            };
            // With only its line break missing the line is readable, so its number is spent.
            return if rest.len() == 1 { Ok(()) } else { Err(error) };
        }
        Ok(())
    }
}

pub(super) struct LogFile {
    path: PathBuf,
    file: File,
    identity: (u64, u64),
}

impl LogFile {
    /// Appending is all that rotation by `copytruncate` needs.
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let file = File::options()
            .append(true)
            .create(true)
            .mode(0o640)
            .open(path)?;
        Ok(Self {
            path: path.into(),
            identity: identity(&file.metadata()?),
            file,
        })
    }

    /// Reopens the path if it names another file now, and says whether it did.
    fn follow_rotation(&mut self) -> io::Result<bool> {
        if fs::metadata(&self.path).is_ok_and(|named| identity(&named) == self.identity) {
            return Ok(false);
        }
        match Self::open(&self.path) {
            Ok(reopened) => *self = reopened,
            // A renamed file still keeps its lines. A deleted one would lose them.
            Err(_) if self.file.metadata()?.nlink() > 0 => return Ok(false),
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    fn ends_mid_line(&self) -> bool {
        let Some(last) = self
            .file
            .metadata()
            .ok()
            .and_then(|file| file.len().checked_sub(1))
        else {
            return false;
        };
        let mut byte = [0];
        let read = File::open(&self.path).and_then(|file| file.read_exact_at(&mut byte, last));
        read.is_err() || byte != *b"\n"
    }
}

fn identity(file: &Metadata) -> (u64, u64) {
    (file.dev(), file.ino())
}
