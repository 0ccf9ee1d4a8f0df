//! A report as one page. It has no script, and loads nothing.

use super::{Report, plots, tables};
use crate::text::{self, Table};

const STYLE: &str = include_str!("page.css");

pub fn escape(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;"), ('\'', "&#39;")];
    entities.iter().fold(text.to_owned(), |text, (mark, entity)| text.replace(*mark, entity))
}

/// Each text in an element of its own.
fn each(element: &str, texts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    texts.into_iter().map(|text| format!("<{element}>{}</{element}>", escape(text.as_ref()))).collect()
}

pub fn render(report: &Report<'_>, rows: usize) -> String {
    let judgement = &report.why.judgement;
    let (verdict, summary) = (judgement.main.verdict.name(), escape(&judgement.main.summary));
    let also = judgement.also.iter().map(|it| format!("Also {}: {}.", it.verdict.name(), it.summary));
    let evidence = each("li", judgement.main.evidence.iter().cloned().chain(also));
    let job =
        if report.why.other_jobs.is_empty() { String::new() } else { format!(" in job {}", judgement.job) };
    let about = escape(&format!("{}. {}.", report.about(), report.totals()));
    let plots = plots::ALL.map(|(title, draw)| {
        let body = draw(report).map_or_else(|why| each("p", [why]), |plot| plot.finish(title));
        format!("<figure><h2>{title}</h2>{body}</figure>\n")
    });
    let tables = tables::all(report, rows).map(|it| table(&it));
    let notes = match each("li", report.notes.iter().map(|note| &note.text)) {
        none if none.is_empty() => none,
        notes => format!(r#"<section id="notes"><h2>What the records lack</h2><ul>{notes}</ul></section>"#),
    };
    format!(
        r#"<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Braid report: {verdict}</title>
<style>{STYLE}</style>
</head>
<body>
<header><h1>Braid report</h1><p>{about}</p></header>
<section id="verdict" class="{verdict}"><h2><b>{verdict}{job}</b> {summary}</h2><ul>{evidence}</ul></section>
<div class="plots">{}</div>
{}{notes}
</body>
</html>
"#,
        plots.concat(),
        tables.concat()
    )
}

fn table(table: &Table) -> String {
    if table.rows.is_empty() {
        return String::new();
    }
    let rows: String = table.rows.iter().map(|row| format!("<tr>{}</tr>\n", each("td", row))).collect();
    let footer = each("p", table.footer.iter().map(|footer| text::capital(footer) + "; --all shows them."));
    let (title, labels, header) = (escape(table.title), table.labels, each("th", table.header));
    format!(
        "<section><h2>{title}</h2><table class=\"labels{labels}\"><tr>{header}</tr>\n{rows}</table>{footer}</section>\n"
    )
}
