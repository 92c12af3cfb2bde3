//! Findings, and how they read.

use std::fmt::Display;

use anstyle::Style;
use serde::Serialize;

use crate::api::Failure;
use crate::input::KubeArgs;
use crate::output::{self, BAD, FAINT, GOOD, STRONG, WARNING, paint};
use crate::shell;

/// Where prose wraps. Commands never do, so that they can be pasted.
const WIDTH: usize = 100;
/// The width of the status and check columns together.
const MARGIN: usize = 23;
/// How many objects and commands of one finding a person is shown. JSON has them all.
const SHOWN: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Status {
    Ok,
    /// Worth knowing, and perhaps as it should be.
    Note,
    Unchecked,
    /// A risk, or something that breaks some clients only.
    Warning,
    Problem,
}

#[derive(Debug, Serialize)]
pub(super) struct Finding {
    check: &'static str,
    pub(super) status: Status,
    /// A stable word for scripts; docs/troubleshooting.md lists them.
    #[serde(skip_serializing_if = "str::is_empty")]
    pub(super) cause: &'static str,
    message: Box<str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    objects: Vec<String>,
    #[serde(skip_serializing_if = "str::is_empty")]
    remedy: Box<str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    commands: Vec<String>,
}

impl Finding {
    pub(super) fn new(status: Status, cause: &'static str, message: impl Display) -> Self {
        let message = message.to_string().into();
        Self {
            check: "",
            status,
            cause,
            message,
            objects: Vec::new(),
            remedy: Box::default(),
            commands: Vec::new(),
        }
    }

    pub(super) fn ok(message: impl Display) -> Self {
        Self::new(Status::Ok, "", message)
    }

    pub(super) fn note(cause: &'static str, message: impl Display) -> Self {
        Self::new(Status::Note, cause, message)
    }

    pub(super) fn warning(cause: &'static str, message: impl Display) -> Self {
        Self::new(Status::Warning, cause, message)
    }

    pub(super) fn problem(cause: &'static str, message: impl Display) -> Self {
        Self::new(Status::Problem, cause, message)
    }

    pub(super) fn unchecked(message: impl Display) -> Self {
        Self::new(Status::Unchecked, "unknown", message)
    }

    /// What could not be checked, and the permission or the answer that was lacking.
    pub(super) fn lacking(what: &str, failure: &Failure) -> Self {
        let cause = if matches!(failure, Failure::Forbidden(_)) {
            "permission"
        } else {
            "unknown"
        };
        Self::new(Status::Unchecked, cause, format!("{what}: {failure}"))
    }

    pub(super) fn about(mut self, objects: impl IntoIterator<Item = String>) -> Self {
        self.objects.extend(objects);
        self
    }

    pub(super) fn remedy(mut self, remedy: impl Display) -> Self {
        self.remedy = remedy.to_string().into();
        self
    }

    pub(super) fn run(mut self, command: impl Display) -> Self {
        self.commands.push(command.to_string());
        self
    }

    pub(super) fn run_all(mut self, commands: impl IntoIterator<Item = String>) -> Self {
        self.commands.extend(commands);
        self
    }

    fn text(&self) -> String {
        let (style, word) = match self.status {
            Status::Ok => (GOOD, "ok"),
            Status::Note => (Style::new(), "note"),
            Status::Unchecked => (FAINT, "unchecked"),
            Status::Warning => (WARNING, "warning"),
            Status::Problem => (BAD, "problem"),
        };
        let mut lines = wrap(&self.message);
        lines.extend(some_of(&self.objects, Style::new(), "- "));
        if !self.remedy.is_empty() {
            lines.extend(wrap(&format!("→ {}", self.remedy)));
        }
        lines.extend(some_of(&self.commands, STRONG, "  "));
        let body = lines.join(&format!("\n{:MARGIN$}", ""));
        format!(
            "{} {:12} {body}\n",
            paint(style, format!("{word:9}")),
            self.check
        )
    }
}

fn some_of(all: &[String], style: Style, prefix: &str) -> Vec<String> {
    let shown = all
        .iter()
        .take(SHOWN)
        .map(|each| format!("{prefix}{}", paint(style, each)));
    let rest = (all.len() > SHOWN).then(|| {
        paint(
            FAINT,
            format!("  and {} more, which -o json lists", all.len() - SHOWN),
        )
    });
    shown.chain(rest).collect()
}

fn wrap(prose: &str) -> Vec<String> {
    output::wrap(prose, WIDTH - MARGIN)
}

/// Whose credentials one container gets.
#[derive(Debug, Serialize)]
pub(super) struct ContainerRow {
    pub(super) name: String,
    pub(super) provider: &'static str,
    #[serde(skip)]
    pub(super) provider_text: String,
    /// The role, where the cluster knows it.
    #[serde(rename = "roleArn")]
    pub(super) role: Option<String>,
}

#[derive(Debug, Serialize)]
pub(super) struct Report {
    #[serde(skip)]
    heading: String,
    /// No problem and no warning, among what could be checked.
    pub(super) healthy: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) containers: Vec<ContainerRow>,
    findings: Vec<Finding>,
}

impl Report {
    pub(super) fn new(heading: String) -> Self {
        Self {
            heading,
            healthy: true,
            containers: Vec::new(),
            findings: Vec::new(),
        }
    }

    /// Findings that differ only in their objects become one.
    pub(super) fn add(&mut self, check: &'static str, findings: impl IntoIterator<Item = Finding>) {
        for finding in findings {
            self.healthy &= !matches!(finding.status, Status::Problem | Status::Warning);
            let is_same = |other: &&mut Finding| {
                (other.check, &other.message, &other.commands)
                    == (check, &finding.message, &finding.commands)
            };
            match self.findings.iter_mut().find(is_same) {
                Some(same) => same.objects.extend(finding.objects),
                None => self.findings.push(Finding { check, ..finding }),
            }
        }
    }

    pub(super) fn aim_commands(&mut self, kube: &KubeArgs) {
        for command in self
            .findings
            .iter_mut()
            .flat_map(|finding| &mut finding.commands)
        {
            *command = shell::in_cluster(command, kube);
        }
    }

    pub(super) fn text(&self) -> String {
        let mut parts = vec![format!("{}\n", paint(STRONG, &self.heading))];
        if !self.containers.is_empty() {
            let rows = self.containers.iter().map(|row| {
                [
                    row.name.as_str(),
                    &row.provider_text,
                    row.role.as_deref().unwrap_or("-"),
                ]
            });
            parts.push(output::table(&["CONTAINER", "CREDENTIALS", "ROLE"], rows));
        }
        parts.push(self.findings.iter().map(Finding::text).collect());
        parts.push(self.summary());
        parts.join("\n")
    }

    fn summary(&self) -> String {
        let number = |status| {
            self.findings
                .iter()
                .filter(|finding| finding.status == status)
                .count()
        };
        let verdict = match (number(Status::Problem), number(Status::Warning)) {
            (0, 0) => paint(GOOD, "No problem found."),
            (0, warnings) => paint(WARNING, format!("{}.", count(warnings, "warning"))),
            (problems, 0) => paint(BAD, format!("{}.", count(problems, "problem"))),
            (problems, warnings) => paint(
                BAD,
                format!(
                    "{} and {}.",
                    count(problems, "problem"),
                    count(warnings, "warning")
                ),
            ),
        };
        match number(Status::Unchecked) {
            0 => format!("{verdict}\n"),
            unchecked => format!(
                "{verdict} {} could not be made.\n",
                count(unchecked, "check")
            ),
        }
    }
}

pub(super) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The findings, or one that says all is well.
pub(super) fn or_ok(findings: Vec<Finding>, message: impl Display) -> Vec<Finding> {
    if findings
        .iter()
        .any(|finding| matches!(finding.status, Status::Problem | Status::Warning))
    {
        return findings;
    }
    std::iter::once(Finding::ok(message))
        .chain(findings)
        .collect()
}

#[cfg(test)]
pub(super) fn causes(findings: &[Finding]) -> Vec<&'static str> {
    findings
        .iter()
        .map(|finding| finding.cause)
        .filter(|cause| !cause.is_empty())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_lists_are_cut_and_a_clusters_text_stays_text() {
        let mut report = Report::new("x".to_owned());
        let pods = (0..7).map(|number| format!("pod-{number}"));
        report.add(
            "pods",
            [Finding::problem("missed", "a\u{1b}[2J\nb").about(pods)],
        );
        let text = report.text();
        assert!(!report.healthy && text.contains(r"a\u{1b}[2J\nb"), "{text}");
        assert!(
            text.contains("pod-4") && !text.contains("pod-5") && text.contains("and 2 more"),
            "{text}"
        );
    }
}
