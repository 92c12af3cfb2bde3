//! `--associations FILE`: associations that are kept beside the install, not in the API.

use std::path::{Path, PathBuf};
use std::time::Duration;

use podcred_documents::Mistake;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::{Index, Manifests, SharedIndex};

/// A file that has been loaded once.
#[derive(Debug)]
pub struct AssociationsFile {
    path: PathBuf,
    text: String,
}

impl AssociationsFile {
    /// Polling also sees a ConfigMap's swap of links, which a file watch can miss.
    const POLL: Duration = Duration::from_secs(1);

    /// Puts the file's associations in the index, or leaves the index as it was.
    pub fn load(path: &Path, index: &mut Index) -> Result<Self, Mistake> {
        let file = Self {
            path: path.to_owned(),
            text: podcred_documents::read_text(path)?,
        };
        install(file.parse()?, index);
        Ok(file)
    }

    /// Reloads it on change, in a task of its own, and then calls `changed`. A bad edit keeps
    /// the last good associations.
    pub fn follow(
        mut self,
        index: SharedIndex,
        registry: &mut Registry,
        changed: impl Fn() + Send + 'static,
    ) {
        let is_bad: Gauge = Gauge::default();
        registry.register(
            "associations_file_invalid",
            "1 while the associations file has a mistake, and its last good version is in use",
            is_bad.clone(),
        );
        tokio::spawn(async move {
            let mut reported = None;
            // An editor that saves in place leaves the file empty or cut for a moment, and that
            // may be valid. So a text counts only once two polls in a row have seen it.
            let mut previous = Ok(self.text.clone());
            loop {
                tokio::time::sleep(Self::POLL).await;
                let text = podcred_documents::read_text(&self.path);
                if text != previous {
                    previous = text;
                    continue;
                }
                if reported.is_none() && text.as_ref() == Ok(&self.text) {
                    continue;
                }
                let parsed = text.and_then(|text| {
                    self.text = text;
                    self.parse()
                });
                is_bad.set(parsed.is_err().into());
                match parsed {
                    Ok(parsed) => {
                        install(parsed, &mut index.write());
                        tracing::info!(file = %self.path.display(), "reloaded the associations");
                        reported = None;
                        changed();
                    }
                    Err(mistake) if reported.as_ref() == Some(&mistake) => {}
                    Err(mistake) => {
                        tracing::error!("keeping the last good associations: {mistake}");
                        reported = Some(mistake);
                    }
                }
            }
        });
    }

    fn parse(&self) -> Result<Index, Mistake> {
        let documents = podcred_documents::parse(&self.path.display().to_string(), &self.text)?;
        Ok(Manifests::from_documents(documents, "default")?.index)
    }
}

fn install(parsed: Index, index: &mut Index) {
    index.file_associations = parsed.associations;
    index.file_cluster_associations = parsed.cluster_associations;
}
