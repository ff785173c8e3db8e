// Charts, made of plain elements so that they fit any width.

const STACK = { fail: "Failed", not_evaluated: "Not evaluated", ok: "No failure found" };
const sized = (side, share, attributes = {}) => html("i", { style: `${side}: ${share * 100}%`, ...attributes });

/** Runs by outcome over time. A column leads to its runs, and runs that have no time are counted below. */
function outcomeChart({ periods, untimed }) {
  const total = (period) => period.fail + period.not_evaluated + period.ok;
  const peak = Math.max(...periods.map(total), 1);
  const column = (period) => {
    const title = `From ${fullMoment(period.start_ms)}: ${figure(period.fail)} of ${counted(total(period), "run")} failed`;
    const parts = Object.keys(STACK).map(
      (name) => period[name] > 0 && sized("height", period[name] / peak, { class: name }),
    );
    return total(period)
      ? html("a", { href: to("runs", { since: period.since, until: period.until, time: "known" }), title }, parts)
      : html("span");
  };
  const legend = Object.entries(STACK).filter(([name]) => periods.some((period) => period[name]));
  return html(
    "figure",
    { class: "chart" },
    periods.length > 0 && [
      html(
        "div",
        { class: "row spread" },
        html("small", {}, `Up to ${counted(peak, "run")} a column`),
        html(
          "span",
          { class: "row legend" },
          legend.map(([name, text]) => badge(name, text)),
        ),
      ),
      html("div", { class: "columns" }, periods.map(column)),
      html(
        "small",
        { class: "row spread" },
        timeOf(periods[0].start_ms),
        html("span", {}, timeOf(periods.at(-1).end_ms), " UTC"),
      ),
    ],
    untimed > 0 &&
      note(
        link(to("runs", { time: "none" }), counted(untimed, "run")),
        ` with no time ${untimed === 1 ? "is" : "are"} in no chart or trend.`,
      ),
  );
}

/** An issue's runs over time, and whether they are rising. */
function trendOf({ by_period: counts, trend }) {
  const peak = Math.max(...counts, 1);
  const columns = counts.map((count) => sized("height", count / peak, { class: count > 0 && "some" }));
  return html(
    "span",
    { class: `trend ${trend ?? "steady"}` },
    counts.some(Boolean) &&
      html("span", { class: "spark", role: "img", "aria-label": `Runs over time: ${counts.join(", ")}` }, columns),
    trend && html("small", {}, titled(trend)),
  );
}

/** Bars of `{name, value, share, address}`, where the address is optional. */
function bars(items, tone) {
  const one = ({ name, value, share, address }) =>
    html(
      "li",
      {},
      address ? link(address, words(name)) : words(name),
      html("b", {}, value),
      html("span", { class: "track" }, sized("width", share)),
    );
  return html("ul", { class: `bars ${tone}` }, items.map(one));
}
