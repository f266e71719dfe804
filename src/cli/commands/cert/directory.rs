//! The files of an authority. Each is replaced atomically, because a daemon may be watching it.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::index::Index;
use crate::util::error::Failure;
use crate::wire::{Authority, AuthorityError, CertificateFields};

const CERTIFICATE: &str = "ca.crt";
const KEY: &str = "ca.key";
pub(super) const CRL: &str = "ca.crl";
const INDEX: &str = "ca.index";
/// Where a file is written before it is renamed. The lock lets all files share this name.
const DRAFT: &str = ".draft";

/// The mode of a private key.
pub(super) const PRIVATE: u32 = 0o600;
/// The mode of every other file.
pub(super) const PUBLIC: u32 = 0o644;

/// The largest file that is read, so that a device such as `/dev/zero` ends in an error.
const MAX_FILE: u64 = 64 << 20;

/// An authority's directory, locked against other `cert` commands.
pub(super) struct Directory {
    path: PathBuf,
    authority: Authority,
    _lock: File,
}

impl Directory {
    /// Makes a new authority, unless the directory holds any file of an earlier one.
    pub(super) fn create(path: &Path, now: SystemTime) -> Result<(), Failure> {
        fs::create_dir_all(path).map_err(Failure::cannot_use("create", path))?;
        let files = [KEY, CERTIFICATE, CRL, INDEX].map(|name| path.join(name));
        if let Some(file) = files.iter().find(|file| file.symlink_metadata().is_ok()) {
            return Err(Failure::refused(format!(
                "{file:?} already exists, and an authority is never overwritten; \
                 use another directory"
            )));
        }
        let authority = Authority::new(now).map_err(Failure::refused)?;
        let list = authority.revocation_list(&[], now).map_err(Failure::refused)?;
        let create = |name, text: &str, mode| {
            let file = path.join(name);
            write_new(&file, text, mode).map_err(Failure::cannot_use("write", &file))
        };
        create(KEY, &authority.key_pem(), PRIVATE)?;
        create(CERTIFICATE, &authority.certificate_pem(), PUBLIC)?;
        create(CRL, &list, PUBLIC)
    }

    /// Reads the authority, and waits for any other command that is using it.
    pub(super) fn open(path: &Path) -> Result<Self, Failure> {
        let (certificate_path, key_path) = (path.join(CERTIFICATE), path.join(KEY));
        let require = |file: &Path| {
            read(file)?.ok_or_else(|| {
                Failure::mistake(format!(
                    "{file:?} does not exist; make an authority with `ibtun cert init DIR`"
                ))
            })
        };
        let authority = Authority::read(&require(&certificate_path)?, &require(&key_path)?);
        let authority = authority.map_err(|error| match error {
            AuthorityError::CertificateFile(message) => unusable(&certificate_path, &message),
            AuthorityError::KeyFile(message) => unusable(&key_path, &message),
            other => Failure::refused(other),
        })?;
        // The key is never replaced, so every command locks the same file. NFS grants an exclusive
        // lock only on a file that is open for writing.
        let lock = OpenOptions::new().write(true).open(&key_path);
        let lock = (lock.or_else(|_| File::open(&key_path)))
            .and_then(|file| file.lock().map(|()| file))
            .map_err(Failure::cannot_use("lock", &key_path))?;
        Ok(Self { path: path.into(), authority, _lock: lock })
    }

    pub(super) fn authority(&self) -> &Authority {
        &self.authority
    }

    /// Reads one of the directory's files, if it exists.
    pub(super) fn read(&self, name: &str) -> Result<Option<Vec<u8>>, Failure> {
        read(&self.path.join(name))
    }

    /// The certificate in a host's file, if there is one from this authority.
    pub(super) fn current_certificate(&self, host: &str) -> Option<CertificateFields> {
        let file = self.read(&format!("{host}.crt")).ok()??;
        let first = CertificateFields::read_all(&file).ok()?.into_iter().next();
        first.filter(|fields| self.authority.is_named_by(fields))
    }

    /// Reads the index, and adds what the revocation list and this host's certificate say. So no
    /// revocation is undone if either the index or the list is lost.
    pub(super) fn read_index(&self, host: &str) -> Result<Index, Failure> {
        let file = self.read(INDEX)?.unwrap_or_default();
        let mut index = Index::parse(&String::from_utf8_lossy(&file))
            .map_err(|message| unusable(&self.path.join(INDEX), &message))?;
        if let Some(current) = self.current_certificate(host) {
            index.add(host, current.serial, &current.public_key);
        }
        if let Some(list) = self.read(CRL)? {
            let serials = self.authority.revoked_serials(&list);
            for serial in serials.map_err(|message| unusable(&self.path.join(CRL), &message))? {
                index.revoke_serial(serial);
            }
        }
        Ok(index)
    }

    pub(super) fn write_index(&self, index: &Index) -> Result<(), Failure> {
        self.replace(INDEX, &index.to_string(), PUBLIC)
    }

    /// Replaces or creates a file. A reader sees either the old contents or all of the new ones.
    pub(super) fn replace(&self, name: &str, text: &str, mode: u32) -> Result<(), Failure> {
        let (draft, file) = (self.path.join(DRAFT), self.path.join(name));
        // An interrupted command may have left a draft, with the mode of another file.
        let _ = fs::remove_file(&draft);
        let result = write_new(&draft, text, mode)
            .and_then(|()| fs::rename(&draft, &file))
            .and_then(|()| File::open(self.path.join("."))?.sync_all());
        if result.is_err() {
            let _ = fs::remove_file(&draft);
        }
        result.map_err(Failure::cannot_use("write", &file))
    }
}

fn write_new(path: &Path, text: &str, mode: u32) -> io::Result<()> {
    let mut file = OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()
}

/// Reads a file, or returns `None` if it does not exist.
pub(super) fn read(path: &Path) -> Result<Option<Vec<u8>>, Failure> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes)) {
        Ok(size) if size as u64 > MAX_FILE => Err(unusable(path, "is too large; check the path")),
        Ok(_) => Ok(Some(bytes)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Failure::cannot_use("read", path)(error)),
    }
}

/// The error for a file whose contents cannot be used. `message` completes the words "the file".
pub(super) fn unusable(path: &Path, message: &str) -> Failure {
    Failure::mistake(format!("the file {path:?} {message}"))
}
