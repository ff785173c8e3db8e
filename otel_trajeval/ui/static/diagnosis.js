// What the judge and the policy found in one run.

const SOURCES = { policy: "the policy", judge: "the model", offline: "a detector" };

const stepLinks = (ids) =>
  ids.length > 0 &&
  html(
    "small",
    { class: "row" },
    ids.length > 1 ? "Steps" : "Step",
    ids.map((id) => (id > 0 ? stepLink(id, id) : "earlier")),
  );
const listCard = (title, items, one) =>
  items.length > 0 &&
  card(
    title,
    html(
      "ul",
      { class: "findings" },
      items.map((item) => html("li", {}, one(item))),
    ),
  );
const sentence = (text) => words(text, "p");

/** The blamed steps, from the root cause to where it showed. */
function chainOf(failures) {
  const order = Object.keys(ROLES);
  const one = (failure) =>
    html(
      "li",
      { class: failure.role },
      html(
        "div",
        { class: "row" },
        stepLink(failure.step_id, `${ROLES[failure.role]}: step ${failure.step_id}`),
        html("small", {}, `${titled(failure.category)}, by ${SOURCES[failure.source]}`),
      ),
      sentence(failure.explanation),
      words(failure.evidence, "blockquote", { class: "code" }),
      !failure.verified && notice("This quote was not found in the step."),
    );
  const placed = failures.map((failure, place) => ({ ...failure, role: roleOf(failure, place) }));
  return html(
    "ol",
    { class: "chain" },
    placed.sort((first, second) => order.indexOf(first.role) - order.indexOf(second.role)).map(one),
  );
}

function diagnosisOf({ verdict, row }) {
  const summary = verdict.root_cause ?? verdict.reason;
  const isRepeated = verdict.failure_steps.some(
    ({ explanation }) => summary.replace(/^Step \d+: /, "") === explanation,
  );
  return card(
    "Diagnosis",
    row.corrected && notice(`The judge said “${titled(verdict.outcome)}”, and a person said “${titled(row.label)}”.`),
    !isRepeated && sentence(summary),
    verdict.failure_steps.length > 0 && chainOf(verdict.failure_steps),
    verdict.fix && html("div", { class: "fix" }, html("b", {}, "Fix"), sentence(verdict.fix)),
    facts({
      Judge: words(verdict.judge.name),
      Severity: verdict.severity && titled(verdict.severity),
      Confidence: verdict.confidence && titled(verdict.confidence),
    }),
    verdict.judge.error && notice(words(verdict.judge.error)),
  );
}

function findingsOf({ verdict }) {
  const rule = (name) => words(name, "code");
  const value = (found) => words(JSON.stringify(found), "code");
  const grades = Object.entries(verdict.layers).filter(([, grade]) => grade !== "unknown");
  const scores = Object.entries(verdict.scores).filter(([, score]) => score !== null);
  const used = verdict.efficiency;
  return [
    listCard("Why to review it", verdict.review_reasons, sentence),
    listCard("Rules broken", verdict.violations, (found) => [
      rule(found.rule),
      sentence(found.explanation),
      stepLinks(found.step_ids),
    ]),
    listCard("Rules that could not be checked", verdict.unchecked, (found) => [
      rule(found.rule),
      sentence(found.reason),
      stepLinks(found.step_ids),
    ]),
    listCard("Warnings", verdict.warnings, sentence),
    listCard("End state", verdict.state_diff, (found) => [
      rule(found.path),
      html("p", {}, "Should be ", value(found.expected), ", and is ", value(found.actual)),
    ]),
    listCard("Rubric answers", verdict.answers, (found) => [
      html(
        "p",
        {},
        words(found.question, "b"),
        " ",
        tag(titled(found.answer), found.answer === "unknown" ? "unknown" : "accent"),
      ),
      sentence(found.explanation),
      stepLinks(found.step_ids),
    ]),
    listCard("Observations", verdict.observations, sentence),
    card(
      "Measures",
      grades.length > 0 && facts(Object.fromEntries(grades.map(([name, grade]) => [titled(name), badge(grade)]))),
      scores.length > 0 &&
        bars(
          scores.map(([name, score]) => ({ name: titled(name), value: score.toFixed(2), share: score })),
          "accent",
        ),
      facts({
        "Tool calls": figure(used.tool_calls),
        "Model turns": figure(used.model_turns),
        Tokens: used.input_tokens + used.output_tokens > 0 && figure(used.input_tokens + used.output_tokens),
        Time: used.latency_seconds > 0 && duration(used.latency_seconds * 1000),
        Cost: used.cost_usd > 0 && `$${figure(used.cost_usd)}`,
      }),
    ),
  ];
}
