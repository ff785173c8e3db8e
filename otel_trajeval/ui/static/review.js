// The review queue: one run at a time, and on to the next as soon as it is labelled.

const QUEUES = [
  ["", "Marked for review"],
  ["fail", "Unlabelled failures"],
  ["all", "All unlabelled runs"],
];
const QUEUE_FILTERS = { fail: { review: "unlabelled", outcome: "fail" }, all: { review: "unlabelled" } };

/** The queue in the order first seen. Labelled runs stay in it, so that a reviewer can go back and mend a slip. */
const visited = { queue: null, keys: [] };

function progressOf({ labelled: count, agreement }, filters, waiting) {
  const share = ({ agreed, out_of: outOf }) =>
    outOf > 0 && `${percent(agreed / outOf)} (${figure(agreed)} of ${figure(outOf)})`;
  return facts({
    Waiting: link(to("runs", filters), figure(waiting)),
    Labelled: link(to("runs", { review: "labelled" }), figure(count)),
    "Agreement with the judge": share(agreement.outcome) || "No labels yet",
    "On the root cause": share(agreement.root_step),
  });
}

async function reviewScreen(params, overview) {
  if (!overview) return () => [titleBar("Review"), noFigures()];
  const filters = QUEUE_FILTERS[params.queue] ?? { review: "waiting" };
  const queue = await get("runs", { ...scope(), ...filters, limit: 200 });
  const keys = queue.runs.map((row) => row.key);
  const key = params.key ?? keys[0];
  const run = key && (await loadRun({ ...params, key }));
  const name = JSON.stringify([scope(), filters]);
  const earlier = visited.queue === name ? visited.keys : [];
  Object.assign(visited, { queue: name, keys: [...new Set([...earlier, ...keys])] });
  const place = visited.keys.indexOf(run?.row.key);
  const at = (other) => to("review", { queue: params.queue, key: other });
  const waiting = visited.keys.slice(place + 1).find((other) => keys.includes(other));
  const [previous, next] = [visited.keys[place - 1], waiting].map((other) => other && at(other));
  const choose = (event) => go(to("review", { queue: event.target.value }));
  return () => {
    // The address names the run, or one that arrives would take its place under the reviewer's hands.
    if (key && !route().params.key && route().name === "review") rewrite(changed({ key }));
    return [
      html(
        "section",
        { class: "card queue", "aria-label": "The queue" },
        progressOf(overview.review, filters, queue.total),
        html(
          "div",
          { class: "row" },
          SCOPE.map((name) => chip(name)),
          select(QUEUES, params.queue, { "aria-label": "Queue", onchange: choose }),
          run && neighbours(previous, next),
        ),
      ),
      run
        ? [
            runHeader(run),
            runBody(
              run,
              run.verdict && [server.live && labelForm(run, next ?? at(null)), diagnosisOf(run)],
              overview.issues,
            ),
          ]
        : welcome(
            "Nothing is waiting for review",
            note(
              "A run comes here when its verdict is in doubt. To check the judge on other runs, choose another queue above.",
            ),
          ),
    ];
  };
}
