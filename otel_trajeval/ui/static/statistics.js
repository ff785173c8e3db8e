// The rest of `trajeval report`: versions, causes, rules, scores, efficiency and spend.

const MEASURE_NAMES = { latency_seconds: "Latency, seconds", cost_usd: "Cost, dollars" };

/** Counts by name, as bars. With a `filter`, each leads to its runs. */
function countsCard(title, counts, { tone, filter, nameOf = String }) {
  const entries = Object.entries(counts).sort((first, second) => second[1] - first[1]);
  const one = ([name, count]) => ({
    name: nameOf(name),
    value: figure(count),
    share: count / entries[0][1],
    address: filter && to("runs", { [filter]: name }),
  });
  return entries.length > 0 && card(title, bars(entries.map(one), tone));
}

function versionsCard(versions, isLowerBound) {
  const rateOf = (rate) =>
    !rate
      ? "–"
      : isLowerBound
        ? `at least ${percent(rate.value)}`
        : [percent(rate.value), " ", html("small", {}, interval(rate))];
  const row = ({ version, runs, fail, failure_rate: rate }) => [
    link(to("runs", { version }), words(version)),
    figure(runs),
    figure(fail),
    rateOf(rate),
  ];
  return (
    versions.length > 0 && card("Versions", table(["Version", "Runs", "Failed", "Failure rate"], versions.map(row)))
  );
}

function efficiencyCard(efficiency) {
  const measured = Object.entries(efficiency).filter(([, spread]) => spread.max);
  const row = ([name, { mean, p50, p90, p99, max }]) => [
    MEASURE_NAMES[name] ?? titled(name),
    ...[mean, p50, p90, p99, max].map(figure),
  ];
  return (
    measured.length > 0 &&
    card("Efficiency per run", table(["Measure", "Mean", "Median", "p90", "p99", "Most"], measured.map(row)))
  );
}

async function statisticsScreen(params, overview) {
  if (!overview) return () => [titleBar("Statistics"), noFigures()];
  const { summary, choices } = overview;
  const { versions, judges, scores: means, efficiency, spend } = await get("statistics", scope());
  const scores = Object.entries(means).map(([name, score]) => ({
    name: titled(name),
    value: score.toFixed(2),
    share: score,
  }));
  return () => [
    titleBar("Statistics", choices),
    summary.lower_bound && note(summary.lower_bound),
    html(
      "div",
      { class: "panes" },
      versionsCard(versions, summary.lower_bound),
      countsCard("Root causes", summary.categories, { tone: "fail", nameOf: titled }),
      countsCard("Rules broken", summary.violations, { tone: "fail", filter: "rule" }),
      countsCard("Rules that could not be checked", summary.unchecked, { tone: "warning", filter: "unchecked" }),
      countsCard("Why runs were not evaluated", summary.not_evaluated, { tone: "warning", nameOf: titled }),
      scores.length > 0 && card("Mean scores", bars(scores, "accent")),
      efficiencyCard(efficiency),
      card(
        "Judges",
        table(
          ["Judge", "Runs"],
          Object.entries(judges).map(([name, count]) => [words(name), figure(count)]),
        ),
        facts({
          "Model calls": figure(spend.calls),
          Spend: `$${figure(spend.cost_usd)}`,
          "At an unknown price": spend.unpriced_runs > 0 && counted(spend.unpriced_runs, "run"),
        }),
      ),
    ),
  ];
}
