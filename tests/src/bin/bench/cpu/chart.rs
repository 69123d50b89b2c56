//! The chart of docs/performance.md.

/// One row of the comparison, in nanoseconds a packet.
pub struct Bars {
    pub name: String,
    pub shaper: f64,
    pub textbook: f64,
}

const WIDTH: usize = 760;
const TOP: usize = 64;
const LEFT: usize = 140;
const ROW: usize = 34;
const BAR: usize = 13;
const LONGEST_BAR: f64 = 560.0;
const SHAPER: &str = "#0b62c4";
const TEXTBOOK: &str = "#a9b0b8";

fn rectangle(x: usize, y: usize, width: f64, colour: &str, label: &str) -> String {
    let (label_x, label_y) = (x as f64 + width + 5.0, y + BAR - 2);
    format!(
        "<rect x='{x}' y='{y}' width='{width:.1}' height='{BAR}' fill='{colour}'/>\
         <text x='{label_x:.1}' y='{label_y}'>{label}</text>\n"
    )
}

/// An SVG document, on a white ground so that it also reads on a dark page.
pub fn draw(rows: &[Bars]) -> String {
    let longest = rows.iter().map(|row| row.shaper.max(row.textbook)).fold(1.0, f64::max);
    let height = TOP + rows.len() * ROW + 8;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{height}' \
         viewBox='0 0 {WIDTH} {height}' font-family='sans-serif' font-size='12' fill='#1f2328'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='12' y='24' font-size='15' font-weight='bold'>\
         Nanoseconds a packet over an empty program, by number of sources (less is better)</text>\n"
    );
    svg += &rectangle(LEFT, 38, BAR as f64, SHAPER, "shaper");
    svg += &rectangle(LEFT + 90, 38, BAR as f64, TEXTBOOK, "textbook limiter");
    for (index, Bars { name, shaper, textbook }) in rows.iter().enumerate() {
        let y = TOP + index * ROW;
        svg += &format!(
            "<text x='{}' y='{}' text-anchor='end'>{name}</text>\n",
            LEFT - 8,
            y + BAR + 4
        );
        for (y, cost, colour) in [(y, shaper, SHAPER), (y + BAR + 1, textbook, TEXTBOOK)] {
            let width = cost.max(0.0) / longest * LONGEST_BAR;
            svg += &rectangle(LEFT, y, width, colour, &format!("{cost:.0}"));
        }
    }
    svg + "</svg>\n"
}
