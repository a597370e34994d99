//! The cluster key: the one secret that all of a cluster's services share.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use ring::hmac;

const METRICS_TOKEN_CONTEXT: &[u8] = b"trunkline metrics token";
const FINGERPRINT_CONTEXT: &[u8] = b"trunkline key fingerprint";
const FINGERPRINT_BYTES: usize = 8;
const HEADER: &str = "trunkline-cluster-key";
const VERSION: &str = "1";
const MAX_FILE_BYTES: u64 = 4096;

/// The seed of one Ed25519 key.
pub(crate) type Secret = [u8; 32];

/// One secret, or two during a rotation: a service proves the first and accepts both.
///
/// It has no `Debug`, so that it cannot be logged.
#[derive(Clone)]
pub struct ClusterKey {
    secrets: Vec<Secret>,
}

impl ClusterKey {
    /// Makes a new one.
    pub fn generate() -> Self {
        Self { secrets: vec![rand::random()] }
    }

    /// Reads what [`to_text`](Self::to_text) wrote. An error never quotes the text.
    pub fn parse(text: &str) -> io::Result<Self> {
        let make_invalid_data_error =
            |message: String| io::Error::new(io::ErrorKind::InvalidData, message);
        let mut words = text.split_whitespace();
        if words.next() != Some(HEADER) {
            return Err(make_invalid_data_error(
                "it is not a cluster key; `trunkline keygen` makes one".into(),
            ));
        }
        if words.next() != Some(VERSION) {
            return Err(make_invalid_data_error(format!(
                "this release reads only keys of version {VERSION}"
            )));
        }
        let secrets = words.map(hex::FromHex::from_hex).collect::<Result<Vec<Secret>, _>>();
        match secrets {
            Ok(secrets) if matches!(secrets.len(), 1 | 2) => Ok(Self { secrets }),
            _ => Err(make_invalid_data_error(
                "it must hold one or two lines of 64 hexadecimal digits".into(),
            )),
        }
    }

    /// The contents of its file.
    pub fn to_text(&self) -> String {
        let lines: String = self.secrets.iter().map(|secret| hex::encode(secret) + "\n").collect();
        format!("{HEADER} {VERSION}\n{lines}")
    }

    /// Reads its file, which other users must not be able to use.
    pub fn read(path: &Path) -> io::Result<Self> {
        let mode = path.metadata()?.permissions().mode() & 0o777;
        if mode & 0o027 != 0 {
            let message = format!("its mode {mode:03o} leaves it open to others; run chmod 600");
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, message));
        }
        Self::parse(&crate::text::read_text_file(path, MAX_FILE_BYTES)?)
    }

    /// Writes a new file that only its owner can read. An existing file is an error.
    pub fn write(&self, path: &Path) -> io::Result<()> {
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
        file.write_all(self.to_text().as_bytes())
    }

    /// Replaces the file at `path` atomically, and keeps its owner and mode.
    pub fn replace_file(&self, path: &Path) -> io::Result<()> {
        let path = path.canonicalize()?;
        let metadata = path.metadata()?;
        let directory = path.parent().unwrap_or(&path);
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(self.to_text().as_bytes())?;
        std::os::unix::fs::fchown(&file, Some(metadata.uid()), Some(metadata.gid()))?;
        file.as_file().set_permissions(metadata.permissions())?;
        file.as_file().sync_all()?;
        file.persist(&path)?;
        std::fs::File::open(directory)?.sync_all()
    }

    /// A name for each secret, in order. It reveals nothing of the secret.
    pub fn list_fingerprints(&self) -> Vec<String> {
        self.secrets.iter().map(compute_fingerprint).collect()
    }

    /// Also accepts the first secret of `new_key`, unless it does so already.
    pub fn add_secret(&mut self, new_key: &Self) -> io::Result<()> {
        let secret = new_key.secrets[0];
        if !self.secrets.contains(&secret) {
            if self.secrets.len() > 1 {
                return Err(io::Error::other(format!(
                    "it has two keys already, {}; remove the second",
                    self.list_fingerprints().join(" and ")
                )));
            }
            self.secrets.push(secret);
        }
        Ok(())
    }

    /// Makes the secret with `fingerprint` the one that the service presents.
    pub fn activate_secret(&mut self, fingerprint: &str) -> io::Result<()> {
        let index = self
            .find_secret(fingerprint)
            .ok_or_else(|| self.build_unknown_key_error(fingerprint))?;
        self.secrets.swap(0, index);
        Ok(())
    }

    /// Stops accepting the secret with `fingerprint`, which must not be the first. An unknown
    /// `fingerprint` is an error unless only the first is left, so that a removal can be repeated.
    pub fn remove_secret(&mut self, fingerprint: &str) -> io::Result<()> {
        match self.find_secret(fingerprint) {
            Some(0) => {
                return Err(io::Error::other(format!(
                    "{fingerprint} is the active key; activate another first"
                )));
            }
            Some(index) => _ = self.secrets.remove(index),
            None if self.secrets.len() > 1 => return Err(self.build_unknown_key_error(fingerprint)),
            None => {}
        }
        Ok(())
    }

    fn build_unknown_key_error(&self, fingerprint: &str) -> io::Error {
        let fingerprints = self.list_fingerprints().join(" and ");
        io::Error::other(format!("it has no key {fingerprint}, but {fingerprints}"))
    }

    fn find_secret(&self, fingerprint: &str) -> Option<usize> {
        self.secrets.iter().position(|secret| compute_fingerprint(secret) == fingerprint)
    }

    /// The bearer token for which `/metrics` names jobs and users. It reveals nothing of the key.
    pub fn derive_metrics_token(&self) -> String {
        hex::encode(hmac::sign(&build_hmac_key(&self.secrets[0]), METRICS_TOKEN_CONTEXT))
    }

    /// Whether `token` is that of either secret. The comparison takes constant time.
    pub(crate) fn accepts_metrics_token(&self, token: &str) -> bool {
        let tag = hex::decode(token).unwrap_or_default();
        let mut keys = self.secrets.iter().map(build_hmac_key);
        keys.any(|key| hmac::verify(&key, METRICS_TOKEN_CONTEXT, &tag).is_ok())
    }

    pub(crate) fn secrets(&self) -> &[Secret] {
        &self.secrets
    }
}

fn compute_fingerprint(secret: &Secret) -> String {
    let tag = hmac::sign(&build_hmac_key(secret), FINGERPRINT_CONTEXT);
    hex::encode(&tag.as_ref()[..FINGERPRINT_BYTES])
}

fn build_hmac_key(secret: &Secret) -> hmac::Key {
    hmac::Key::new(hmac::HMAC_SHA256, secret)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn key_file_is_private_and_never_overwritten() {
        let directory = tempfile::tempdir().unwrap();
        let (key, path) = (ClusterKey::generate(), directory.path().join("cluster.key"));
        key.write(&path).unwrap();
        let second_write = ClusterKey::generate().write(&path);
        assert_eq!(second_write.unwrap_err().kind(), io::ErrorKind::AlreadyExists);
        assert_eq!(ClusterKey::read(&path).unwrap().secrets, key.secrets);
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o644)).unwrap();
        assert!(ClusterKey::read(&path).err().unwrap().to_string().contains("chmod 600"));
    }

    #[test]
    fn malformed_key_is_rejected_without_being_quoted() {
        let text = ClusterKey::generate().to_text();
        let secret = text.lines().last().unwrap();
        assert!(ClusterKey::parse(&text.replace('\n', " \r\n")).is_ok());
        let three_secrets = format!("{text}{secret}\n{secret}");
        for malformed_text in ["", secret, &text[..60], &text.replace(" 1", " 2"), &three_secrets] {
            let error = ClusterKey::parse(malformed_text).err().unwrap().to_string();
            assert!(!error.contains(&secret[..8]), "{error}");
        }
    }
}
