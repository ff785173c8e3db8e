// The address holds all that chooses what is shown, as in #/runs?outcome=fail&q=refund, so links and Back just work.

/** The filters that the commands have too. They follow the reader from screen to screen. */
const SCOPE = ["service", "agent", "version", "category", "judge", "since", "until"];

const isGiven = (value) => value !== null && value !== undefined && value !== "";
const queryOf = (params) => String(new URLSearchParams(Object.entries(params).filter(([, value]) => isGiven(value))));
const pick = (params, names) =>
  Object.fromEntries(names.filter((name) => isGiven(params[name])).map((name) => [name, params[name]]));

function route() {
  const [, name, query] = location.hash.match(/^#\/(\w+)\??(.*)/) ?? [null, "issues", ""];
  return { name, params: Object.fromEntries(new URLSearchParams(query)) };
}

/** An export has no figures for a stretch of time, so there a time narrows only the list of runs. */
const scope = () => pick(route().params, EXPORT ? EXPORT_SCOPE : SCOPE);

function addressOf(name, params) {
  const query = queryOf(params);
  return `#/${name}${query && "?"}${query}`;
}

/** The address of a screen, under the present scope. */
const to = (name, params = {}) => addressOf(name, { ...scope(), ...params });

/** The present address with some parameters changed, at the first page of its list. */
const changed = (params) => addressOf(route().name, { ...route().params, offset: null, ...params });

const go = (address) => location.assign(address);

/** Change the address without a new entry in the history, and without drawing. */
const rewrite = (address) => history.replaceState(history.state, "", address);
