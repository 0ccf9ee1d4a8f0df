//! Plots as inline SVG. Colours and fonts come from the page's style sheet.

use std::fmt::Write;

use super::page::escape;

const WIDTH: f64 = 540.0;
const RIGHT: f64 = WIDTH - 24.0;
const TOP: f64 = 10.0;
/// The room for the labels of the lower axis.
const FOOT: f64 = 26.0;
const ROW: f64 = 38.0;

/// How many series the style sheet has colours for.
pub const COLOURS: usize = 8;

pub struct Axis {
    pub range: [f64; 2],
    pub ticks: Vec<(f64, String)>,
}

impl Axis {
    /// From zero to at least `most`, with round ticks.
    pub fn up_to(most: f64, label: impl Fn(f64) -> String) -> Self {
        let most = if most > 0.0 && most.is_finite() { most } else { 1.0 };
        let decade = 10_f64.powf((most / 5.0).log10().floor());
        let step = [1.0, 2.0, 5.0].map(|it| it * decade).into_iter().find(|step| step * 5.0 >= most);
        let step = step.unwrap_or(10.0 * decade);
        let values = (0..=5).map(|at| f64::from(at) * step).take_while(|value| *value < most + step * 0.999);
        let ticks: Vec<_> = values.map(|it| (it, if it == 0.0 { "0".into() } else { label(it) })).collect();
        Self { range: [0.0, ticks.last().map_or(most, |tick| tick.0)], ticks }
    }

    fn place(&self, value: f64, from: f64, to: f64) -> f64 {
        from + (to - from) * ((value - self.range[0]) / (self.range[1] - self.range[0])).clamp(0.0, 1.0)
    }
}

pub struct Plot {
    x: Axis,
    y: Axis,
    left: f64,
    bottom: f64,
    marks: String,
    legend: String,
}

impl Plot {
    pub fn new(x: Axis, y: Axis) -> Self {
        Self { x, y, left: 70.0, bottom: 190.0, marks: String::new(), legend: String::new() }
    }

    /// Rows along `x`. The first spans `y` from -1 to 0, and each next one lies below it.
    pub fn of_rows(x: Axis, rows: usize) -> Self {
        let y = Axis { range: [-(rows as f64), 0.0], ticks: Vec::new() };
        Self { left: 4.0, bottom: TOP + ROW * rows as f64, ..Self::new(x, y) }
    }

    fn at(&self, (x, y): (f64, f64)) -> (f64, f64) {
        (self.x.place(x, self.left, RIGHT), self.y.place(y, self.bottom, TOP))
    }

    fn mark(&mut self, element: &str, class: &str, attributes: &str, tip: &str) {
        let tip = escape(tip);
        let _ =
            write!(self.marks, r#"<{element} class="{class}" {attributes}><title>{tip}</title></{element}>"#);
    }

    pub fn key(&mut self, class: &str, name: &str) {
        let _ = write!(self.legend, r#"<li><i class="{class}"></i>{}</li>"#, escape(name));
    }

    /// `element` is `polyline` or `polygon`.
    pub fn path(
        &mut self,
        element: &str,
        class: &str,
        points: impl IntoIterator<Item = (f64, f64)>,
        tip: &str,
    ) {
        let points = points.into_iter().map(|point| self.at(point)).map(|(x, y)| format!("{x:.1},{y:.1} "));
        self.mark(element, class, &format!(r#"points="{}""#, points.collect::<String>()), tip);
    }

    pub fn dot(&mut self, class: &str, point: (f64, f64), tip: &str) {
        let (x, y) = self.at(point);
        self.mark("circle", class, &format!(r#"cx="{x:.1}" cy="{y:.1}" r="3.5""#), tip);
    }

    /// From its lower left corner to its upper right one, and never too thin to see.
    pub fn bar(&mut self, class: &str, from: (f64, f64), to: (f64, f64), tip: &str) {
        let ((x, bottom), (right, top)) = (self.at(from), self.at(to));
        let (width, height) = ((right - x).max(2.0), (bottom - top).max(1.0));
        let shape =
            format!(r#"x="{x:.1}" y="{:.1}" width="{width:.1}" height="{height:.1}""#, bottom - height);
        self.mark("rect", class, &shape, tip);
    }

    /// A text at each end of the plot, above the height `y`.
    pub fn captions(&mut self, y: f64, texts: [&str; 2]) {
        let y = self.at((0.0, y)).1;
        for ((x, anchor), text) in [(self.left, "start"), (RIGHT, "end")].into_iter().zip(texts.map(escape)) {
            let _ = write!(
                self.marks,
                r#"<text x="{x}" y="{y:.1}" dy="-3" text-anchor="{anchor}">{text}</text>"#
            );
        }
    }

    pub fn finish(self, title: &str) -> String {
        let (left, bottom, height) = (self.left, self.bottom, self.bottom + FOOT);
        let mut svg = format!(r#"<svg viewBox="0 0 {WIDTH} {height}" role="img" aria-label="{title}">"#);
        for (value, label) in &self.y.ticks {
            let (y, label) = (self.at((0.0, *value)).1, escape(label));
            let _ = write!(svg, r#"<line x1="{left}" x2="{RIGHT}" y1="{y:.1}" y2="{y:.1}"/>"#);
            let _ =
                write!(svg, r#"<text x="{left}" y="{y:.1}" dx="-8" dy="4" text-anchor="end">{label}</text>"#);
        }
        for (value, label) in &self.x.ticks {
            let (x, label) = (self.at((*value, 0.0)).0, escape(label));
            let _ =
                write!(svg, r#"<text x="{x:.1}" y="{bottom}" dy="18" text-anchor="middle">{label}</text>"#);
        }
        format!(r#"{svg}{}</svg><ul class="legend">{}</ul>"#, self.marks, self.legend)
    }
}
