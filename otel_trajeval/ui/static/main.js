// Starts the page: draws the screen that the address names, follows the store, and listens to the keyboard.

/**
 * A screen fetches what it needs, and returns a function that builds it. That function is called again at each
 * edit.
 */
const SCREENS = {
  issues: issuesScreen,
  issue: issueScreen,
  runs: runsScreen,
  run: runScreen,
  review: reviewScreen,
  statistics: statisticsScreen,
};
const TABS = { issues: ["issues", "issue"], runs: ["runs", "run"], review: ["review"], statistics: ["statistics"] };
const POLL_MS = 2000;

/** What is on the screen: how to build it, the store's stamp that it shows, and its entry in the history. */
const shown = { view: () => null, name: null, stamp: null, subject: null, entry: null };
const positions = new Map();
let newestDraw = null;

function redraw() {
  update(byId("main"), html("div", { class: "stack", "data-key": shown.name }, shown.view()));
  buildKept();
  document.title = `${document.querySelector("h1")?.textContent.slice(0, 80) ?? ""} · trajeval`;
}

function drawMasthead(overview) {
  const waiting = overview?.review.waiting;
  const tab = ([name, screens]) =>
    html(
      "a",
      { href: to(name), "aria-current": screens.includes(route().name) && "page" },
      titled(name),
      name === "review" && waiting > 0 && [" ", tag(figure(waiting), "accent")],
    );
  update(byId("screens"), Object.entries(TABS).map(tab));
}

const showConnection = (tone, text) => update(byId("connection"), badge(tone, text));

async function load({ name, params }) {
  Object.assign(server, await get("state"));
  const { stamp, runs } = server;
  if (!runs) return { stamp, view: emptyScreen };
  if (!Object.hasOwn(SCREENS, name)) throw new Error("The page has no such screen.");
  const overview = await get("overview", scope());
  return { stamp, overview, view: await SCREENS[name](params, overview) };
}

/** Fetch and show the present address. Of several draws at once only the newest shows, and all end when it has. */
function draw({ delay = 0 } = {}) {
  const mine = (async () => {
    await new Promise((resolve) => setTimeout(resolve, delay));
    if (newestDraw !== mine) return newestDraw;
    const address = route();
    const isRefresh = history.state?.entry === shown.entry;
    const loaded = await load(address).catch((error) => {
      if (error.status === 401) return { view: tokenScreen, stamp: null, lockedAt: location.hash || "#/issues" };
      // A screen that could not be brought up to date stays and is tried again, unless its subject has been purged.
      if (isRefresh && !shown.lockedAt && error.status !== 404) return { isBehind: shown.stamp !== server.stamp };
      return { view: () => errorScreen(error), stamp: error.status < 500 ? server.stamp : null };
    });
    if (newestDraw !== mine) return newestDraw;
    if (!loaded.lockedAt) drafts.delete("token");
    Object.assign(shown, { lockedAt: null, isBehind: false, name: address.name }, loaded);
    drawMasthead(shown.overview);
    redraw();
    arrive();
  })();
  return (newestDraw = mine);
}

/** After drawing: come back to where the reader was, or begin at the top of something new. */
function arrive() {
  const { name, params } = route();
  const subject = JSON.stringify([name, params.key, params.id, params.offset, params.compare]);
  if (!history.state) history.replaceState({ entry: Math.random() }, "");
  const [isNew, hasMoved] = [subject !== shown.subject, history.state.entry !== shown.entry];
  Object.assign(shown, { subject, entry: history.state.entry });
  const position = hasMoved && positions.get(shown.entry);
  if (position) {
    if (isNew && position.link)
      document.querySelector(`main a[href="${CSS.escape(position.link)}"]`)?.focus({ preventScroll: true });
    scrollTo(0, position.top);
  } else if (hasMoved && params.step) revealStep(params.step);
  else if (isNew && params.compare) reveal(byId("difference"));
  else if (isNew) {
    scrollTo(0, 0);
    document.querySelector("h1")?.focus({ preventScroll: true });
  }
}

/** The address has changed. */
function navigate(options) {
  positions.set(shown.entry, { top: scrollY, link: document.activeElement.getAttribute("href") });
  takeToken(shown.lockedAt ?? "#/issues");
  return draw(options);
}

async function follow() {
  if (!document.hidden && !shown.lockedAt) {
    try {
      if ((await get("state")).stamp !== shown.stamp) await draw();
      shown.isBehind ? showConnection("fail", "Not up to date") : showConnection("pass", "Live");
    } catch (error) {
      showConnection("fail", "Not connected");
      if (error.status === 401) await draw();
    }
  }
  setTimeout(follow, POLL_MS);
}

/** A shortcut belongs to the control that names it in `aria-keyshortcuts`. In a list, j and k go from row to row. */
function pressKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (event.target.matches("input, select, textarea")) return event.key === "Escape" && event.target.blur();
  const control = document.querySelector(`[aria-keyshortcuts="${CSS.escape(event.key)}"]`);
  const rows = [...document.querySelectorAll(".list .title")];
  if (control?.matches("button")) event.repeat || control.click();
  else if (control) control.focus();
  else if (event.key === "j" || event.key === "k")
    rows[Math.max(rows.indexOf(event.target) + (event.key === "j" ? 1 : -1), 0)]?.focus();
  else return;
  event.preventDefault();
}

function switchTheme() {
  const root = document.documentElement.dataset;
  const isDark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  memory.trajevalTheme = root.theme = isDark ? "light" : "dark";
}

if (memory.trajevalTheme) document.documentElement.dataset.theme = memory.trajevalTheme;
history.scrollRestoration = "manual";
byId("theme").onclick = switchTheme;
addEventListener("keydown", pressKey);
// Another tab has been given the token of a server that started again.
addEventListener("storage", () => shown.lockedAt && draw());
addEventListener("beforeunload", (event) => [...drafts.values()].some(({ note }) => note) && event.preventDefault());
addEventListener("hashchange", () => navigate());
navigate().then(() => (EXPORT ? showConnection("neutral", "Read-only export") : follow()));
