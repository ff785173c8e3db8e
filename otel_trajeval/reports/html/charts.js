// Charts, as SVG and plain elements.

const STACK = [
  ["fail", "Failed", hasFailed],
  ["not_evaluated", "Not evaluated", (run) => run.outcome === "not_evaluated"],
  ["other", "No failure found", (run) => run.outcome === "pass" || run.outcome === "no_findings"],
];

function track(share, offset = 0) {
  const filled = html("i");
  filled.style.width = `${share * 100}%`;
  filled.style.marginLeft = `${Math.min(offset, 0.97) * 100}%`;
  return html("span", { class: "track" }, filled);
}

/** A labelled bar, which is a button when it has something to do. */
function bar(label, value, share, tone, click) {
  const attributes = click ? { type: "button", click } : {};
  const name = html("span", { class: "clipped", title: label }, label);
  return html(click ? "button" : "div", { class: `bar ${tone}`, ...attributes }, name, html("b", {}, value), track(share));
}

function miniColumns(counts, width, height, toneOf, label) {
  const [peak, step] = [Math.max(...counts, 1), width / counts.length];
  const column = (count, index) => {
    const tall = count ? Math.max((count / peak) * height, 3) : 1;
    return svg("rect", { x: index * step, y: height - tall, width: step - 2, height: tall, class: count ? toneOf(index) : "" });
  };
  return svg("svg", { width, height, role: "img", "aria-label": label }, counts.map(column));
}

/** From zero to the greatest value, with the columns past the 90th percentile picked out. */
function histogram(ordered) {
  const most = ordered.at(-1);
  const whole = most < 24 && ordered.every(Number.isInteger);
  const counts = Array(whole ? Math.max(most + 1, 8) : 24).fill(0);
  const place = (value) => (whole ? value : Math.min(Math.floor((value / most) * 24), 23));
  for (const value of ordered) counts[place(value)] += 1;
  const toneOf = (index) => (index > place(percentile(ordered, 90)) ? "tail" : "");
  return miniColumns(counts, 216, 26, toneOf, `Distribution from 0 to ${figure(most)}`);
}

/** Runs by outcome. Each column is {runs, label}, and `ticks` are spread evenly from edge to edge. */
function stackedColumns(columns, ticks, width) {
  const [left, top, floor] = [44, 8, 148];
  const peak = Math.max(...columns.map((column) => column.runs.length), 2);
  const unit = 10 ** Math.floor(Math.log10(peak / 2));
  const ceiling = 2 * unit * Math.ceil(peak / 2 / unit);
  const y = (count) => floor - (count / ceiling) * (floor - top);
  const step = (width - left) / columns.length;
  const rule = (count) => [
    svg("line", { x1: left, x2: width, y1: y(count), y2: y(count) }),
    svg("text", { x: left - 8, y: y(count) + 4, "text-anchor": "end" }, figure(count)),
  ];
  const stack = ({ runs, label }, index) => {
    let below = 0;
    const parts = STACK.map(([tone, , test]) => {
      const count = runs.filter(test).length;
      below += count;
      return svg("rect", { x: left + (index + 0.12) * step, y: y(below), width: step * 0.76, height: floor - y(count), class: tone });
    });
    return svg("g", {}, svg("title", {}, `${label}: ${runs.filter(hasFailed).length} of ${counted(runs.length, "run")} failed`), parts);
  };
  const tick = (text, index) => {
    const along = index / (ticks.length - 1);
    const anchor = along === 0 ? "start" : along === 1 ? "end" : "middle";
    return svg("text", { x: left + along * (width - left), y: floor + 18, "text-anchor": anchor }, text);
  };
  const frame = { viewBox: `0 0 ${width} ${floor + 24}`, role: "img", "aria-label": "Runs by outcome" };
  return [
    svg("svg", frame, [0, ceiling / 2, ceiling].map(rule), columns.map(stack), ticks.map(tick)),
    html("div", { class: "legend" }, STACK.map(([tone, name]) => html("span", { class: tone }, name))),
  ];
}
