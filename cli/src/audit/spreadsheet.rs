//! The report as one CSV table, whose `kind` column tells the three sorts of row apart.

use serde::Serialize;
use serde_json::Value;

use super::report::Findings;
use crate::output;

/// After `kind`, each is the JSON field of the same name.
const COLUMNS: [&str; 18] = [
    "kind",
    "cluster",
    "namespace",
    "serviceAccount",
    "account",
    "roleArn",
    "association",
    "credentials",
    "fetches",
    "code",
    "component",
    "clientIp",
    "count",
    "first",
    "last",
    "lastPod",
    "lastMessage",
    "note",
];

pub(super) fn render(findings: &Findings) -> anyhow::Result<Vec<u8>> {
    let mut sheet = csv::Writer::from_writer(Vec::new());
    sheet.write_record(COLUMNS)?;
    add(&mut sheet, "usage", &findings.report.usage)?;
    add(&mut sheet, "refusal", &findings.report.refusals)?;
    add(
        &mut sheet,
        "unused",
        findings.unused_associations.as_deref().unwrap_or_default(),
    )?;
    Ok(sheet.into_inner()?)
}

fn add(
    sheet: &mut csv::Writer<Vec<u8>>,
    kind: &str,
    rows: &[impl Serialize],
) -> anyhow::Result<()> {
    for row in rows {
        let mut fields = serde_json::to_value(row)?;
        fields["kind"] = kind.into();
        if let Some(all) = fields.get("associations").cloned() {
            fields["association"] = all;
        }
        sheet.write_record(COLUMNS.map(|column| cell(&fields[column])))?;
    }
    Ok(())
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => inert(text),
        Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join(" "),
        other => other.to_string(),
    }
}

/// A spreadsheet runs a cell that begins with one of these, unless an apostrophe comes first.
/// Where the locale separates by semicolons, each of those begins a cell too.
fn inert(text: &str) -> String {
    let guard = |part: &str| {
        let is_formula = part
            .trim_start_matches([' ', '"'])
            .starts_with(['=', '+', '-', '@']);
        format!("{}{part}", if is_formula { "'" } else { "" })
    };
    output::plain(text)
        .split(';')
        .map(guard)
        .collect::<Vec<_>>()
        .join(";")
}
